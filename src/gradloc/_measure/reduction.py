"""Reduce one rank's passes of one optimizer step to their sums, as they arrive."""

from torch import Tensor

from gradloc._backends.base import Topology
from gradloc._backends.devices import is_accelerator, on_device
from gradloc._backends.guard import Guard
from gradloc._backends.recorded import RecordedPass
from gradloc._measure import step_sums
from gradloc._measure.health import HealthSums
from gradloc._measure.pieces import PIECE, Block, Conditions, Rows
from gradloc._measure.tally import Tally

# On an accelerator, launching an operation costs more than running it. So there the pieces grow with the step, to
# this part of its positions so far.
_PIECES_ON_ACCELERATOR = 64


class Reduction:
    """Its memory does not grow with the step. Micro-batches smaller than a piece wait until they fill one.

    Args:
        salt: a number that differs between steps, and is the same on all ranks.
    """

    def __init__(self, topology: Topology, conditions: Conditions, loss_scale: Tensor, salt: int) -> None:
        self._speaks, self._conditions, self.loss_scale = topology.speaks, conditions, loss_scale
        self._device = loss_scale.device
        self.health_guard = Guard()
        """An error in the health sums costs only those. Any other error is raised."""
        self._for_trigger = Tally(step_sums.MEASURES, salt, self._device)
        self._health = HealthSums(topology, salt, self._device, fresh=conditions.fresh)
        self._waiting: list[Block] = []
        self._positions = self._waiting_positions = 0

    def add(self, recorded: RecordedPass) -> None:
        """Call it once for each pass, after its backward half."""
        self._positions += recorded.batch.weights.numel()
        with self.health_guard:
            self._health.add_pass(recorded, self._piece)
        if self._speaks:
            block = Block.of(recorded)
            if self._waiting and (
                self._waiting_positions + block.positions > PIECE or not block.fits(self._waiting[0])
            ):
                self._sum_waiting()
            self._waiting.append(block)
            self._waiting_positions += block.positions
            if 2 * self._waiting_positions > PIECE:
                self._sum_waiting()

    def for_trigger(self) -> Tensor:
        """The vector for `step_sums.read`."""
        self._sum_waiting()
        return self._for_trigger.vector()

    def for_health(self, *, held_out: bool) -> Tensor:
        """The vector for `Health.update`. `held_out`: the weights have changed, and not by training on these rows."""
        self._sum_waiting()
        return self._health.vector(held_out=held_out)

    @property
    def _piece(self) -> int:
        return max(PIECE, self._positions // _PIECES_ON_ACCELERATOR) if is_accelerator(self._device) else PIECE

    def _sum_waiting(self) -> None:
        waiting, self._waiting, self._waiting_positions = self._waiting, [], 0
        for block in Block.joined(waiting).split(self._piece) if waiting else ():
            rows = Rows(block, self._piece, self._conditions, on_device(self.loss_scale, block.device))
            self._for_trigger.add(rows)
            with self.health_guard:
                self._health.add(rows)
