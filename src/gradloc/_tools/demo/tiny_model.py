"""A Llama model of about 100,000 parameters and its byte tokenizer. Neither needs a download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

PAD, END = 0, 1
VOCABULARY = 258
_CHAT = "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each byte, after `PAD` and `END`."""
    symbols = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=symbols[PAD],
        eos_token=symbols[END],
        chat_template=_CHAT,
        model_input_names=["input_ids", "attention_mask"],
    )


def tiny_model(seed: int = 0, **changes: Any) -> LlamaForCausalLM:
    """Random weights that depend on `seed` alone. `changes` are fields of `LlamaConfig`."""
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
        "pad_token_id": PAD,
        "bos_token_id": None,
        "eos_token_id": END,
        "attn_implementation": "sdpa",
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return LlamaForCausalLM(LlamaConfig(**fields | changes))


def save_taught_model(folder: Path, examples: Sequence[tuple[str, str]], steps: int = 120) -> None:
    """Teach a tiny model these (question, response) pairs, and save it with its tokenizer.

    A question that has several responses is answered with any of them, which gives GRPO its advantages.
    """
    tokenizer, model = tiny_tokenizer(), tiny_model()
    texts = [f"{question}\n{response}{tokenizer.eos_token}" for question, response in examples]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
