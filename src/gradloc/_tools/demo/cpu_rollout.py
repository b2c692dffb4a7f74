"""A rollout engine for verl made of `transformers.generate`. verl's own weight sync refreshes it before each step."""

import asyncio
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

_GATHER_SECONDS = 0.2


class CpuRollout(BaseRollout):
    """Lives in a training worker, as vLLM does, with its own copy of the weights."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._model: Any = AutoModelForCausalLM.from_pretrained(str(self.model_config.local_path), dtype=torch.float32)
        self._waiting: dict[tuple[float, float], list[tuple[list[int], asyncio.Future[TokenOutput]]]] = {}

    async def resume(self, tags: list[str]) -> None:
        """The weights never leave memory."""

    async def release(self) -> None:
        """There is no device to make room on."""

    async def update_weights(self, weights: Iterable[tuple[str, torch.Tensor]], **_: Any) -> None:
        own = self._model.state_dict()
        for name, weight in weights:
            own[name].copy_(weight)

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, image_data: Any = None
    ) -> TokenOutput:
        """Requests come one at a time. The first waits for the others, and samples them all as one batch."""
        sampling = (sampling_params["temperature"], sampling_params["top_p"])
        answer: asyncio.Future[TokenOutput] = asyncio.get_running_loop().create_future()
        requests = self._waiting.setdefault(sampling, [])
        requests.append((prompt_ids, answer))
        if len(requests) == 1:
            seen = 0
            while seen < len(requests):
                seen = len(requests)
                await asyncio.sleep(_GATHER_SECONDS)
            prompts, answers = zip(*self._waiting.pop(sampling), strict=True)
            try:
                for waiting, output in zip(answers, self._sample(prompts, *sampling), strict=True):
                    waiting.set_result(output)
            except Exception as error:
                for waiting in answers:
                    waiting.set_exception(error)
        return await answer

    def _sample(self, prompts: Iterable[list[int]], temperature: float, top_p: float) -> list[TokenOutput]:
        tokenizer = self.model_config.tokenizer
        batch = tokenizer.pad({"input_ids": list(prompts)}, padding_side="left", return_tensors="pt")
        sampling = {"do_sample": True, "temperature": float(temperature), "top_p": float(top_p), "top_k": 0}
        result = self._model.generate(
            **batch,
            **(sampling if temperature else {"do_sample": False}),
            max_new_tokens=self.config.response_length,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
            output_scores=True,
            return_dict_in_generate=True,
        )
        responses = result.sequences[:, batch["input_ids"].shape[1] :]
        log_probs = torch.stack(result.scores, dim=1).log_softmax(-1).gather(-1, responses[..., None]).squeeze(-1)
        outputs = []
        for ids, values in zip(responses.tolist(), log_probs.tolist(), strict=True):
            length = ids.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in ids else len(ids)
            outputs.append(TokenOutput(token_ids=ids[:length], log_probs=values[:length], stop_reason="completed"))
        return outputs


class CpuReplica(RolloutReplica):
    """Sends requests straight to the training worker. A server between them would be one more process to start."""

    def get_ray_class_with_init_args(self) -> Any:
        raise NotImplementedError("the CPU rollout runs only inside the training workers")

    async def launch_servers(self) -> None:
        self.servers = self.workers
        self._server_handle: Any = SimpleNamespace(generate=_Generate(self.workers[0]))


class _Generate:
    """The worker's `generate`, which unlike a server's has no argument for videos."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def remote(self, video_data: Any = None, **request: Any) -> Any:
        return self._worker.generate.remote(**request)
