"""DeepSpeed's ZeRO-3 inference, with offloaded parameters. From the repository's root:

    pip install deepspeed
    tokenwire serve examples.deepspeed_zero:ZeroEngine.generate --backend python \\
        --loop-text cumulative

`--engine-arg name=...` picks another model. Parameters wait in the CPU's memory, or with
`--engine-arg nvme_path=FOLDER` on disk, which needs libaio's headers.
"""

import os
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.deepspeed import HfDeepSpeedConfig


class ZeroEngine:
    def load_model(
        self,
        name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype: str = "float32",
        nvme_path: str | None = None,
    ) -> None:
        text = AutoConfig.from_pretrained(name).get_text_config()
        largest = text.hidden_size * max(text.vocab_size, 4 * text.hidden_size)
        on_disk = {"device": "nvme", "nvme_path": nvme_path, "buffer_size": largest}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": dtype == "bfloat16"},
            "fp16": {"enabled": dtype == "float16"},
            "zero_optimization": {
                "stage": 3,
                "offload_param": on_disk if nvme_path else {"device": "cpu"},
                "stage3_param_persistence_threshold": 0,
                "stage3_max_reuse_distance": 0,
                "stage3_prefetch_bucket_size": 2 * text.hidden_size**2,
            },
        }
        # One process is the whole group, so it needs no launcher.
        os.environ.setdefault("LOCAL_RANK", "0")
        backend = deepspeed.get_accelerator().communication_backend_name()
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        # While this object lives, transformers offloads each layer as it loads it.
        self._loading = HfDeepSpeedConfig(config)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        engine, *_ = deepspeed.initialize(model=model, config=config)
        self.model: Any = engine.module.eval()
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.device = engine.device

    @torch.no_grad()
    def generate(
        self, prompt: str, temperature: float = 0.0, max_new_tokens: int = 256
    ) -> Iterator[dict[str, str]]:
        """Yield after each forward pass, so that a cancellation takes effect at the next token."""
        inputs = self.tokenizer(prompt, return_tensors="pt").input_ids.to(self.device)
        room = self.model.config.max_position_embeddings - inputs.shape[1]
        cache, answer = None, list[int]()
        for _ in range(min(max_new_tokens, room)):
            output = self.model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
            cache, logits = output.cache, output.logits[:, -1].float()
            # The largest logit with Gumbel noise is a draw from the softmax.
            noise = -torch.empty_like(logits).exponential_().log()
            inputs = (logits + temperature * noise).argmax(-1, keepdim=True)
            if (token := int(inputs)) == self.tokenizer.eos_token_id:
                return
            answer.append(token)
            yield {"text": self.tokenizer.decode(answer)}
        yield {"text": self.tokenizer.decode(answer), "finish_reason": "length"}
