"""What a replay needs: the schema of the safetensors file beside a spike's record. docs/records.md describes it."""

import json
import os
from dataclasses import asdict, dataclass, field, fields

from torch import Tensor

SAVED_VERSION = 1
_KEY = "gradloc"

Place = tuple[int, int]
"""A row's data rank, and its index there."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedRow:
    """One row without the padding that nothing depends on. Each tensor has one value for each column that is left.

    The last four are zero in the prompt. Like a record's norms, they are for the gradient that is averaged over the
    ranks and carries no loss scale.
    """

    columns: Tensor  # where it stood in the host's `input_ids`
    response_positions: Tensor  # negative in the prompt
    input_ids: Tensor
    attention_mask: Tensor
    log_probs: Tensor
    weights: Tensor
    cotangents: Tensor  # of the log-probs
    entropy_cotangents: Tensor


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How the rows were trained on, and what was usual in the rest of the batch."""

    precision: str
    loss_scale: float = 1.0
    data_size: int = 1
    temperature: float | None = None
    usual_estimate: float | None = None  # the root mean square of |cotangent| (1 - p) over the tokens not blamed
    usual_gain: float | None = None  # the norm of their gradient, over the norm of those estimates
    other_terms: bool = False  # whether the loss reaches a token through an output that is not saved
    record: str = ""  # which one the file belongs to


@dataclass(frozen=True)
class SavedRows:
    """The blamed rows, and one ordinary row by which to recognize the weights."""

    conditions: Conditions
    rows: dict[Place, SavedRow] = field(default_factory=dict)

    def encode(self) -> bytes:
        from safetensors.torch import save  # here, because a run without a spike has no need of it

        tensors = {
            f"{rank}/{index}/{name}": tensor
            for (rank, index), row in self.rows.items()
            for name, tensor in vars(row).items()
        }
        return save(tensors, {_KEY: json.dumps({"format_version": SAVED_VERSION, **asdict(self.conditions)})})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "SavedRows":
        """Fields and tensors that are not known are ignored, so adding one needs no new version."""
        from safetensors import safe_open

        with safe_open(os.fspath(path), "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            if header["format_version"] > SAVED_VERSION:
                raise ValueError("it comes from a newer GradLoc; upgrade it")
            names = file.keys()
            places = sorted({(int(rank), int(row)) for rank, row, _ in (name.split("/") for name in names)})
            rows = {
                (rank, row): SavedRow(**{f.name: file.get_tensor(f"{rank}/{row}/{f.name}") for f in fields(SavedRow)})
                for rank, row in places
            }
        return cls(Conditions(**{f.name: header[f.name] for f in fields(Conditions) if f.name in header}), rows)


def record_name(update: tuple[int, int, int], time: str | None) -> str:
    """A file's name is not enough: a resumed run can repeat a step, and a user can rename a record."""
    return "step {}, epoch {}, mini-batch {}, at {}".format(*update, time)
