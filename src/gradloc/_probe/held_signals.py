"""Keep signal handlers from running while extra passes have the weights, gradients and buffers out of place."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

# Schedulers kill a job about 30 s after they have asked it to end, and its handler needs most of that for a checkpoint.
PATIENCE_SECONDS = 5.0
_REQUESTS_TO_END = (signal.SIGTERM, signal.SIGINT)
# More than any system's `struct sigaction` takes. Its first field is the handler.
_Action = ctypes.c_void_p * 64


class _Held(threading.local):
    arrived: Callable[[], list[int]] | None = None
    asked_at: float | None = None


_held = _Held()


@contextmanager
def holding_signals() -> Iterator[None]:
    """Python's handlers run when the outermost such block ends, and what they raise comes out of it."""
    if _held.arrived is not None:
        yield
        return
    handlers = {int(each): handler for each in signal.valid_signals() if callable(handler := signal.getsignal(each))}
    if os.name != "posix" and threading.current_thread() is not threading.main_thread():
        yield
        return
    hold = _in_main_thread if threading.current_thread() is threading.main_thread() else _in_other_thread
    with hold(handlers) as arrived:
        _held.arrived, _held.asked_at = arrived, None
        try:
            yield
        finally:
            _held.arrived = None


def is_overdue() -> bool:
    """Whether a request to end the process has been held for so long that the extra passes should be given up."""
    if _held.arrived is None or not any(each in _REQUESTS_TO_END for each in _held.arrived()):
        return False
    _held.asked_at = _held.asked_at or time.monotonic()
    return time.monotonic() - _held.asked_at >= PATIENCE_SECONDS


@contextmanager
def _in_main_thread(handlers: dict[int, Any]) -> Iterator[Callable[[], list[int]]]:
    arrived: list[tuple[int, FrameType | None]] = []

    def note(number: int, frame: FrameType | None) -> None:
        arrived.append((number, frame))

    def put_back(number: int) -> None:
        if signal.getsignal(number) is note:  # or else the pass has set a handler of its own
            signal.signal(number, handlers[number])

    def deliver() -> None:
        with ExitStack() as calls:  # it makes every call, the last first, even if some raise
            for number, frame in reversed(arrived):
                calls.callback(_call_handler, number, frame)

    with ExitStack() as stack:
        stack.callback(deliver)
        for number in handlers:
            stack.callback(put_back, number)
            signal.signal(number, note)
        yield lambda: [number for number, _ in arrived]


def _call_handler(number: int, frame: FrameType | None) -> None:
    if callable(handler := signal.getsignal(number)):
        handler(number, frame)  # raising the signal again would wake an event loop a second time
    else:  # an earlier handler has removed this one
        signal.raise_signal(number)


@contextmanager
def _in_other_thread(handlers: dict[int, Any]) -> Iterator[Callable[[], list[int]]]:
    """Python lets only the main thread set handlers, and would run them there at any moment. So this goes through libc.

    The stand-in handler is `sigignore`. It is safe inside a signal, and leaves a mark: that signal is then ignored.
    Repeats of one signal count as one, as they do while a signal is blocked.
    """
    libc = ctypes.CDLL(None)
    numbers = [each for each in handlers if each != signal.SIGCHLD]  # ignoring that one would discard exit statuses

    def exchange(number: int, action: Any = None) -> Any:
        libc.sigaction(number, action, before := _Action())
        return before

    def put_back(number: int, action: Any) -> None:
        if (now := exchange(number, action))[0] == signal.SIG_IGN:
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        elif now[0] != ctypes.cast(libc.sigignore, ctypes.c_void_p).value:  # the main thread has set another since
            exchange(number, now)

    with ExitStack() as stack:
        for number in numbers:
            stack.callback(partial(put_back, number, exchange(number)))
            libc.signal(number, libc.sigignore)
        yield lambda: [number for number in numbers if exchange(number)[0] == signal.SIG_IGN]
