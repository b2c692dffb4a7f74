"""The stored sample, bad input, a loop of one's own, and the disk budget. No ranks are needed."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

import gradloc
from gradloc._cli import main
from gradloc._record import Record
from gradloc._storage import DiskLimit, DumpFolder
from gradloc._tools.demo.tiny_model import tiny_model
from gradloc._tools.replay import files, judgement, targets
from gradloc._tools.replay.result import Match, Measured

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAME = "spike_step000001_epoch0_mini0"
RECORD, MODEL = FIXTURES / "rows-1" / f"{NAME}.json", FIXTURES / "rows-1" / "model"


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(RECORD.parent, tmp_path / "copy") / RECORD.name


@pytest.fixture
def refusal(capsys):
    def run(record, model=MODEL, *more):
        assert main(["replay", str(record), "--model", str(model), *more]) == 2
        shown = capsys.readouterr()
        assert not shown.out
        return shown.err

    return run


def test_version_1_rows_replay_without_a_host():
    script = (
        "import sys; sys.modules.update(verl=None, trl=None, ray=None)\n"
        "from gradloc._cli import main; sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, "replay", RECORD, "--model", MODEL, "--json"]
    result = json.loads(subprocess.check_output(command, timeout=180))
    (culprit,) = result["culprits"]
    assert culprit["token_grad_norm"] == pytest.approx(culprit["recorded_token_grad_norm"], rel=1e-4)
    assert (result["conclusion"], result["weights"]["state"]) == ("data", "same")


def test_the_text_ends_in_the_conclusion_and_model_text_stays_text(copied, capsys):
    record = json.loads(copied.read_text())
    record["culprits"][0]["token_text"] = "\x1b[2J\n[bold]"
    copied.write_text(json.dumps(record))
    assert main(["replay", str(copied), "--model", str(MODEL)]) == 0
    shown = capsys.readouterr().out
    assert r'"\x1b[2J\n[bold]"' in shown and "\x1b" not in shown
    assert shown.splitlines()[-1].startswith("Conclusion: the spike is in the data.")


def test_an_older_record_says_what_it_lacks(refusal):
    said = [refusal(each) for each in sorted((FIXTURES / "format-1").glob("spike_*.json"))]
    assert sum("the prompt's token ids" in each and "did not save them" in each for each in said) == 4
    assert sum("blames no token or row" in each for each in said) == 2


def test_files_that_cannot_be_used_are_named_with_a_cure(copied, refusal):
    rows, record = copied.with_suffix(".safetensors"), json.loads(copied.read_text())
    assert "Give one record" in refusal(copied.parent)
    assert "Give a spike's record" in refusal(rows)
    assert "no device 'abacus'" in refusal(copied, MODEL, "--device", "abacus")
    copied.write_text(json.dumps(record | {"global_step": 2}))
    assert "belongs to another record" in refusal(copied)
    save_file(load_file(RECORD.with_suffix(".safetensors")), rows, {"gradloc": '{"format_version": 2}'})
    assert "newer GradLoc" in refusal(copied)
    rows.write_bytes(rows.read_bytes()[:100])
    assert "copy it from the run again" in refusal(copied)
    rows.unlink()
    with pytest.raises(ValueError, match="Copy it along with the record"):
        gradloc.replay(copied, MODEL)


@pytest.mark.parametrize(
    ("file", "cure"),
    [
        ("actor/model_world_size_2_rank_0.pt", "--local_dir {}/actor --target_dir merged --backend fsdp"),
        ("actor/dist_ckpt/common.pt", "--backend megatron"),
        ("actor/model/dist_ckpt/common.pt", "--backend megatron"),
        ("pytorch_model_fsdp_0/.metadata", "accelerate merge-weights {}/pytorch_model_fsdp_0"),
        ("model.safetensors", "cannot be run on cpu"),
    ],
)
def test_a_checkpoint_that_is_no_model_folder_gets_its_command(tmp_path, refusal, file, cure):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    assert cure.format(tmp_path) in refusal(RECORD, tmp_path, "--device", "cpu")


def test_the_command_given_for_accelerates_shards_makes_a_model_folder(tmp_path, refusal):
    weights = {"model": load_file(MODEL / "model.safetensors")}  # as accelerate's save_fsdp_model nests them
    checkpoint.save(weights, checkpoint_id=tmp_path / "pytorch_model_fsdp_0", no_dist=True)
    merge = shlex.split(refusal(RECORD, tmp_path).partition("--model merged: ")[2])
    subprocess.run([Path(sys.executable).with_name(merge[0]), *merge[1:]], cwd=tmp_path, check=True, timeout=180)
    shutil.copy(MODEL / "config.json", tmp_path / "merged")
    result = gradloc.replay(RECORD, tmp_path / "merged")
    assert (result.conclusion, result.weights.state, result.warnings) == ("data", "same", [])


def test_a_folder_of_checkpoints_gets_the_one_to_use(copied, tmp_path, refusal):
    record = json.loads(copied.read_text())
    for step in (4, 9, 10, 12):
        (tmp_path / f"global_step_{step}").mkdir()
    for step, action, cure in [(10, "none", "step_9"), (10, "stopped", "step_10"), (3, "none", "the run began with.")]:
        copied.write_text(json.dumps(record | {"global_step": step, "remedy": {"action": action}}))
        assert refusal(copied, tmp_path).rstrip().endswith(cure)


def test_another_vocabulary_is_refused(tmp_path, refusal):
    tiny_model(vocab_size=16).save_pretrained(tmp_path / "actor/huggingface")
    assert "knows only 16 tokens" in refusal(RECORD, tmp_path)


@pytest.mark.parametrize(
    ("norms", "shifts", "conclusion", "words"),
    [
        ((0.01, 0.01, 1, 1), (0, 0, 0, 0), "numerics", "change the precision"),
        ((0.01, 1, 0.01, 1), (0, 0, 0, 0), "numerics", "change the attention kernel"),
        ((1, 1, 1, 1), (-5, -5, 0, 0), "numerics", "Rounding alone moves its log-prob"),
        ((1, 1, 0.01, 0.01), (0, 0, 0, 0), "data", "comes back in float32"),
        ((0.49, 0.49, 0.51, 0.51), (0, 0, 0, 0), "data", "comes back in float32"),
        ((1, 1, 1, 1), (-5, -5, -5, -5), "unknown", "have moved it"),
        ((9, 9, 9, 9), (0, 0, 0, 0), "unknown", "adapter"),
    ],
)
def test_what_disagreeing_variants_mean(norms, shifts, conclusion, words):
    """The variants are made up, as multiples of the recorded norm and shifts of the recorded log-prob."""
    record = files.read_record(RECORD)
    saved = targets.read_rows(RECORD, record)
    (target,) = targets.targets_of(record, saved)
    names = [(precision, kernel) for precision in ("float32", "bfloat16") for kernel in ("eager", "sdpa")]
    variants = [
        Measured(*name, target.recorded_log_prob + shift, target.recorded_norm * norm)
        for name, norm, shift in zip(names, norms, shifts, strict=True)
    ]
    found, explanation = judgement.judge(target, variants, saved.conditions, Match("same"))
    assert found == conclusion and words in explanation


def test_a_token_that_the_loss_treats_like_any_other_is_in_the_weights():
    record = files.read_record(RECORD)
    saved = targets.read_rows(RECORD, record)
    (target,), usual = targets.targets_of(record, saved), saved.conditions
    usual = replace(usual, usual_estimate=1000 * usual.usual_estimate, usual_gain=usual.usual_gain / 1000)
    variants = [Measured("float32", "eager", target.recorded_log_prob, target.recorded_norm)]
    assert judgement.judge(target, variants, usual, Match("same"))[0] == "weights"


@pytest.mark.parametrize("gives_positions", [True, False])
def test_a_plain_loop_with_learnt_positions_and_an_unknown_temperature(tmp_path, gives_positions):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained(tmp_path / "model")
    ids, mask = torch.randint(64, (4, 24)), (torch.arange(24) >= torch.tensor([[2], [3], [4], [5]])).long()
    weights, advantages = torch.full((4, 16), 1 / 64), torch.ones(4, 16)
    advantages[2, 7] = 5000

    def score(ids):
        positions = (mask.cumsum(1) - 1).clamp(min=0) if gives_positions else None
        logits = model(ids, attention_mask=mask, position_ids=positions).logits[:, 7:-1] / 0.85
        return logits.log_softmax(-1).gather(-1, ids[:, 8:, None])[..., 0]

    watcher = gradloc.Watcher(model, gradloc.Settings(grad_norm_threshold=200.0, bisect_dump_dir=tmp_path))
    batch = gradloc.MicroBatch(input_ids=ids, attention_mask=mask, weights=weights, advantages=advantages)
    (-watcher.record(partial(score, ids), batch) * weights * advantages).sum().backward()
    with torch.no_grad():  # as a notebook may be
        result = gradloc.replay(watcher.finish_step(1).record, tmp_path / "model")
    (culprit,) = result.culprits
    assert culprit.token_grad_norm == pytest.approx(culprit.recorded_token_grad_norm, rel=1e-4)
    assert result.warnings == ["The host did not give its temperature. 0.85 fits the recorded log-probs."]


def test_saved_rows_keep_to_the_budget_and_give_way_to_records(tmp_path):
    def record(step):
        fields = {"format_version": 1, "epoch": 0, "mini_batch": 0, "grad_norm": 1.0, "verdict": "tokens"}
        return Record(**fields, global_step=step, culprits=[], sequences=[], inputs=[])

    def kept():
        assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 20_000
        return [int(each.name[10:16]) for each in sorted(tmp_path.glob("*.safetensors"))]

    folder = DumpFolder(tmp_path, 0.02)
    paths = [folder.write(record(step)) for step in range(4)]
    for path in paths[:3]:
        folder.write_rows(path, bytes(5000))
    with pytest.raises(DiskLimit):
        folder.write_rows(paths[3], bytes(5000))
    assert kept() == [0, 1, 2] and not folder.full

    paths[0].unlink()  # by the user, who then resumes
    folder, seen = DumpFolder(tmp_path, 0.02), []
    with pytest.raises(DiskLimit):
        for step in range(4, 100):
            folder.write(record(step))
            seen += [kept()] * (kept() not in seen)
    assert seen == [[0, 1, 2], [1, 2], [1], []]
