"""Times as people type them in a setting."""

import re

_SECONDS_BY_UNITS = {
    ("ms",): 0.001,
    ("s", "sec", "secs", "second", "seconds"): 1,
    ("m", "min", "mins", "minute", "minutes"): 60,
    ("h", "hr", "hrs", "hour", "hours"): 3600,
    ("d", "day", "days"): 86400,
}
_SECONDS = {unit: seconds for units, seconds in _SECONDS_BY_UNITS.items() for unit in units}
# Helm writes a number of a million or more with an exponent, as in 1.2096e+06.
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-][0-9]+)?"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")


def parse_seconds(typed: str) -> float | None:
    """Read `300`, `90s`, `1.5 h` or `1h30m`, and return None for anything else."""
    text = typed.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = _PART.findall(text)
    if _PART.sub("", text) or not all(unit in _SECONDS for _, unit in parts):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def format_seconds(seconds: float) -> str:
    """Write a time so that `parse_seconds` reads it back."""
    return f"{seconds:.12g}s"
