"""The `gradloc` command. Each subcommand's module loads only when it is run, which keeps start-up short."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from gradloc._version import __version__

# Each module has `main(argv) -> int`.
_COMMANDS = {
    "explain": ("gradloc._tools.report.explain", "say from any trainer's log how a run stands, and what to change"),
    "show": ("gradloc._tools.report.show", "show how a run went, and its spikes, in the terminal"),
    "watch": ("gradloc._tools.watch.command", "follow a run, and send a message when it turns or goes silent"),
    "blame": ("gradloc._tools.report.blame", "say which data, reward and tokens are moving a target"),
    "report": ("gradloc._tools.report.page", "write how a run went, or how several compare, to one HTML page"),
    "replay": ("gradloc._tools.replay.command", "run a spike's blamed rows again on one device"),
    "export": ("gradloc._tools.report.export", "write a table of a run as CSV or parquet"),
    "apply": ("gradloc._tools.patching.command", "apply the patch to verl 0.7.0"),
    "prepare-data": ("gradloc._tools.data.command", "turn questions and answers into verl's data files"),
    "launch": ("gradloc._tools.launch.command", "check a GRPO run on patched verl, and start it"),
    "demo": ("gradloc._tools.demo.command", "plant a fault in a real GRPO run on CPU, and find it"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="gradloc", description="A debugger for RL training of language models.")
    parser.add_argument("--version", action="version", version=f"gradloc {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    return int(import_module(_COMMANDS[command][0]).main(arguments[1:]))
