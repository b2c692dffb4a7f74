"""Where a warning goes. Each case has a process of its own, since logging's state is global."""

import pickle
import subprocess
import sys

import pytest

from gradloc._log import logger

START = "import logging, logging.config, sys; root = logging.getLogger(); own = lambda: logging.getLogger('gradloc')"
IMPORT = "from gradloc._log import Log, logger"
LINE = "GradLoc: a spike"
QUIET_CONFIG = {"version": 1, "root": {"level": "ERROR", "handlers": []}}
CONSOLE_CONFIG = {"version": 1, "handlers": {"h": {"class": "logging.StreamHandler"}}, "root": {"handlers": ["h"]}}
AS_VLLM = "logging.basicConfig(); root.setLevel('ERROR'); root.handlers[0].setLevel('ERROR')"


def console(folder, *statements):
    code = "\n".join([START, *statements, "Log(0).say('a spike')"])
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "change",
    [
        "pass",
        AS_VLLM,
        "logging.basicConfig(level='CRITICAL')",
        "logging.basicConfig(); logging.basicConfig(stream=sys.stdout, force=True)",
        "logging.basicConfig(filename='root.log', force=True)",
        "logging.basicConfig(); root.handlers.clear()",
        "logging.basicConfig(); root.handlers[0].addFilter(lambda record: False)",
        "logging.basicConfig(); import io; sys.stderr = io.TextIOWrapper(sys.stderr.buffer, line_buffering=True)",
        "root.addHandler(logging.NullHandler()); root.disabled = True",
        "from rich.logging import RichHandler; root.addHandler(RichHandler())",
        f"logging.config.dictConfig({QUIET_CONFIG})",
        f"logging.config.dictConfig({CONSOLE_CONFIG})",
        f"{AS_VLLM}; own().addHandler(logging.StreamHandler())",
    ],
)
@pytest.mark.parametrize("first", [True, False], ids=["before the import", "after it"])
def test_a_warning_reaches_the_console_once_whatever_is_done_to_the_root(tmp_path, change, first):
    assert console(tmp_path, *((change, IMPORT) if first else (IMPORT, change))).count(LINE) == 1


@pytest.mark.parametrize(
    "mute",
    ["own().setLevel('ERROR')", "own().disabled = True", "own().addFilter(lambda record: False)", "logging.disable()"],
)
def test_a_user_can_mute_it_even_before_the_import(tmp_path, mute):
    assert console(tmp_path, "logging.basicConfig()", mute, IMPORT) == ""


def test_a_user_can_redirect_it(tmp_path):
    redirect = "own().addHandler(logging.FileHandler('own.log')); own().propagate = False"
    assert console(tmp_path, IMPORT, "logging.basicConfig(level='ERROR')", redirect) == ""
    assert (tmp_path / "own.log").read_text() == f"{LINE}\n"


def test_the_roots_file_gets_it_too(tmp_path):
    console(tmp_path, IMPORT, "logging.basicConfig(filename='root.log')")
    assert (tmp_path / "root.log").read_text() == f"WARNING:gradloc:{LINE}\n"


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ("pass", 0),
        ("own().setLevel(10)", 1),
        ("logging.basicConfig(level=10)", 1),
        ("logging.basicConfig(level=10, filename='root.log')", 0),
    ],
)
def test_details_are_shown_only_on_request(tmp_path, change, count):
    assert console(tmp_path, IMPORT, change, "logger.debug('a detail')").count("a detail") == count


def test_the_logger_can_be_pickled():
    assert pickle.loads(pickle.dumps(logger)) is logger
