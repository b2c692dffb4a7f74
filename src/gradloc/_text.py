"""Model output is untrusted: make it safe to print."""

import unicodedata


def printable(text: str) -> str:
    """Spell out control, format and separator characters, so that they cannot act on a terminal or a log."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else character
        for character in text
    )
