"""The rewards of the task on which the study is reported."""

import pytest
import torch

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
