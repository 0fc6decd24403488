"""From pydantic's errors to sentences about a case file."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from equiv.case.document import Keys
from equiv.case.rules import Mistake
from equiv.records.errors import suggest

_EXPECTED = {
    "model_type": "expected a mapping, such as {key: value}",
    "dict_type": "expected a mapping, such as {key: value}",
    "tuple_type": "expected a list, such as [1, 2]",
    "string_type": "expected text",
}


def explain(error: ValidationError, schema: type[BaseModel]) -> Iterator[tuple[Keys, str]]:
    details = error.errors(include_url=False)
    # A misspelt key is reported as unknown, so its being missing is no news; nor is a list left short by a bad item.
    misspelt = {detail["loc"][:-1] for detail in details if detail["type"] == "extra_forbidden"}
    parents = {detail["loc"][:-1] for detail in details}
    for detail in details:
        if detail["type"] == "missing" and detail["loc"][:-1] in misspelt:
            continue
        if detail["type"] == "too_short" and detail["loc"] in parents:
            continue
        if detail["type"] == "default_factory_not_called":
            continue
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, Mistake):
            yield cause.keys, cause.message
        else:
            keys = [key for key in detail["loc"] if not re.fullmatch(r"\[\w+\]|\w+\[.*\]", str(key))]
            yield keys, str(cause) if cause else _sentence(detail, keys, schema)


def _sentence(detail: ErrorDetails, keys: Keys, schema: type[BaseModel]) -> str:
    kind, given = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        spacing = " Put a space after the colon." if ":" in str(keys[-1]) else ""
        return f"unknown key. {suggest(str(keys[-1]), valid_keys(schema, keys[:-1]))}{spacing}"
    if kind == "missing":
        return "this value is required; add it"
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
        return f"'{str(given)[:60]}' is not allowed. {suggest(str(given), choices)}"
    wanted = _EXPECTED.get(kind) or detail["msg"].replace("Input should be", "expected").replace(
        " after validation", ""
    )
    return f"{wanted}; got {'nothing' if given is None else repr(given)[:60]}"


def valid_keys(schema: type[BaseModel], keys: Keys = ()) -> list[str]:
    """The keys that are allowed at this place. Names that the user chose, such as an input's, are stepped over."""
    fields = {field.alias or name: field for name, field in schema.model_fields.items()}
    if not keys or keys[0] not in fields:
        return list(fields)
    inner, named = _find_schema(fields[str(keys[0])].annotation)
    return valid_keys(inner, keys[1 + named :]) if inner else list(fields)


def _find_schema(annotation: Any) -> tuple[type[BaseModel] | None, bool]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, False
    for argument in get_args(annotation):
        inner, named = _find_schema(argument)
        if inner:
            return inner, named or getattr(annotation, "__origin__", None) is dict
    return None, False
