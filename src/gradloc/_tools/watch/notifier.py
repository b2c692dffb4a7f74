"""Send messages through Apprise. A service's address holds a secret, so it is only ever named by its number."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import apprise

from gradloc._runlog.errors import Unusable
from gradloc._text import printable
from gradloc._tools.watch.follower import Message

_LONGEST_WAIT = 16  # looks between two tries of a service that is down
# Chat services read markup even in a message that is sent as text. These signs could call people, make a link or an
# image, or begin a style. Each is replaced by its full-width form, which looks the same and does nothing.
_MARKUP = re.compile(r"[<>*`~|\[\]]|(?<!\w)[@_]|:(?=//)|(?<=www)\.|&(?=#?\w+;)")
_TO_FULL_WIDTH = 0xFEE0


@dataclass
class _Service:
    name: str
    sender: apprise.Apprise
    waiting: dict[str, Message] = field(default_factory=dict)
    failures: int = 0
    rest: int = 0


class Notifier:
    """Each service gets each message once. One that is down is tried again, with the latest on each subject.

    Raises:
        Unusable: for an address that Apprise does not understand.
    """

    def __init__(self, addresses: Sequence[str]) -> None:
        self._services = []
        for number, address in enumerate(addresses, 1):
            name = f"--notify address {number}" if addresses[1:] else "the --notify address"
            with _quietly():
                plugin = apprise.Apprise.instantiate(address.strip())
            if plugin is None:
                raise Unusable(
                    f"Apprise does not understand {name}. Give one address to each --notify, in quotes, in a form "
                    "such as 'slack://TOKEN_A/TOKEN_B/TOKEN_C' or 'ntfys://HOST/TOPIC'. `apprise --details` lists them."
                )
            self._services.append(_Service(name, apprise.Apprise(plugin)))

    @property
    def down(self) -> list[str]:
        """A sentence for each service that has not taken its messages."""
        names = (each.name for each in self._services if each.failures)
        return [f"A message could not be sent to {name}. It will be tried again." for name in names]

    def send(self, messages: Sequence[Message]) -> None:
        """Call it at each look, also with no new message."""
        for service in self._services:
            for message in (each for each in messages if each.is_news):
                service.waiting[message.subject], service.rest = message, 0
            service.rest -= 1
            for message in list(service.waiting.values()) if service.rest <= 0 else ():
                if not _delivers(service.sender, message):
                    service.failures, service.rest = service.failures + 1, min(2**service.failures, _LONGEST_WAIT)
                    break
                del service.waiting[message.subject]
                service.failures = 0


def _delivers(sender: apprise.Apprise, message: Message) -> bool:
    title, body = _inert(f"GradLoc: {message.title}"), "\n\n".join(map(_inert, message.lines))
    kind = apprise.NotifyType.FAILURE if message.is_alarm else apprise.NotifyType.INFO
    with _quietly(), suppress(Exception):  # An error's text may hold the address.
        return bool(sender.notify(title=title, body=body, notify_type=kind, body_format=apprise.NotifyFormat.TEXT))
    return False


def _inert(text: str) -> str:
    return _MARKUP.sub(lambda sign: chr(ord(sign[0]) + _TO_FULL_WIDTH), printable(text))


@contextmanager
def _quietly() -> Iterator[None]:
    """Apprise and the libraries under it log parts of an address.

    Python prints and drops what is raised in one of their finalizers, so a Ctrl-C that lands there is raised again.
    """
    dropped: list[type[BaseException]] = []
    logging.disable()
    hook, sys.unraisablehook = sys.unraisablehook, lambda lost: dropped.append(lost.exc_type)
    try:
        yield
    finally:
        sys.unraisablehook = hook
        logging.disable(logging.NOTSET)
    if KeyboardInterrupt in dropped:
        raise KeyboardInterrupt
