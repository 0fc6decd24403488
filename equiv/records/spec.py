"""The base of everything that is written in a case file."""

from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
"""Annotates a choice of words that may be typed in any letter case."""


class Spec(BaseModel):
    """Immutable, and strict about unknown keys but not about their letter case."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        populate_by_name=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        data = cls.expand(data)
        if not isinstance(data, dict):
            return data
        lowered = {str(key).lower(): value for key, value in data.items()}
        if len(lowered) < len(data):
            raise ValueError("two keys differ only in letter case; keep one of them")
        return lowered

    @classmethod
    def expand(cls, data: Any) -> Any:
        """Turn a short form into the mapping that it stands for."""
        return {} if data is None else data
