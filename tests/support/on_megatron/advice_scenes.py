"""Scenes that show what a pasted setting has done to the real model."""

import contextlib

import torch

from support.hosts.scene import ROWS
from support.on_megatron.scene import QwenScene


class OneRow(QwenScene):
    """Only one row has an advantage, so the gradient's norm shows its weight. The first two rows are short."""

    def __init__(self, row):
        super().__init__(dense=True)
        self.advantages = torch.eye(ROWS)[row]
        for column in (self.responses, self.old_log_probs, self.rollout_log_probs):
            column[:2] = [each[:4] for each in column[:2]]

    def weight(self, row):
        return 1


class InBfloat16(QwenScene):
    @contextlib.contextmanager
    def while_training(self, chunks):
        assert {each.dtype for chunk in chunks for each in chunk.parameters()} == {torch.bfloat16}
        yield
