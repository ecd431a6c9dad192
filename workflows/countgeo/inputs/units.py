"""Values that users write with a unit."""

import re
from dataclasses import dataclass

from countgeo.errors import InputError

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"


def parse_seconds(duration: str | float, option: str) -> float:
    """The seconds in a duration such as `90`, `90s`, `10m` or `1.5h`."""
    found = re.fullmatch(_NUMBER + "(s|m|min|h|)", str(duration).strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"{option} {duration} is not a duration. Write it as 90s, 10m or 2h.")
    return float(found[1]) * _SECONDS[found[2]]


@dataclass(frozen=True)
class Length:
    """A length in metres, or in an image's own pixels."""

    size: float
    in_metres: bool

    @classmethod
    def parse(cls, text: str, option: str) -> "Length":
        found = re.fullmatch(_NUMBER + "(km|m|cm|px)", str(text).strip().lower())
        if not found or not float(found[1]):
            raise InputError(f"{option} {text} is not a length. Write it as 6m, 20cm or 10px.")
        size = float(found[1]) * (1000 if found[2] == "km" else 1)
        return cls(size / (100 if found[2] == "cm" else 1), found[2] != "px")

    @property
    def unit(self) -> str:
        return "m" if self.in_metres else "px"
