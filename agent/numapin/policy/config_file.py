"""A configuration as it is written: the keys, and overrides of them by node label."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from numapin.errors import InputError
from numapin.policy.config import Config, Section
from numapin.text import printable, quoted, suggestion

_RESERVATION_KEYS = {"reservedCPUs", "reservedCPUCount"}
_Model = TypeVar("_Model", bound=BaseModel)


def _label_text(value: object) -> object:
    """People leave `true` and `2` unquoted."""
    return str(value).lower() if isinstance(value, int) else value


class Override(Section):
    match_labels: dict[str, Annotated[str, BeforeValidator(_label_text)]] = Field(min_length=1)
    config: dict[str, Any]


class WrittenConfig(Config):
    overrides: tuple[Override, ...] = Field((), max_length=256)


class ConfigFile:
    """Checks every override, also those for other nodes, so that a mistake shows wherever the file is read."""

    def __init__(self, documents: Sequence[Any], source: str) -> None:
        documents = [document for document in documents if document is not None] or [{}]
        if len(documents) > 1 or not isinstance(documents[0], dict):
            raise InputError(f'{source}: a configuration is one YAML mapping, such as `reservedCPUs: "0,8"`')
        self._source = source
        self._base = {key: value for key, value in documents[0].items() if key != "overrides"}
        self.overrides = _validated(WrittenConfig, documents[0], source).overrides
        for index, override in enumerate(self.overrides):
            _validated(Config, _merged(self._base, override.config), source, f"overrides[{index}].config")

    def for_node(self, labels: Mapping[str, str]) -> Config:
        """Every matching override applies, the later over the earlier."""
        keys = self._base
        for override in self.overrides:
            if override.match_labels.items() <= labels.items():
                keys = _merged(keys, override.config)
        return _validated(Config, keys, self._source)


def read_config(keys: Any, source: str = "the configuration") -> Config:
    return ConfigFile([keys], source).for_node({})


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    replaced = _RESERVATION_KEYS if _RESERVATION_KEYS & over.keys() else set()
    merged = {key: value for key, value in base.items() if key not in replaced}
    for key, value in over.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_mappings else value
    return merged


def _validated(model: type[_Model], keys: Any, source: str, under: str = "") -> _Model:
    try:
        return model.model_validate(keys)
    except ValidationError as failure:
        problems = [_problem(model, error, under) for error in failure.errors()[:5]]
        raise InputError(f"{source}: {'; '.join(problems)}") from None


def _problem(model: type[BaseModel], error: Mapping[str, Any], under: str) -> str:
    path = under + "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in error["loc"])
    if error["type"] == "extra_forbidden":
        cause = f"unknown key; {suggestion(error['loc'][-1], _keys_at(model, error['loc'][:-1]))}"
    elif error["type"] in ("enum", "literal_error"):
        valid = error["ctx"]["expected"].split("'")[1::2]
        cause = f"{quoted(error['input'])} is not allowed; {suggestion(str(error['input']), valid)}"
    elif error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        cause = "this key is required"
    else:
        cause = f"{error['msg'].replace('Input', 'it').replace('valid tuple', 'list')}, not {quoted(error['input'])}"
    return f"{printable(path.removeprefix('.'))}: {cause}" if path else cause


def _keys_at(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    names = [step for step in path if isinstance(step, str)]
    inner = _model_in(fields[names[0]].annotation) if names and names[0] in fields else None
    return _keys_at(inner, names[1:]) if inner else list(fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
