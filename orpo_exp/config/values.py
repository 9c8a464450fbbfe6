"""The kinds of value that a key takes. YAML guesses types, so these are kinder than pydantic's."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # As in 1e3.


def _texts(value: Any) -> tuple[str, ...]:
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return tuple(map(str, items))


Flag = Annotated[bool, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Whole = Annotated[int, Field(strict=True), BeforeValidator(_whole)]
Natural = Annotated[Whole, Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_texts)]
