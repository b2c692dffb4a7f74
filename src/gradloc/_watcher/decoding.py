"""Token ids as text, one piece for each token."""

from collections.abc import Sequence
from typing import Any

from gradloc._log import Log
from gradloc._record import KeptText

_BROKEN = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Decoder:
    """It shows ids in angle brackets where there is no tokenizer, or the tokenizer fails."""

    def __init__(self, tokenizer: Any, log: Log) -> None:
        self._tokenizer, self._log = tokenizer, log
        self._known: dict[tuple[int, ...], str] = {}
        self._anchor: tuple[list[int], int] | None = None

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A character that spans several tokens goes to the last of them."""
        pieces, start = [], 0
        while start < len(ids):
            stops = range(start + 1, min(start + 2 * _LONGEST_CHARACTER, len(ids)) + 1)
            stop = next((stop for stop in stops if not self._decode(ids[start:stop]).endswith(_BROKEN)), start + 1)
            if self._decode(ids[start:stop]).startswith(_BROKEN):
                stop = start + 1  # a stray byte, which must not swallow the token after it
            pieces += [""] * (stop - start - 1) + [self._decode(ids[start:stop])]
            start = stop
        return pieces

    def text(self, ids: Sequence[int]) -> str | None:
        """None if there is no tokenizer, or it fails."""
        if self._tokenizer is not None:
            with self._log.surviving("the tokenizer failed, so records show token ids"):
                return self._after_anchor(list(ids)) if ids else ""
        return None

    def kept(self, ends: KeptText) -> KeptText:
        """With its text in place of its ids, if they can be decoded."""
        ids = ends.token_ids or []
        halves = [ids[: len(ids) // 2], ids[len(ids) // 2 :]] if ends.omitted else [ids]
        texts = [text for each in halves if (text := self.text(each)) is not None]
        if len(texts) < len(halves):
            return ends
        return KeptText(ends.length, ends.omitted, text=f" [{ends.omitted:,} tokens left out] ".join(texts))

    def around(self, before: list[int], token: int, after: list[int]) -> tuple[str, str, str]:
        """A token that is only part of a character shows the whole character."""
        pieces, at = self.pieces([*before, token, *after]), len(before)
        if not pieces[at] and self._decode([token]):
            at = next((index for index in range(at, len(pieces)) if pieces[index]), at)
        return "".join(pieces[:at]).lstrip(_BROKEN), pieces[at], "".join(pieces[at + 1 :]).rstrip(_BROKEN)

    def _decode(self, ids: Sequence[int]) -> str:
        key = tuple(ids)
        if key not in self._known:
            self._known[key] = "".join(f"<{each}>" for each in ids)
            if self._tokenizer is not None:
                with self._log.surviving("the tokenizer failed, so records show token ids"):
                    self._known[key] = self._after_anchor(list(ids))
        return self._known[key]

    def _after_anchor(self, ids: list[int]) -> str:
        """Some tokenizers strip the space from the first token, so another goes in front."""
        if self._anchor is None:
            anchor = (
                list(self._tokenizer.encode("a", add_special_tokens=False))
                if hasattr(self._tokenizer, "encode")
                else []
            )
            self._anchor = anchor, len(self._tokenizer.decode(anchor)) if anchor else 0
        anchor, length = self._anchor
        return str(self._tokenizer.decode(anchor + ids))[length:]
