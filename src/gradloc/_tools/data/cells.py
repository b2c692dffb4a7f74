"""Text in a CSV cell that a spreadsheet shows as it is, and the way back."""

import re

# A spreadsheet runs a cell that starts like a formula, and rewrites one that looks like a number, a date or a truth
# value. Plain whole numbers survive it. Text that only looks marked is marked again, so that a mark can be undone.
_NOT_KEPT = re.compile(
    r"'*(\s*[-=+@＝＋－＠].*|(?!(0|[1-9]\d{0,10})$)[\s($]*[.,]?\d[-+\d.,/:e%)\s]*|\s*(true|false)\s*)",
    re.IGNORECASE | re.DOTALL,
)


def marked(text: str) -> str:
    """With an apostrophe before it, if a spreadsheet would run it or convert it."""
    return f"'{text}" if _NOT_KEPT.fullmatch(text) else text


def unmarked(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NOT_KEPT.fullmatch(cell[1:]) else cell
