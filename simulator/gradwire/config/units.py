"""Quantities with units, read as people write them. Bits and bytes are never confused."""

import math
import re
from decimal import Decimal, InvalidOperation
from typing import Any, ClassVar, Self

from gradwire.errors import ConfigError

_QUANTITY = re.compile(r"\s*(\+?[\d_]*\.?[\d_]*(?:[eE][-+]?\d+)?)\s*(.*?)\s*", re.DOTALL)
_AMOUNT = re.compile(r"(?P<prefix>(?i:kilo|mega|giga|tera|[kmgt]i?)?)\s?(?P<unit>(?i:bits?|bytes?|b))")
_PER_SECOND = re.compile(r"\s*(/\s*s(ec(ond)?)?|ps|per second)$", re.IGNORECASE)
_TIMES = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-9": "ns nanosecond",
        "1e-6": "us µs μs usec microsecond",
        "1e-3": "ms msec millisecond",
        "1": "s sec second",
        "60": "m min minute",
        "3600": "h hr hour",
        "86400": "d day",
    }.items()
    for name in names.split()
}


class Quantity(float):
    """A float in base units (bytes, seconds) that is read from text and prints as text that reads back."""

    example: ClassVar[str]
    printed: ClassVar[dict[str, Decimal]]  # from the largest unit down

    def __new__(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        parts = _QUANTITY.fullmatch(str(value))
        assert parts  # every part of the pattern is optional
        try:
            number = Decimal(parts[1])
        except InvalidOperation:
            raise ConfigError(
                f'expected a number and a unit, such as "{cls.example}", not {value!r}.'
            ) from None
        unit = parts[2]
        if unit.startswith(","):
            raise ConfigError(
                f"the comma in {value!r} is ambiguous. Write a point for decimals, and no commas."
            )
        if not unit and number:
            raise ConfigError(f'{value!r} has no unit. Write it like "{cls.example}".')
        scale = cls.scale(unit) if unit else Decimal(1)
        if scale is None:
            raise ConfigError(f'{value!r} has the unknown unit "{unit}". Write it like "{cls.example}".')
        if not math.isfinite(float(number) * float(scale)):
            raise ConfigError(f"{value!r} is too large.")
        return super().__new__(cls, number * scale)

    @classmethod
    def scale(cls, unit: str) -> Decimal | None:
        """Return the number of base units in one `unit`, or None if the unit is unknown."""
        raise NotImplementedError

    @classmethod
    def of(cls, base_units: float) -> Self:
        """Wrap a plain number of bytes, seconds or bytes per second."""
        return float.__new__(cls, base_units)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (float(self),)

    def _in_unit(self) -> tuple[Decimal, str]:
        exact = Decimal(float.__repr__(self))
        fitting = [unit for unit, scale in self.printed.items() if exact >= scale]
        unit = fitting[0] if fitting else list(self.printed)[-1]
        return exact / self.printed[unit], unit

    def __str__(self) -> str:
        number, unit = self._in_unit()
        return f"{number.normalize():f} {unit}"

    def __repr__(self) -> str:
        return f'{type(self).__name__}("{self}")'

    def brief(self) -> str:
        """Write the quantity to three figures, for people."""
        number, unit = self.of(float(f"{float(self):.6g}"))._in_unit()
        return f"{number:.0f} {unit}" if number >= 99.95 else f"{float(number):.3g} {unit}"


def _bytes_in(unit: str, may_be_bits: bool) -> Decimal | None:
    parts = _AMOUNT.fullmatch(unit)
    if not parts:
        return None
    prefix, word = parts["prefix"].lower(), parts["unit"]
    power = " kmgt".index(prefix[:1] or " ")
    scale = Decimal(1024 if prefix.endswith("i") else 1000) ** power
    if word.lower().startswith("bit"):
        return scale / 8
    if word == "b":
        if not may_be_bits:
            raise ConfigError(
                f'"{unit}" could be bits or bytes. Write "{parts["prefix"].title()}B" for bytes.'
            )
        return scale / 8
    return scale


class Size(Quantity):
    """A number of bytes. `16 GiB` counts in 1,024s and `16 GB` in 1,000s."""

    example = "16 GiB"
    printed: ClassVar = {f"{prefix}B": Decimal(1000) ** (4 - n) for n, prefix in enumerate([*"TGMk", ""])}

    @classmethod
    def scale(cls, unit: str) -> Decimal | None:
        return _bytes_in(unit, may_be_bits=False)


class Bandwidth(Quantity):
    """Bytes per second. `10 Gbit/s`, `10Gbps` and `1.25 GB/s` are the same."""

    example = "1 Gbit/s"
    printed: ClassVar = {f"{unit[:-1]}bit/s": scale / 8 for unit, scale in Size.printed.items()}

    @classmethod
    def scale(cls, unit: str) -> Decimal | None:
        amount = _PER_SECOND.sub("", unit)
        if amount == unit and "bit" not in unit.lower():  # "100mbit" is how tc says it; "1 GB" is no rate
            return None
        # "gbps" is bits to everyone. "gb/s" and "GBPS" have lost the letter case that tells.
        if re.fullmatch(r"[kmgt]i?b(\s*/.*|\s+.*)|[KMGT]?I?BPS", unit):
            raise ConfigError(f'"{unit}" could be bits or bytes. Write "Gbit/s" or "GB/s", for example.')
        return _bytes_in(amount, may_be_bits=True)


class Seconds(Quantity):
    """A duration, such as `50 us` or `10 min`."""

    example = "50 ms"
    printed: ClassVar = {unit: _TIMES[unit] for unit in ("s", "ms", "us")}

    @classmethod
    def scale(cls, unit: str) -> Decimal | None:
        unit = unit.lower()
        return _TIMES.get(unit) or (_TIMES.get(unit.removesuffix("s")) if len(unit) > 2 else None)

    def brief(self) -> str:
        for unit in ("h", "min"):
            if self >= 2 * _TIMES[unit]:
                return f"{self / float(_TIMES[unit]):,.1f} {unit}"
        return super().brief() if self else "0 s"
