"""From an answer as it was saved to a ground truth that the reward reads as it was meant."""

import datetime
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy

from gradloc._datafiles.rows import DataError
from gradloc._datafiles.spreadsheets import RegionalText

_INTEGER = re.compile(r"-?[0-9]+")
_ESCAPES = {"\a": "a", "\b": "b", "\f": "f", "\v": "v", "\t": "t", "\n": "n", "\r": "r"}
# What is left of a LaTeX command whose backslash was read as an escape. Tabs and line breaks have honest uses too.
LOST_BACKSLASH = re.compile(
    r"[\a\b\f\v][a-z]+|\t(?:heta|imes|ext[a-z]*|frac|riangle|ilde|an|au|o)(?![a-z])"
    r"|\r(?:ho|ight[a-z]*|angle|floor|ceil)(?![a-z])|\n(?:eq|e|u|abla|otin|eg)(?![a-z.])"
)
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_LEAD = re.compile(
    r"(?:(?:so|thus|hence|therefore),?\s+)?\**(?:the\s+)?(?:final\s+|correct\s+)?(?:answer|result)"
    r"\**(?:\s+is\b\s*:?|\s*[:=])(?:\*\*(?=\s))?\s*|答案[是为:：]\s*",
    re.IGNORECASE,
)
_NO_VALUE = re.compile(r"(?i:nan|null|n/a|<na>|tbd)|NA|\\N|[-?—]|#(?:N/A|NAME\?|[A-Z/0]+!)|#+")
_DATE = re.compile(
    r"\d{4}-\d\d-\d\d([ T][\d:.]+Z?)?|\d\d?([/.])\d\d?\2\d{4}|\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
)
_EXPONENT = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)[eE][+-]?[0-9]{1,6}")
_EULER = re.compile(r"[+-]?(?!1e)[0-9]+e[+-][1-9]")
_ROUNDED_BY_EXCEL = re.compile(r"-?[0-9][.,][0-9]{5}E\+(1[1-9]|[2-9][0-9])")
_GROUPED = re.compile(r"-?[0-9]{1,3}([ \xa0\u2009\u202f][0-9]{3})+(\.[0-9]+)?")
_EUROPEAN = re.compile(r"-?\d{1,3}(([. \xa0\u202f]\d{3})+,\d+|(\.\d{3}){2,})")
# Accounts write a negative amount as (7), ($1,234.50) or (7%). But (7) is also the label of a choice.
_AMOUNT = r"[0-9]{1,3}(?:,[0-9]{3})*(?:\.[0-9]+)?|[0-9]*\.?[0-9]+"
_IN_BRACKETS = re.compile(
    rf"(?:\\?[$€£¥] ?)?\( ?(?:\\?[$€£¥] ?)?((?!0,)(?:{_AMOUNT}))(?:\\%| ?[€£¥])? ?\)(?:\\%| ?[€£¥])?"
)
# The reward cannot parse the signs on the left, which keyboards and word processors produce.
_SIGNS = {
    **{chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},
    **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\xad", ""),
    **dict.fromkeys("\xa0\u2009\u202f", " "),
    **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
    "°": r"^\circ ",
}


def ground_truth(answer: Any) -> str:
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, int | float | Decimal | numpy.floating) and not isinstance(answer, bool):
        return _number(answer)
    if isinstance(answer, datetime.date | datetime.time | datetime.timedelta):
        raise DataError(_was_date(answer))
    if answer is not None and not isinstance(answer, str):
        raise DataError(f"the answer {answer!r:.60} is not one text or number")
    if answer and _INTEGER.fullmatch(answer):
        return str(answer)
    text = _result(answer or "")
    if isinstance(answer, RegionalText) and re.fullmatch(r"-?\d+,\d+([eE][+-]?\d+)?|-?[1-9]\d{0,2}\.\d{3}", text):
        raise DataError(
            f"in a file with semicolons, the answer {text} has two readings: "
            "save the file with commas between cells, and points in decimals"
        )
    return _respelled(text)


def decimal_text(number: Decimal) -> str:
    """Never an exponent: Math-Verify would read the e of 1e-07 as Euler's number."""
    return re.sub(r"\.0*$", "", f"{number:f}")


def _number(value: Any) -> str:
    number = Decimal(str(value))
    if not number.is_finite() or abs(number.adjusted()) > 1000:
        raise DataError(f"the answer is {value}")
    if isinstance(value, float | numpy.floating):
        limits = numpy.finfo(type(value))
        # Excel keeps 15 digits, a little less than a float64 could.
        exact_below = min(2 ** (limits.nmant + 1), 10**15)
        if abs(number) > exact_below and len(number.normalize().as_tuple().digits) >= limits.precision - 1:
            raise DataError(f"the answer {value} was stored as a float, which has lost digits: store it as text")
    return decimal_text(number)


def _was_date(answer: Any) -> str:
    return (
        f"the answer {answer} is a date or time, as spreadsheets make of 1/2: format the column as text and retype it"
    )


def _result(text: str) -> str:
    """The final result of a worked solution, or the whole text."""
    boxes: set[str] = set()
    if marked := re.search(r"(?:^|\s)####([^\n]*)\s*$", text):
        text = marked[1]
    elif boxes := set(_boxes(text)):
        if len({box.strip() for box in boxes}) > 1:
            raise DataError("the answer holds several different boxed results")
        text = min(boxes)
    # This comes before trimming, which would take the form feed off the front of a broken \frac.
    if lost := LOST_BACKSLASH.search(text):
        command = _ESCAPES[lost[0][0]] + lost[0][1:]
        raise DataError(
            f"the answer holds the control character U+{ord(lost[0][0]):04X}, because \\{command} was written "
            f"with one backslash: in JSON, write \\\\{command}"
        )
    if control := CONTROL.search(text):
        raise DataError(f"the answer holds the control character U+{ord(control[0]):04X}: remove it")
    text = text.strip()
    if len(re.findall(r"(?<!\S)[^\W\d_]{2,}(?!\S)", text)) > 8:
        raise DataError(f"the answer {text!r:.60} reads as a worked solution, with no boxed or #### result")
    if lead := _LEAD.match(text):
        text = text[lead.end() :].removesuffix(".")
    if not boxes and "\\begin{" not in text and re.search(r"[\t\n\r]", text):
        raise DataError(f"the answer {text!r:.60} holds a control character, a tab or a line break: give one result")
    return text


def _boxes(text: str) -> Iterator[str]:
    for opening in re.finditer(r"\\boxed\s*\{", text):
        depth, rest = 1, text[opening.end() :]
        for token in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if depth == 0:
                yield rest[: token.start()]
                break
        else:
            raise DataError("the answer has a box that never closes")


def _respelled(text: str) -> str:
    """Mend what has one meaning, and refuse what has two."""
    if _GROUPED.fullmatch(text) and " " not in text:
        text = "".join(text.split())
    if not text.isascii():
        text = "".join(_SIGNS.get(sign, _fraction(sign)) for sign in text).strip()
        text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: "^{" + unicodedata.normalize("NFKC", power[0]) + "}", text)
        text = re.sub(r"√([0-9.]+|[a-z]|\([^()]*\))", r"\\sqrt{\1}", text)
    text = re.sub(r"^\*\*(.+)\*\*$", r"\1", text)
    text = re.sub(r"(?<=[0-9})$%])\.$", "", text)
    text = re.sub(r"(?<=[0-9}]) ?%", r"\\%", text)
    if not text:
        raise DataError("the answer is missing")
    if _NO_VALUE.fullmatch(text):
        raise DataError(f"the answer is missing: '{text}' stands for no value")
    if _DATE.fullmatch(text):
        raise DataError(_was_date(text))
    if _ROUNDED_BY_EXCEL.fullmatch(text):
        raise DataError(f"the answer {text} is a long number as a spreadsheet rounds it: write all its digits, as text")
    if _EULER.fullmatch(text):
        spaced = re.sub("e([+-])", r"e \1 ", text)
        raise DataError(f"the answer {text} has two readings: write {Decimal(text):f}, or {spaced} for Euler's number")
    if re.fullmatch(r"[0-9][0-9,.]*-", text):
        raise DataError(f"the answer {text} has its minus sign at the end: write -{text[:-1]}")
    if bracketed := _IN_BRACKETS.fullmatch(text):
        number = bracketed[1]
        other = f"({number.replace(',', ', ')}) for several numbers" if "," in number else number
        raise DataError(f"the answer {text} has two readings: write -{number} for a negative amount, or {other}")
    if _GROUPED.fullmatch(text) or _EUROPEAN.fullmatch(text):
        raise DataError(f"the reward misreads the answer '{text}': write one number as 1234.5, or a list as 1, 234")
    bare = text.strip("$")
    return _number(Decimal(bare)) if _EXPONENT.fullmatch(bare) and not _EULER.fullmatch(bare) else text


def _fraction(sign: str) -> str:
    top, slash, bottom = unicodedata.normalize("NFKC", sign).partition("\u2044")
    return f"\\frac{{{top}}}{{{bottom}}}" if slash and bottom else sign
