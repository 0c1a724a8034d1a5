"""A hand-written streaming loop, served as it is. From the repository's root:

    tokenwire serve examples.yield_loop:generate --backend python --loop-text cumulative \\
        --loader examples.yield_loop:load
    tokenwire generate --chat "What is the capital of France?"

`--engine-arg name=...` picks another model.
"""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(device: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> tuple[Any, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(device), AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def generate(
    model: Any, tokenizer: Any, prompt: str, temperature: float = 0.2, max_new_tokens: int = 256
) -> Iterator[dict[str, str]]:
    """Stream an answer. Tokenwire passes arguments by name, and only those that someone set."""
    inputs = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    cache, text = None, ""
    answer: list[int] = []
    while len(answer) < max_new_tokens:
        output = model(inputs, cache=cache, use_cache=True)
        cache, logits = output.cache, output.logits[:, -1]
        if temperature:
            inputs = torch.multinomial((logits / temperature).softmax(-1), 1)
        else:
            inputs = logits.argmax(-1, keepdim=True)
        if inputs.item() == tokenizer.eos_token_id:
            return
        answer.append(int(inputs.item()))
        text = tokenizer.decode(answer)
        yield {"text": text}
    yield {"text": text, "finish_reason": "length"}
