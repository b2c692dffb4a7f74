"""Text from patched verl's workers reaches its driver's loggers. The other hosts' are tested in tests/hosts."""

import json
import sys
from types import SimpleNamespace

from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.hosts import logged
from torch.utils.tensorboard import SummaryWriter
from verl import DataProto
from verl.utils.metric import reduce_metrics

from gradloc._record import Conclusion
from gradloc._tools.demo import isolation
from gradloc.hosts._loggers import CONCLUSION, SPIKES, News, TextWriter
from gradloc.hosts._verl_settings import STEP_KEY

MARKUP = "![x](y) <b>&lt; `a` *b* _c_ \\[|"
# The trainer's part of a step, with verl's own loggers. It is a process of its own, so that W&B has no network.
DRIVER = """
import json, sys
from hydra import compose, initialize_config_module
from verl import DataProto
from verl.utils.metric import reduce_metrics
from verl.utils.tracking import Tracking
from gradloc.hosts.verl_actor import TrainerHooks

def fit(hooks):
    logger = Tracking("project", "run", ["tensorboard", "wandb"])
    for step, workers in enumerate(zip(*json.load(open(sys.argv[1]))), start=1):
        output = DataProto.concat([DataProto(meta_info={"metrics": metrics}) for metrics in workers])
        hooks.after_update(output)
        logger.log(data=reduce_metrics(output.meta_info["metrics"]), step=step)

with initialize_config_module("verl.trainer.config", version_base=None):
    fit(TrainerHooks(compose("ppo_trainer", ["actor_rollout_ref.actor.grad_norm_threshold=auto"])))
"""


def test_sentences_travel_from_two_workers_to_both_loggers(ranks, tmp_path):
    def train():
        quiet, spiking = Case(Setup(rows=4, width=24)), Case(Setup(rows=4, width=24))
        faults.token_mismatch(spiking)
        run, sent = Run(quiet, grad_norm_threshold=150.0), []
        for step, case in enumerate([quiet, spiking, quiet], start=1):
            data = case.own_data()
            data.meta_info[STEP_KEY] = step
            data.non_tensor_batch["extra_info"][:] = {"id": MARKUP}
            sent.append(run.actor.update_policy(data))
        # A recipe with its own loop has no hook to take text out, and verl's reduction would fail on it.
        reduce_metrics(DataProto.concat([DataProto(meta_info={"metrics": run.update()})]).meta_info["metrics"])
        return sent

    (tmp_path / "metrics.json").write_text(json.dumps(ranks(2, train)))
    command, lines = [sys.executable, "-c", DRIVER, str(tmp_path / "metrics.json")], []
    assert isolation.run(command, logged.environment(tmp_path), on_line=lines.append, timeout=300) == 0, "".join(lines)
    for read in (logged.in_tensorboard, logged.in_wandb):
        ((step, [spike]),) = read(tmp_path, "spikes").items()
        assert step == 2 and spike.startswith("spike at step 2") and f"(sample {MARKUP}, rank" in spike
        assert read(tmp_path, "conclusion")[1][0].startswith("The run is too young to judge.")


def test_a_conclusion_is_logged_when_it_changes_and_then_now_and_again():
    news, healthy = News(), Conclusion(state="healthy", explanation="Fine.")
    failed = Conclusion(state="failed", cause="step_size", since_step=30)
    texts = {step: news.after_step([], healthy if step < 30 else failed) for step in range(1, 32)}
    assert [step for step, each in texts.items() if each] == [1, 26, 30]
    (warning,) = texts[30][CONCLUSION]
    assert news.after_step(["spike", warning], failed) == {CONCLUSION: [warning], SPIKES: ["spike"]}


def test_a_logger_that_fails_gives_one_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace())
    board, writer = SummaryWriter(tmp_path / "board"), TextWriter()
    board.close()
    (tmp_path / "board").rename(tmp_path / "moved")
    (tmp_path / "board").touch()  # the writer opens its folder again
    for step in (1, 2):
        writer.to_tensorboard(board, {SPIKES: ["spike"]}, step)
        writer.to_wandb({SPIKES: ["spike"]}, step=step)
    assert [each.split(" (")[0].split()[-1] for each in caplog.messages] == ["TensorBoard", "W&B"]
