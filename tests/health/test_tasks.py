"""The rewards of the tasks on which the study is reported."""

import pytest
import torch

from benchmarks.study.tasks import OWN
from gradloc._tools.demo.cases.tasks import END, PAD, TASKS

CHANGE = TASKS["change"]
ONE, TWO, THREE, FOUR, FIVE = range(2, 7)
SEVEN_WITHOUT_THREES = torch.tensor([[PAD, THREE, CHANGE._AMOUNT + 7]])


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        pytest.param([FIVE, TWO, END], 1, id="exact"),
        pytest.param([ONE] * 7 + [END], 1, id="at the length limit"),
        pytest.param([FIVE, ONE, END], 0, id="too little"),
        pytest.param([FIVE, FOUR, END], 0, id="too much"),
        pytest.param([FOUR, THREE, END], 0, id="a coin that has run out"),
        pytest.param([FIVE, 40, TWO, END], 0, id="something that is no coin"),
        pytest.param([FIVE, TWO], 0, id="no end"),
    ],
)
def test_only_exact_change_is_rewarded(response, reward):
    padded = torch.tensor([response + [PAD] * (CHANGE.width - len(response))])
    assert CHANGE.reward(SEVEN_WITHOUT_THREES, padded).tolist() == [reward]


def test_only_the_true_sum_is_rewarded():
    task, generator = OWN["addition"], torch.Generator().manual_seed(0)
    prompts = task.prompts(200, generator)
    responses = task.demonstrate(prompts, generator)

    def is_sum(prompt, response):
        columns = prompt[prompt != PAD][:-1] - task._EQUALS - 1
        numbers = columns // 4, columns % 4, response[response > END] - END - 1
        first, second, written = (int((digits * 4 ** torch.arange(len(digits))).sum()) for digits in numbers)
        return first + second == written

    right = [is_sum(*row) for row in zip(prompts, responses, strict=True)]
    assert task.reward(prompts, responses).tolist() == right and 50 < sum(right) < 150


@pytest.mark.parametrize(
    ("response", "reward"),
    [("([]{}).", 1), ("()[]{}.", 1), ("([{}]).", 0), ("([)]{}.", 0), ("()[].", 0), ("()[]{}().", 0), ("()[]{}", 0)],
)
def test_only_nested_brackets_of_the_right_number_and_depth_are_rewarded(response, reward):
    task = OWN["brackets"]
    tokens = torch.tensor([["_.([{)]}".index(each) for each in response.ljust(task.width, "_")]])
    assert task.reward(torch.tensor([[task._DEPTH + 2, task._PAIRS + 3]]), tokens).tolist() == [reward]


@pytest.mark.parametrize(
    ("name", "alphabet", "prompt", "right", "wrong"),
    [
        ("expanding", "_.abcdef=123", "__c2a3=", ["ccaaa."], ["ccaa.", "aaacc.", "ccaaaa.", "ccaaa"]),
        ("missing", "_.abcdefghi=", "_bdefi=", ["acgh.", "hgca."], ["acg.", "accgh.", "abcgh.", "acgh"]),
    ],
)
def test_the_unseen_tasks_reward_their_right_answers_alone(name, alphabet, prompt, right, wrong):
    def ids(text):
        return [alphabet.index(each) for each in text]

    responses = torch.tensor([ids(each.ljust(OWN[name].width, "_")) for each in right + wrong])
    rewards = OWN[name].reward(torch.tensor([ids(prompt)] * len(responses)), responses)
    assert rewards.tolist() == [1] * len(right) + [0] * len(wrong)
