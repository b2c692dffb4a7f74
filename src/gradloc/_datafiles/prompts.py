"""From a question to the chat messages that the model sees."""

import re
from typing import Any

from gradloc._datafiles.rows import DataError, cell

INSTRUCTION = "Work through the problem, then give the final answer in \\boxed{}."

# These say where the answer goes. "Give your answer as a fraction" does not, and so is no match.
_SAYS_HOW = re.compile(
    r"""\\boxed(?!\s*\{) | \\boxed\s*\{[\s.…]*\} | \\boxed\s*\{[^\n]{0,20}(?:answer|result)
    | (?-i:\bAnswer|\bANSWER)\**\s*: (?![^\n]*\?) | ["'“`]\**(?:final\ )?answer\s*: | 答案[:：]
    | ["'“`](?:therefore,\ |so\ )?the\ (?:final\ )?answer\ is
    | <(?:final_)?answer> | ["'“`]\#{4} | \b(?:after|with)\ \#{4}
    | \banswer\ (?:in|inside|within)\ a\ box\b | \bbox\ (?:your|the)\ (?:final\ )?answer""",
    re.IGNORECASE | re.VERBOSE,
)
# The search above is slow, and most questions hold none of these.
_HINTS = ("answer", "\\boxed", "####", "答案")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def messages(question: Any) -> list[dict[str, str]]:
    if question is None or (isinstance(question, str | list) and not question):
        raise DataError("the question is missing")
    if isinstance(question, str) and _MESSAGES_AS_TEXT.match(question):
        raise DataError("the question is a list of messages saved as text: export the rows as JSON Lines or parquet")
    given = question if isinstance(question, list) else [{"role": "user", "content": question}]
    chat = [{"role": cell(message, "role"), "content": cell(message, "content")} for message in given]
    if not all(isinstance(value, str) for message in chat for value in message.values()):
        raise DataError("the question is neither text nor a list of messages with a role and text content")
    if chat[-1]["role"] != "user" or not chat[-1]["content"].strip():
        raise DataError("the question is blank, or its last message is not the user's")
    return chat


def says_how_to_answer(chat: list[dict[str, str]]) -> bool:
    text = "\n".join(message["content"] for message in chat if message["role"] != "assistant")
    lower = text.lower()
    return any(hint in lower for hint in _HINTS) and bool(_SAYS_HOW.search(text))
