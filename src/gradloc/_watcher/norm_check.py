"""Hold GradLoc's reading of the gradient against the host's own."""

import math

from torch import Tensor

from gradloc._backends.parking import local
from gradloc._log import Log

# A host may round its norm to bfloat16, and sum in another order.
_TOLERANCE = 0.05
_BLIND = "GradLoc is not reading the gradient that the host applies, so it cannot see every spike"


class NormCheck:
    """Until the norms have once agreed, it waits for the host's. After that it rides on the next step's collective."""

    def __init__(self, log: Log) -> None:
        self._log, self._trusted = log, False
        self._expected: float | None = None
        self._waiting: float | None = None
        self.host_norm: Tensor | float = 0.0

    def expect(self, norm: float | None) -> None:
        """The norm of the gradient that GradLoc has left in place; None if the host will not see one."""
        self._expected = norm

    def take(self, host_norm: Tensor | float) -> None:
        expected, self._expected = self._expected, None
        if expected is None:
            return
        norm = local(host_norm).detach().reshape(()) if isinstance(host_norm, Tensor) else host_norm
        if self._trusted:
            self._waiting, self.host_norm = expected, norm
        else:
            self._compare(expected, float(norm))

    def settle(self, host_norm: float) -> None:
        """Compare the step before, now that its norm has come back with the collective."""
        if self._waiting is not None:
            self._compare(self._waiting, host_norm)
        self._waiting, self.host_norm = None, 0.0

    def warn_of_no_gradient(self) -> None:
        self._log.once_for_all(_BLIND, "the loss has a gradient, but every .grad is None")

    def _compare(self, ours: float, theirs: float) -> None:
        if math.isclose(ours, theirs, rel_tol=_TOLERANCE):
            self._trusted |= ours > 0
        elif math.isfinite(ours) and math.isfinite(theirs):
            self._log.once_for_all(_BLIND, f"it finds a norm of {ours:.4g} in .grad, and the host {theirs:.4g}")
