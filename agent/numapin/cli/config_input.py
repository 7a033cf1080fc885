"""The file of `--config`: a configuration, or a file that holds one."""

from pathlib import Path

from numapin.cli.output import warn
from numapin.documents import parse_documents, read_file, source_name
from numapin.errors import InputError
from numapin.host.go_yaml import parse_go_yaml
from numapin.policy.config_file import ConfigFile, WrittenConfig
from numapin.text import quoted


def read_config_file(path: Path) -> ConfigFile:
    """Also takes the chart's values, which have the key `config`, and the ConfigMap that the chart makes."""
    data, source = read_file(path), source_name(path)
    warnings: list[str] = []
    match parse_go_yaml(data, source, "Helm", warnings.append, expected=("off",)):
        case [{"kind": "ConfigMap", "data": {"config.yaml": str(text)}}]:
            data, source = text.encode(), f"{source}: config.yaml"
        case [{"config": config} as values]:
            for key in (field.alias for field in WrittenConfig.model_fields.values()):
                if key in values and key != "isolation":  # the chart has a value of that name too
                    raise InputError(f'{source}: Helm ignores {quoted(key)} beside "config"; indent it')
            for warning in warnings:
                warn(warning)
            return ConfigFile([config], f"{source}: config")
    return ConfigFile(parse_documents(data, source), source)
