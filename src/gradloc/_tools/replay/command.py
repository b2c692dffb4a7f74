"""`gradloc replay`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from gradloc._storage import encode
from gradloc._tools.replay import files
from gradloc._tools.replay.result import CannotReplay
from gradloc._tools.report import command

_DETAILS = """\
Give --model verl's global_step_N, TRL's checkpoint-N, any folder that
save_pretrained wrote, or a name on the Hugging Face Hub. Keep a LoRA adapter
unmerged. A sharded checkpoint must be merged first, and the error then gives
the whole command:
  verl, FSDP      python -m verl.model_merger merge --backend fsdp ...
  verl, Megatron  the same with --backend megatron, which needs a GPU
  TRL, FSDP       accelerate merge-weights ...
verl's merger rounds the weights to bfloat16, so the replay in float32 then
differs from the others only in its arithmetic.

A replay needs transformers 4.56 or later, and the .safetensors file beside the
record, which older records lack. The device must hold the model, its gradient
and each layer's input. What does not fit is left out, with a warning. The
loss's derivative is taken as recorded. The rollout engine, images, dropout,
packing and expert routes are not replayed.
"""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gradloc replay",
        description="Run a spike's blamed rows again on one device, and say whether the spike is in\n"
        "the data, the weights or the numerics.",
        epilog=_DETAILS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("record", metavar="RECORD", type=Path, help="a spike_*.json file")
    parser.add_argument("--model", required=True, help="the last checkpoint before the spike: a folder or a hub name")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    arguments = parser.parse_args(argv)
    command.tolerate_any_encoding()
    try:
        model = files.model_folder(arguments.model, files.read_record(arguments.record))  # before the slow imports
        from transformers.utils import logging

        from gradloc._tools.replay.run import replay

        logging.disable_progress_bar()
        result = replay(arguments.record, model, device=arguments.device)
    except ModuleNotFoundError as error:
        command.complain(f"A replay needs {error.name}. Install what it uses: pip install torch transformers")
        return command.BAD_INPUT
    except CannotReplay as error:
        command.complain(str(error))
        return command.BAD_INPUT
    print(json.dumps(json.loads(encode(result)), indent=2) if arguments.json else result)
    return 0
