"""Keep GradLoc's own errors out of the host's passes."""

from types import TracebackType

from gradloc._log import logger


class Guard:
    """A block under it cannot raise. An error in one leaves the optimizer step unmeasured.

    Put GradLoc's own code in such a block, but never the host's, whose errors are its own, and never a collective.
    """

    def __init__(self) -> None:
        self.error: str | None = None
        """The step's first. It is kept as text, since a traceback would keep the pass's tensors alive."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if self.error is None:
            logger.debug("GradLoc could not record a pass", exc_info=error)
            self.error = f"{type(error).__name__}: {error}"
        return True

    def take_error(self) -> str | None:
        """End the step."""
        error, self.error = self.error, None
        return error
