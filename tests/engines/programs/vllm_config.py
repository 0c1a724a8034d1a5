"""Print what vLLM makes of our options, and of `vllm serve`'s, without starting an engine.

It runs in vLLM's environment. Its arguments are a model with a window above our default context,
and a folder of models of other kinds.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine import arg_utils
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs
from vllm.v1.kv_cache_interface import FullAttentionSpec

from tokenwire_backends import Job, LoadError, LoadOptions, Sampling
from tokenwire_backends.vllm import arguments
from tokenwire_backends.vllm.sampling import sampling_arguments

MODEL = sys.argv[1]
CHECKPOINT = arguments.read_checkpoint(LoadOptions(model=MODEL))
LAYER = FullAttentionSpec(block_size=128, num_kv_heads=1, head_size=64, dtype=torch.float32)


def card(name, gibibytes, module=arg_utils):
    platform = mock.Mock(wraps=module.current_platform)
    platform.device_type = module.current_platform.device_type
    platform.is_cpu.return_value = False
    platform.get_device_name.return_value = name
    platform.get_device_total_memory.return_value = gibibytes * 2**30
    return mock.patch.object(module, "current_platform", platform)


def our_config(**fields):
    options = LoadOptions(model=MODEL, **fields)
    return arguments.engine_config(options, arguments.engine_arguments(options, CHECKPOINT))


def our_sizes(**fields):
    config = our_config(**fields)
    slots = arguments.slot_count(LoadOptions(model=MODEL, **fields), config)
    return slots, config.scheduler_config.max_num_batched_tokens


def sizes_beside_vllm_serve(device):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    served = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", MODEL]))
    with device:
        theirs = served.create_engine_config(UsageContext.OPENAI_API_SERVER).scheduler_config
        return {"ours": our_sizes(), "theirs": (theirs.max_num_seqs, theirs.max_num_batched_tokens)}


def context_in(cache_tokens, **fields):
    """Plan the KV cache as the engine does at its start, when it keeps one block for itself."""
    config = our_config(**fields)
    config.cache_config.kv_cache_layout = "LBHNC"
    memory = (cache_tokens // LAYER.block_size + 1) * LAYER.page_size_bytes
    try:
        get_kv_cache_configs(config, [{"layer": LAYER}], [memory])
    except ValueError as error:
        if "KV cache is needed" not in str(error):
            raise
        return "refused"
    return config.model_config.max_model_len


def loras_in_a_step(count, **fields):
    options = LoadOptions(model=MODEL, adapters=dict.fromkeys(map(str, range(count)), ""), **fields)
    adapter = mock.Mock(lora={"layer": (torch.zeros(8, 1), torch.zeros(1, 8))})
    with (
        card("NVIDIA H100 80GB HBM3", 80, arguments),
        mock.patch.object(arguments, "read_adapter", return_value=adapter),
    ):
        return arguments.engine_arguments(options, CHECKPOINT)["max_loras"]


def changed_sampling_fields():
    job = Job(prompt_ids=(1,), sampling=Sampling(), max_tokens=7, repeatable=False)
    ours, neutral = SamplingParams(**sampling_arguments(job, 100)), SamplingParams()
    return [f for f in neutral.__struct_fields__ if getattr(ours, f) != getattr(neutral, f)]


def verdict(folder):
    """Return the refusal of a model, or else its tokens for a text."""
    options = LoadOptions(model=str(folder))
    try:
        checkpoint = arguments.read_checkpoint(options)
        arguments.engine_config(options, arguments.engine_arguments(options, checkpoint))
    except LoadError as error:
        return str(error)
    return checkpoint.tokenizer().encode("Good morning")


report = {
    "kinds": {folder.name: verdict(folder) for folder in Path(sys.argv[2]).iterdir()},
    "sizes": {
        "here": sizes_beside_vllm_serve(nullcontext()),
        "H100": sizes_beside_vllm_serve(card("NVIDIA H100 80GB HBM3", 80)),
        "A100": sizes_beside_vllm_serve(card("NVIDIA A100-SXM4-80GB", 80)),
    },
    "given sizes": our_sizes(max_concurrent=5, engine_args={"max_num_batched_tokens": 300}),
    "slots": {
        "one rank": our_sizes()[0],
        "two ranks": our_sizes(engine_args={"data_parallel_size": 2})[0],
    },
    "contexts": {
        "large cache": context_in(2**20),
        "small cache": context_in(4096),
        "flag": context_in(4096, context_length=8192),
        "engine argument": context_in(4096, engine_args={"max_model_len": 8192}),
        "flag above the cap": context_in(2**20, context_length=65_536),
    },
    "engine seeds": [our_config().model_config.seed for _ in range(2)],
    "loras": [loras_in_a_step(3), loras_in_a_step(40), loras_in_a_step(40, max_concurrent=32)],
    "changed sampling fields": changed_sampling_fields(),
}
print(json.dumps(report))
