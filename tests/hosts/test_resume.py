"""A run fails from too high a learning rate, on purpose. What `explain` prints is then followed to the letter."""

import json
import re
import shlex
from importlib import import_module
from importlib.util import find_spec
from statistics import fmean

import pytest
from support.ranks import RankPool

from gradloc._cli import main

pytestmark = pytest.mark.slow
ACTOR, RATE, WARM_UP, STEPS = "actor_rollout_ref.actor", 0.06, 60, 48


class OnVerl:
    def __init__(self, ranks, folder):
        self._ranks, self.folder = ranks, folder

    def run(self, steps, lines=(), _text=""):
        """Each printed line goes to the end of the launch command."""
        own = [f"{ACTOR}.optim.lr={RATE}", f"{ACTOR}.optim.lr_warmup_steps={WARM_UP}"]
        arguments = self.folder, steps, own + shlex.split(" ".join(lines))
        return self._ranks(1, lambda: import_module("support.learning.on_verl").learn(*arguments))[0]

    def without_the_setting(self, lines, text):
        return [re.sub(r"\S*use_configured_lr\S*", "", line) for line in lines], text


class OnTrl:
    def __init__(self, ranks, folder):
        self._ranks, self.folder = ranks, folder

    def run(self, steps, lines=("", ""), text=""):
        """The first line goes into `GRPOConfig`, the second into `train`, and the text says what `attach` gets."""
        to_attach = re.findall(r"add (\S+) to the call to attach", text)
        config, train, settings = (eval(f"dict({each})") for each in (*lines, ", ".join(to_attach)))
        config = {"learning_rate": RATE, "warmup_steps": WARM_UP, "max_steps": steps} | config
        arguments = self.folder, config, settings, train
        return self._ranks(1, lambda: import_module("support.learning.on_trl").learn(*arguments))[0]

    def without_the_setting(self, lines, _text):
        return lines, ""


@pytest.fixture(params=[OnVerl, *[OnTrl] * bool(find_spec("trl"))])
def user(request, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with RankPool(mix_devices=True) as pool:
        yield request.param(pool.run, tmp_path / "my run's (1)")


def explain(folder, capsys):
    """The conclusion, the lines to paste, and the rest of what is printed."""
    assert main(["explain", str(folder), "--json"]) == 0
    conclusion = json.loads(capsys.readouterr().out)
    assert main(["explain", str(folder)]) == 0
    printed = capsys.readouterr().out
    return conclusion, re.findall(r"^  (\S.*)", printed, re.MULTILINE), " ".join(printed.split())


def advised_rate(lines):
    return float(re.search(r"(?:lr|learning_rate)=([\d.e-]+)", lines[0])[1])


def test_the_printed_words_put_the_new_rate_in_force_and_the_run_recovers(user, capsys):
    failed = user.run(STEPS)
    conclusion, lines, text = explain(user.folder, capsys)
    assert (conclusion["state"], conclusion["cause"]) == ("failed", "step_size")
    rate, last = advised_rate(lines), conclusion["last_good_step"]

    # With the new rate alone, the checkpoint brings the old one back. GradLoc says so, and changes nothing.
    ignored = user.run(last + 2, *user.without_the_setting(lines, text))
    first = min(ignored.rates)
    assert last - 4 < first - 1 <= last
    assert ignored.rates == pytest.approx({step: failed.rates[step] for step in ignored.rates})
    log = [json.loads(line) for line in (user.folder / "bisect_dump/health.jsonl").read_text().splitlines()]
    (warning,) = [each["message"] for line in log for each in line["warnings"] if each["rule"] == "restored_rate"]
    assert all(word in warning for word in (f"of {RATE}.", f"{rate:.3g} is not in force", "use_configured_lr=True"))

    mended = user.run(STEPS, lines, text)
    assert mended.rates == pytest.approx({step: failed.rates[step] * rate / RATE for step in range(first, STEPS + 1)})
    assert mended.logged_rates == pytest.approx({step: mended.rates[step] for step in mended.logged_rates})
    start, lost, regained = (
        fmean(run.rewards[step] for step in range(end - 4, end + 1))
        for run, end in ((failed, 5), (failed, STEPS), (mended, STEPS))
    )
    assert lost < start < regained
    assert explain(user.folder, capsys)[0]["state"] == "healthy"
