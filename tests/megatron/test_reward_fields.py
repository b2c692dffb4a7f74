"""A reward function's fields and the validation score reach the metrics on Megatron too."""

from importlib import import_module
from importlib.metadata import version

import pytest
from support.hosts.reward_fields import EXPECTED, found_in, with_fields
from support.hosts.scene import TAU, Job
from support.on_megatron.scene import QwenScene


def test_reward_fields_are_followed_over_pipeline_stages(ranks, tmp_path):
    job = Job(tmp_path, {"grad_norm_threshold": TAU}, options={"pp": 2})

    def train():
        training = import_module("support.on_megatron.training")
        with with_fields(as_columns=version("verl") == "0.7.0"):
            return training.train([QwenScene()], job).metrics

    reported = [each for metrics in ranks(4, train) for each in metrics if each]
    assert reported and all(found_in(each) == pytest.approx(EXPECTED) for each in reported)
