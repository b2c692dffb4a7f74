"""Ask the reward that training uses whether a right response can earn it."""

import atexit
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from gradloc._tools.patching import diff, shipped_patch

TIMEOUT = 10.0
_WORKERS = 4
_TIMED_OUT = -1.0
_REWARD_FILE = "verl/utils/reward_score/math_verify.py"
# These always earn the reward, and are most of any large set. A test holds this pattern to the real reward.
PLAIN = re.compile(r"-?[0-9]{1,100}(\.[0-9]{1,30})?|-?\\d?frac\{[0-9]{1,30}\}\{[1-9][0-9]{0,30}\}")
_WORDS = r"[^\W\d_]+[,:]?(?: +[^\W\d_]+[,:]?)*"
_IN_WORDS = re.compile(rf"(?:({_WORDS}) +)?([-$(]*[\d\\].*?)(?:(?<![-+*/=<>,]) +({_WORDS})\.?)?")
# Short runs of letters, as in `\frac{1}{2} pq`, are products.
_PROSE = re.compile(r"[^\W\d_]{4}|\bis\b|[^\W\d_]{2} [^\W\d_]{2}")


@dataclass(frozen=True)
class Doubt:
    """What is wrong with a ground truth. Unless it is fatal, the row is kept and counted in a warning."""

    text: str
    fatal: bool = True


_LITERAL = Doubt("have an answer that the reward cannot parse, so that only the same spelling earns it", fatal=False)
_COMMA = Doubt("have an answer such as 1,5, which the reward reads as two numbers, not as 1.5", fatal=False)
_UNCHECKED = Doubt("have an answer that was not checked against the reward (pip install math-verify)", fatal=False)


def reward_source() -> bytes:
    """The patch rewrites the whole file below its licence, so the code is there with no verl and no git."""
    hunk = diff.parse(shipped_patch().read_bytes())[_REWARD_FILE].text.partition(b"\n@@")[2]
    return b"".join(line[1:] for line in hunk.splitlines(keepends=True)[1:] if line.startswith((b"+", b" ")))


@cache
def _compute_score() -> Callable[..., float]:
    folder = tempfile.mkdtemp(prefix="gradloc-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    file = Path(folder, "reward.py")  # Each worker process starts from this file.
    file.write_bytes(reward_source())
    logging.getLogger("gradloc_reward").disabled = True  # A timeout is reported with its row.
    spec = spec_from_file_location("gradloc_reward", file)
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.compute_score


def _score(response: str, truth: str) -> float:
    return _compute_score()(f"\\boxed{{{response}}}", truth, timeout_score=_TIMED_OUT, timeout=TIMEOUT)


class Checker:
    """Judges each distinct ground truth once, in the reward's own worker processes, which bound its time."""

    def __init__(self) -> None:
        self._installed = find_spec("math_verify") is not None
        self._judged: dict[str, Doubt | None] = {}
        self._parsed_shapes: set[str] = set()
        self.agree = lru_cache(maxsize=100_000)(self._agree)

    def doubts(self, truths: Iterable[str]) -> dict[str, Doubt]:
        asked = {truth for truth in truths if not PLAIN.fullmatch(truth)}
        if not self._installed:
            return dict.fromkeys(asked, _UNCHECKED)
        if new := [truth for truth in asked if truth not in self._judged]:
            _compute_score()  # Loaded before the threads start, so that they share one pool of workers.
            with ThreadPoolExecutor(_WORKERS) as threads:
                for truth, doubt in zip(new, threads.map(_judge, new), strict=True):
                    self._judged[truth] = doubt or self._spelling(truth)
        return {truth: doubt for truth in asked if (doubt := self._judged[truth])}

    def _spelling(self, truth: str) -> Doubt | None:
        """Parsing is slow, and answers that differ only in their numbers parse alike."""
        shape = re.sub("[0-9]+", "1", truth)
        if shape not in self._parsed_shapes and not _parses(truth):
            return _LITERAL
        self._parsed_shapes.add(shape)
        return None

    def _agree(self, one: str, other: str) -> bool:
        """Whether two different spellings, such as 0.5 and 1/2, are the same answer."""
        if all(re.fullmatch("0|-?[1-9][0-9]*", truth) for truth in (one, other)):
            return one == other
        return self._installed and _score(one, other) == 1


def _judge(truth: str) -> Doubt | None:
    score = _score(truth, truth)
    if score == _TIMED_OUT:
        return Doubt(f"the reward takes over {TIMEOUT:g} s on the answer '{truth:.60}', and then gives 0: simplify it")
    if score != 1:
        return Doubt(f"the answer '{truth:.60}' scores 0 even against itself in a box: check its LaTeX")
    # The reward also compares spellings, so nearly any text equals itself. The checks below look past that.
    if len(truth) < 200 and (parts := _IN_WORDS.fullmatch(truth)):
        before, result, after = parts.groups("")
        if _PROSE.search(f"{before},{after}") and _score(result, truth) != 1:
            return Doubt(
                f"the reward reads the words of the answer '{truth:.60}' as variables, so that {result:.60} scores 0: "
                "give the result alone, or put the whole in \\text{}"
            )
    if re.fullmatch(r"-?\d+,(\d{1,2}|\d{4,})|-?0,\d+", truth):
        return _COMMA
    return None


def _parses(truth: str) -> bool:
    """This needs no time limit: a worker has just parsed the same text within one."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own limits are off.
    return bool(parse(f"\\boxed{{{truth}}}", [LatexExtractionConfig()], "no_fallback", parsing_timeout=None))
