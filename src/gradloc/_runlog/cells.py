"""Numbers and settings as loggers, Python and spreadsheets write them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan\b|NaN\b|inf\b|Infinity\b)"
# np.float64(0.5), tensor(0.5, device=...), a list of one number, and a spreadsheet's ="0.5" and '0.5.
_WRAPPED = re.compile(rf"""[\w.]+\(\[?({NUMBER})\]?(?:[,)].*)?|\[({NUMBER})\]|="({NUMBER})"|'({NUMBER})""")


def number(cell: Any) -> float | None:
    """None for what is no number."""
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        if not cell or not isinstance(cell, str):
            return None
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if wrapped := _WRAPPED.fullmatch(text):
        return float(wrapped[wrapped.lastindex or 0])
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def is_whole(cell: str, others: Iterable[str]) -> bool:
    """Whether a number at which a file breaks off is complete. Only the format of `others` can show that."""
    others = [other.strip() for other in others if other.strip()]
    if cell.endswith(")") or set(map(_form, others)) == {_form(cell)}:
        return True
    # With a fixed number of digits, a cut leaves fewer. So it does with fixed decimals, unless this is the largest.
    sizes = [abs(number(each) or 0) for each in others if "e" not in each.lower()]
    comparable = "." in cell and len(sizes) == len(others) and abs(number(cell) or 0) < max(sizes, default=0)
    return comparable and _digits(cell) >= max(map(_digits, others))


def _form(cell: str) -> str:
    """What follows the decimal mark, or else the whole, with each digit as 0."""
    return re.sub(r"\d", "0", re.sub(r"^.*(?=[.,])", "", cell.strip()))


def _digits(cell: str) -> int:
    return len(re.sub(r"\D", "", cell).lstrip("0"))


def flat(nested: Mapping[str, Any], separator: str) -> dict[str, Any]:
    """The values of nested dicts, under their joined names."""
    values: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            values |= {f"{key}{separator}{name}": each for name, each in flat(value, separator).items()}
        else:
            values[key] = value
    return values
