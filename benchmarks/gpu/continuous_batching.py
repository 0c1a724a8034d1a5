"""Measure transformers' own continuous batching.

It is called directly and streams nothing, so it pays for no socket and no detokenizing. It picks
FlashAttention where that is installed, and otherwise SDPA.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.calls import Request, Response
from benchmarks.gpu.workload import STREAMS, Figures, Results, Workload, best_round

DEFAULTS, GRAPHS, COMPILED = "defaults", "CUDA graphs, async", "compiled, CUDA graphs, async"
_PAGE_TOKENS = 256
_NO_EOS = -1


def measure(workload: Workload, folder: Path, setting: str) -> Results:
    # cuDNN would build a plan for each new shape, and without padding each step has a new one.
    torch.backends.cuda.enable_cudnn_sdp(setting != DEFAULTS)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=workload.device
    )
    generation = GenerationConfig(do_sample=False, eos_token_id=_NO_EOS)
    figures = {}
    for streams in STREAMS:
        config = ContinuousBatchingConfig(**_options(workload, setting, streams))
        manager = model.init_continuous_batching(generation, config)
        name = f"transformers ({setting}; {model.config._attn_implementation.split('|')[-1]})"
        manager.start()
        try:
            rounds = (
                _run_round(manager, workload.requests(streams, number))
                for number in range(workload.rounds)
            )
            figures[streams] = best_round(name, streams, rounds)
        finally:
            manager.stop(hard_stop=True)
    return {name: figures}


def _options(workload: Workload, setting: str, streams: int) -> Mapping[str, Any]:
    """Size the cache and the padding for this number of streams, which no real server could."""
    pages = (workload.prompt_tokens + workload.output_tokens) // _PAGE_TOKENS + 1
    options: dict[str, Any] = {
        # The scheduler admits no request unless a share of the cache stays free.
        "num_blocks": 2 * pages * streams + 16,
        "max_requests_per_batch": streams,
        # SDPA attends over the whole batch under a dense mask, so larger steps waste more.
        "max_batch_tokens": 16 * workload.prompt_tokens,
        "allow_block_sharing": False,
    }
    if setting != DEFAULTS:
        options |= {
            "use_cuda_graph": True,
            "use_async_batching": workload.device == "cuda",  # Async batching needs CUDA streams.
            "q_padding_interval_size": min(streams, 64),
            "kv_padding_interval_size": max(_PAGE_TOKENS, 32 * streams),
            "default_compile_level": int(setting == COMPILED),
        }
    return options


def _run_round(manager: Any, requests: Sequence[Request]) -> Figures:
    start = time.perf_counter()
    for request in requests:
        manager.add_request(request.prompt, max_new_tokens=request.tokens, record_timestamps=True)
    responses: list[Response] = []
    while len(responses) < len(requests):
        if output := manager.get_result(timeout=1):
            if output.error or len(output.generated_tokens) != requests[0].tokens:
                raise RuntimeError(output.error or "a response has the wrong length")
            arrivals = [moment - start for moment in output.timestamps]
            responses.append(Response(output.generated_tokens, arrivals))
        elif not manager.is_running():
            raise RuntimeError("its generation loop has stopped")
    return Figures.of(responses, time.perf_counter() - start)
