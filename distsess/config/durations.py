"""Amounts with units, such as `500 updates`, and the clocks that they are read against."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, GetCoreSchemaHandler, PlainSerializer, PlainValidator
from pydantic_core import CoreSchema, core_schema

Unit = Literal["updates", "samples", "epochs", "seconds"]
_UNITS: dict[str, tuple[Unit, int]] = {
    "update": ("updates", 1),
    "sample": ("samples", 1),
    "epoch": ("epochs", 1),
    "second": ("seconds", 1),
    "minute": ("seconds", 60),
    "hour": ("seconds", 3600),
    "day": ("seconds", 86400),
}
_LIMIT = 1e15  # below it, a whole number is exact both as a float and as text
_FORM = re.compile(rf"(\d+(?:_\d+)*(?:\.\d+)?(?:e[-+]?\d+)?)\s*({'|'.join(_UNITS)})s?")


@dataclass(frozen=True)
class Clock:
    """One moment in every unit. `epochs` counts those that have ended."""

    updates: int = 0
    samples: int = 0
    epochs: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Unit

    @classmethod
    def parse(cls, text: Any) -> Self:
        if isinstance(text, cls):
            return text
        match = _FORM.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if not match:
            raise ValueError(
                "expected an amount with a unit, such as '500 updates', '20000 samples', "
                "'2 epochs' or '10 minutes'"
            )
        number, (unit, scale) = float(match[1]), _UNITS[match[2]]
        if float(f"{number * scale:.15g}") >= _LIMIT:  # as it will be recorded
            raise ValueError(f"expected less than the limit of {_LIMIT:g} {unit}")
        if unit != "seconds" and not number.is_integer():
            raise ValueError(f"expected a whole number of {unit}")
        if 0 < number * scale < 1 / _LIMIT:  # such periods could not be counted
            raise ValueError(f"expected at least the limit of {1 / _LIMIT:g} {unit}")
        return cls(number * scale, unit)

    def __str__(self) -> str:
        return f"{self.amount:.15g} {self.unit}"

    def reached(self, clock: Clock) -> bool:
        return bool(getattr(clock, self.unit) >= self.amount)

    def index(self, clock: Clock) -> int:
        """Whole periods so far. As a cadence, this duration fires whenever the number changes."""
        return int(getattr(clock, self.unit) // self.amount)

    def next_after(self, clock: Clock) -> "Duration":
        """Where this cadence next fires."""
        return Duration((self.index(clock) + 1) * self.amount, self.unit)

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, __: GetCoreSchemaHandler) -> CoreSchema:
        as_text = core_schema.plain_serializer_function_ser_schema(str, when_used="json")
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=as_text)


@dataclass(frozen=True)
class Share:
    """Such as `3%`. It is a decimal, since 7% of 100 as floats would round up to 8."""

    per_cent: Decimal

    def of(self, count: int) -> int:
        return math.ceil(self.per_cent * count / 100)

    def __str__(self) -> str:
        return f"{self.per_cent.normalize():f}%"


def _period_or_share(text: Any) -> Duration | Share:
    if isinstance(text, Share):
        return text
    if isinstance(text, int | float):
        raise ValueError("expected an amount with a unit, such as '500 updates' or '3%'")
    if not (isinstance(text, str) and "%" in text):
        return in_data(positive(Duration.parse(text)))
    match = re.fullmatch(r"(\d{1,3}(?:\.\d{1,12})?)\s*%", text.strip())
    if not match or Decimal(match[1]) > 100:
        raise ValueError("expected a share from 0% to 100%")
    return Share(Decimal(match[1]))


def positive(duration: Duration) -> Duration:
    if duration.amount <= 0:
        raise ValueError("expected more than zero")
    return duration


def in_data(duration: Duration) -> Duration:
    if duration.unit == "seconds":
        raise ValueError("wall time would change the result; use updates, samples or epochs")
    return duration


def _in_time(duration: Duration) -> Duration:
    if duration.unit != "seconds":
        raise ValueError("expected wall time, such as '90 minutes'")
    return duration


Period = Annotated[Duration, AfterValidator(positive)]
DataPeriod = Annotated[Period, AfterValidator(in_data)]
DataPeriodOrShare = Annotated[
    Duration | Share, PlainValidator(_period_or_share), PlainSerializer(str, when_used="json")
]
WallTime = Annotated[Period, AfterValidator(_in_time)]
