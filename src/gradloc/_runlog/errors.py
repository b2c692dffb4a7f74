"""Why a log could not be read."""


class Unusable(Exception):
    """The log cannot be used. The message gives the reason and the cure, and may quote the log."""


class NoLog(Unusable):
    """The folder holds no trainer's log."""
