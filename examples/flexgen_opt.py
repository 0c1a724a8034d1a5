"""OPT on FlexGen, which needs CUDA. From the repository's root:

    pip install flexgen
    tokenwire serve examples.flexgen_opt:generate --backend python --loop-text cumulative \\
        --loader examples.flexgen_opt:load --engine-arg name=facebook/opt-6.7b

FlexGen generates only in whole calls, so the loop asks for a few tokens and feeds them back. Each
call computes its whole prompt again.
"""

from collections.abc import Iterator
from typing import Any

from transformers import AutoTokenizer

_TOKENS_IN_A_CALL = 8


def load(
    name: str = "facebook/opt-1.3b",
    weights_folder: str = "~/opt_weights",
    offload_folder: str = "~/flexgen_offload",
    gpu_percent: int = 0,
    cpu_percent: int = 100,
) -> tuple[Any, Any]:
    """The weights beyond the two percentages go to disk. The KV cache stays on the GPU."""
    from flexgen.flex_opt import CompressionConfig, ExecutionEnv, OptLM, Policy

    unused = CompressionConfig(num_bits=4, group_size=64, group_dim=0, symmetric=False)
    policy = Policy(
        gpu_batch_size=1,
        num_gpu_batches=1,
        w_gpu_percent=gpu_percent,
        w_cpu_percent=cpu_percent,
        cache_gpu_percent=100,
        cache_cpu_percent=0,
        act_gpu_percent=100,
        act_cpu_percent=0,
        overlap=True,
        sep_layer=True,
        pin_weight=True,
        cpu_cache_compute=False,
        attn_sparsity=1.0,
        compress_weight=False,
        comp_weight_config=unused,
        compress_cache=False,
        comp_cache_config=unused,
    )
    model = OptLM(name, ExecutionEnv.create(offload_folder), weights_folder, policy)
    return model, AutoTokenizer.from_pretrained(name)


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    context_len: int,
    temperature: float = 0.0,
    max_new_tokens: int = 256,
) -> Iterator[dict[str, str]]:
    """Yield after each call, so that a cancellation takes effect within a few tokens."""
    ids, end = tokenizer.encode(prompt), tokenizer.eos_token_id
    start, limit = len(ids), min(len(ids) + max_new_tokens, context_len)
    while len(ids) < limit:
        count = min(_TOKENS_IN_A_CALL, limit - len(ids))
        options = {"do_sample": temperature > 0, "temperature": temperature, "stop": end}
        [output] = model.generate([ids], max_new_tokens=count, **options)
        new = output[len(ids) :].tolist()
        ids += new[: new.index(end)] if end in new else new  # Padding follows the end.
        yield {"text": tokenizer.decode(ids[start:])}
        if end in new:
            return
    yield {"text": tokenizer.decode(ids[start:]), "finish_reason": "length"}
