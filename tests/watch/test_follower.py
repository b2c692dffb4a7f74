"""What a watch makes of a log that grows, on a clock of the test's own."""

import json

import pytest
from report.made_up import at, health_line, write_run
from support.curves import around, ramp

from gradloc._tools.report.load import load_runs
from gradloc._tools.watch.follower import Follower

EVERY = 30
REWARDS = [row["reward"] for row in around(ramp(0.2, 0.8, 30) + [0.8] * 20 + [0.1] * 12 + [0.8] * 40)]


class Watch:
    def __init__(self, path):
        self.path, self.now, self.step = path, 0, 0
        self.follower = Follower(path, lambda: load_runs(path), EVERY, self.now)

    def wait(self, seconds):
        """The titles of what would be sent meanwhile."""
        sent = []
        for _ in range(seconds // EVERY):
            self.now += EVERY
            sent += [each for each in self.follower.look(self.now) if each.is_news]
        self.sent = sent
        return [each.title for each in sent]

    def write(self, steps, **more):
        with self.path.open("a") as file:
            for _ in range(steps):
                self.step += 1
                file.write(json.dumps({"step": self.step, "reward": REWARDS[self.step - 1], **more}) + "\n")

    def train(self, steps, seconds=60):
        return [title for _ in range(steps) for title in (self.write(1) or self.wait(seconds))]


@pytest.fixture
def watch(tmp_path):
    return Watch(tmp_path / "log.jsonl")


def test_each_change_is_one_message_and_a_good_start_is_none(watch):
    assert watch.wait(60) == [] and "does not exist" in watch.follower.obstacle
    assert watch.train(50, 30) == []
    assert watch.train(12, 30) == ["The run has failed since step 51 (unknown)"]
    assert watch.train(30, 30) == ["The run is healthy"]


def test_a_run_that_has_failed_already_is_told_with_what_to_do(watch):
    watch.write(60)
    assert watch.wait(90) == ["The run has failed since step 51 (unknown)"]
    text = " ".join(watch.sent[0].lines)
    assert str(watch.path) in text and "the reward fell" in text and "What to do: Read some responses" in text


def test_silence_is_told_once_and_a_pause_that_the_run_came_back_from_is_none(watch):
    watch.train(10)
    assert watch.wait(480) == []
    assert watch.wait(600) == ["The log has gone silent"]
    assert "since step 10. It usually grows every 60 s." in watch.sent[0].lines[0]
    assert watch.train(5) + watch.wait(1500) == []
    assert watch.wait(7200) == ["The log has gone silent"]


def test_a_log_that_never_grows_is_held_against_the_times_in_it(tmp_path):
    timed, untimed = Watch(tmp_path / "timed.jsonl"), Watch(tmp_path / "untimed.jsonl")
    timed.write(5, **{"timing_s/step": 100})
    untimed.write(5)
    own = Watch(write_run(tmp_path / "own", health=[at(100 * step, health_line(step)) for step in range(1, 6)]))
    assert [each.wait(900) for each in (timed, own, untimed)] == [[], [], []]
    assert [len(each.wait(300)) for each in (timed, own, untimed)] == [1, 1, 0]
    assert len(untimed.wait(3000)) == 1 and "not known" in untimed.sent[0].lines[0]


def test_a_run_that_has_reached_its_last_step_is_not_silent(tmp_path):
    history = [{"step": step, "loss": 0.0, "reward": REWARDS[step]} for step in range(1, 41)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"max_steps": 40, "log_history": history}))
    assert Watch(tmp_path).wait(4000) == []


def test_a_line_or_a_file_that_is_half_written_changes_nothing(watch):
    watch.write(60)
    watch.wait(30)
    whole = watch.path.read_text()
    for text in (whole + '{"step": 61, "rew', "", whole):
        watch.path.write_text(text)
        assert watch.wait(30) == []
