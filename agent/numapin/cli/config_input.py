"""The file of `--config`: a configuration, or a file that holds one."""

from collections.abc import Iterable
from pathlib import Path

from numapin.cli.output import warn
from numapin.config.file import ConfigFile, WrittenConfig
from numapin.documents import parse_documents, read_file, source_name
from numapin.errors import InputError
from numapin.host.go_yaml import parse_go_yaml
from numapin.text import quoted


def read_config_file(path: Path) -> ConfigFile:
    """Also takes the chart's values, which have the key `config`, and the ConfigMap that the chart makes."""
    data, source = read_file(path), source_name(path)
    warnings: list[str] = []
    match parse_go_yaml(data, source, "Helm", warnings.append, expected=("off",)):
        case [{"kind": "ConfigMap", "data": {"config.yaml": str(text)}}]:
            data, source = text.encode(), f"{source}: config.yaml"
        case [{"config": config} as values]:
            _check_beside_config(values, source)
            for warning in warnings:
                warn(warning)
            return ConfigFile([config], f"{source}: config")
    return ConfigFile(parse_documents(data, source), source)


def _check_beside_config(values: Iterable[str], source: str) -> None:
    """Finds a key of the configuration that is not indented, or is indented with no-break spaces."""
    ours = {field.alias for field in WrittenConfig.model_fields.values()} - {"isolation"}  # the chart has that one too
    for key in values:
        if key in ours or not key.isprintable():
            raise InputError(f'{source}: Helm ignores {quoted(key)} beside "config"; indent it with spaces')
