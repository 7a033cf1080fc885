"""Generate the part of the chart's schema that checks `config`, from the configuration's model.

python deploy/schema.py
"""

import json
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_snake

from numapin.config.file import WrittenConfig

SCHEMA = Path(__file__).resolve().parent / "helm/numapin/values.schema.json"
_PREFIX = "config."


def generate() -> str:
    """The schema's text. Only the definitions whose names start with "config." are generated; the rest is kept."""
    schema = json.loads(SCHEMA.read_text())
    written = WrittenConfig.model_json_schema(ref_template=f"#/definitions/{_PREFIX}{{model}}")
    models = written.pop("$defs") | {"Config": written}
    # An override holds the same keys, but no overrides of its own.
    models["Override"]["properties"]["config"] = {
        "allOf": [{"$ref": f"#/definitions/{_PREFIX}Config"}],
        "propertyNames": {"not": {"const": "overrides"}},
    }
    # pydantic's schema leaves out that a selector also takes its fields' own names, and a number as a label's key.
    selector = models["LabelSelector"]["properties"]
    selector |= {to_snake(name): each for name, each in selector.items()}
    models["LabelExpression"]["properties"]["key"]["type"] = ["string", "number"]
    kept = {name: each for name, each in schema["definitions"].items() if not name.startswith(_PREFIX)}
    schema["definitions"] = kept | {_PREFIX + name: _checks_only(model) for name, model in models.items()}
    return _format(schema) + "\n"


def _checks_only(schema: Any) -> Any:
    """Without titles, descriptions and defaults, so that the file changes only when a check does."""
    if isinstance(schema, list):
        return list(map(_checks_only, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: {name: _checks_only(each) for name, each in value.items()} if key == "properties" else _checks_only(value)
        for key, value in schema.items()
        if key not in ("title", "description", "default")
    }


def _format(value: Any, indent: str = "") -> str:
    """A short mapping stays on one line."""
    if not isinstance(value, dict) or len(json.dumps(value)) <= 100:
        return json.dumps(value)
    inner = indent + "  "
    lines = ",\n".join(f"{inner}{json.dumps(key)}: {_format(each, inner)}" for key, each in value.items())
    return f"{{\n{lines}\n{indent}}}"


if __name__ == "__main__":
    SCHEMA.write_text(generate())
