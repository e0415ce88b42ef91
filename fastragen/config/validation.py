"""Turn pydantic's validation errors into messages that name the key, the cause and the fix."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fastragen.config.other_trainers import hints
from fastragen.errors import UserError, suggest

Schema = TypeVar("Schema", bound=BaseModel)


def validated(schema: type[Schema], values: Any, prefix: str = "", context: Any = None) -> Schema:
    """Check values against a schema, and raise a `UserError` that names each wrong key behind `prefix`."""
    try:
        return schema.model_validate(values, context=context)
    except ValidationError as error:
        raise UserError(_explain(error, schema, prefix)) from None


def _explain(error: ValidationError, schema: type[BaseModel], prefix: str = "") -> str:
    """Return one line for each mistake. `prefix` goes before each key."""
    lines = []
    for mistake in error.errors():
        location = [str(part) for part in mistake["loc"]]
        kind = mistake["type"]
        key = prefix + ".".join(location)
        if kind == "extra_forbidden":
            found = [] if prefix else hints(key, mistake["input"])
            lines.append(f"Unknown key {key}. {' '.join(found) or _suggest_key(schema, location, mistake['input'])}")
        elif kind == "missing":
            lines.append(f"{key} is missing. Set {key + '.name' if key in ('model', 'env') else key}.")
        elif kind == "model_type":
            first = next(iter(_section(schema, location).model_fields))
            lines.append(f"{key} must hold keys, as in `{key}: {{{first}: ...}}`, not {mistake['input']!r}.")
        elif kind == "value_error":
            sentence = str(mistake["ctx"]["error"])
            if not sentence.endswith((".", "?")):
                sentence += "."
            lines.append(f"{key.rstrip('.')}: {sentence}" if key else sentence)
        elif kind == "string_type" and hasattr(mistake["input"], "to_parquet"):
            lines.append(f"{key} must name a file or a Hub data set. Save this data first, with its to_parquet.")
        elif kind == "string_type":
            lines.append(f"{key} is {mistake['input']!r}, but it should be text. Put it in quotes.")
        elif key == "version" and kind == "less_than_equal":
            lines.append(f"This config has version {mistake['input']!r}, which needs a newer fastragen.")
        else:
            lines.append(f"{key} is {mistake['input']!r}, but {mistake['msg'].replace('Input should', 'it should')}.")
    return "\n".join(lines)


def _section(schema: Any, location: list[str]) -> type[BaseModel]:
    for name in location:
        schema = schema.model_fields[name].annotation
    return schema


def _suggest_key(schema: type[BaseModel], location: list[str], value: Any) -> str:
    *section, wrong = location
    siblings = list(_section(schema, section).model_fields)
    elsewhere = [
        f"{name}.{key}"
        for name, field in schema.model_fields.items()
        for key, own in getattr(field.annotation, "model_fields", {}).items()
        # verl's `data`, with keys under it, is not a misplaced `sft.data`.
        if wrong in (key, f"{name}.{key}") and isinstance(value, dict) == isinstance(own.default, dict)
    ]
    if elsewhere:
        return f"It belongs under {' or '.join(key.split('.')[0] + ':' for key in elsewhere)} ({elsewhere[0]})."
    return suggest(wrong, siblings)
