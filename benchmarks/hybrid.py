"""Measure what batching gives hybrid models and mixtures of experts on transformers.

The models have real architectures and random weights. Their routers spread tokens evenly, so a
batch shares few experts, and the ratio of a mixture depends on how many experts it has.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import servers
from benchmarks.rounds import TRIAL_ROUND
from benchmarks.tables import format_median, format_ratios, print_table
from benchmarks.texts import Texts
from benchmarks.wire import HOST
from benchmarks.workloads import WORKLOADS
from tokenwire import Client
from tools.artifacts import hub_tokenizer
from tools.workspace import say


def _shape(layers: int, width: int, mlp: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


_MODELS = {
    "qwen3_5_text": _shape(12, 1024, 3584, 8, 2) | {"linear_num_value_heads": 16},
    "granitemoehybrid": _shape(32, 768, 2048, 12, 4)
    | {"layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4}
    | {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "attention_multiplier": 0.02}
    | {"num_local_experts": 0, "shared_intermediate_size": 2048},
    "lfm2": _shape(16, 1024, 6656, 16, 8) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "gpt_oss": _shape(12, 512, 512, 12, 2) | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "llama4_text": _shape(8, 640, 1024, 5, 1) | {"num_local_experts": 16, "num_experts_per_tok": 1},
}
_HEADER = (
    *("model", "parameters", "layers", "width", "experts for a token", "path"),
    *("1 stream", "16 streams", "ratio"),
)


async def measure(names: list[str], threads: int, rounds: int) -> None:
    rows = [await _row(name, threads, rounds) for name in names]
    title = f"Tokens a second on transformers, {threads} threads, medians of {rounds} rounds"
    print_table(title, _HEADER, rows)


async def _row(name: str, threads: int, rounds: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(hub_tokenizer())
    rates: dict[str, list[float]] = {"plain-1": [], "plain-16": []}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        description = _save_model(name, len(tokenizer), Path(folder))
        # A random model can repeat itself, and its drafts would then be accepted too often.
        flags = ("--device=cpu", f"--threads={threads}", "--no-speculation")
        async with servers.tokenwire(folder, *flags) as server:
            with Client(f"{HOST}:{server.port}") as client:
                path = client.get_model().execution_path
            for number in range(rounds + 1):
                for workload, values in rates.items():
                    texts = Texts(tokenizer.backend_tokenizer, workload, number)
                    [rate] = await WORKLOADS[workload].run(server, texts)
                    say(f"{name}, round {number}, {workload}: {rate:.1f}")
                    if number != TRIAL_ROUND:
                        values.append(rate)
    ratios = [many / one for one, many in zip(*rates.values(), strict=True)]
    return [name, *description, path, *map(format_median, rates.values()), format_ratios(ratios)]


@torch.no_grad()
def _save_model(name: str, vocab_size: int, folder: Path) -> list[str]:
    """Save a model in bfloat16, as checkpoints are, and return the cells that give its shape."""
    shape = _MODELS[name]
    tokens = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(name, **shape, **tokens, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With the library's small embeddings, all tokens would look alike to a router.
    model.get_input_embeddings().weight.normal_()
    model.save_pretrained(folder)
    experts = shape.get("num_local_experts")
    return [
        f"{model.num_parameters() / 1e6:.0f}M",
        str(config.num_hidden_layers),
        str(config.hidden_size),
        f"{config.num_experts_per_tok} of {experts}" if experts else "",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hybrid", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.models, arguments.threads, arguments.rounds))
