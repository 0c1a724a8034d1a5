"""`generate` on one static batch, with accelerate's or DeepSpeed's offloading, in bfloat16.

Each line of standard input is a batch in JSON, and each line of output the seconds that it took.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def _on_accelerate(model: Path, cap_bytes: int, folder: Path) -> Any:
    placement = {"device_map": "auto", "max_memory": {"cpu": cap_bytes}, "offload_folder": folder}
    loaded: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, **placement)
    files = [
        os.open(path, os.O_RDONLY) for path in (*model.glob("*.safetensors"), *folder.glob("*"))
    ]

    def forget_cached_pages(*_: object) -> None:
        """It reads through the page cache, which on a machine this large would hide its reads."""
        for file in files:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)

    os.sync()
    loaded.register_forward_pre_hook(forget_cached_pages)
    return loaded


def _on_deepspeed(model: Path, cap_bytes: int, folder: Path) -> Any:
    """Its buffers come on top of the cap."""
    from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus

    from examples.deepspeed_zero import ZeroEngine

    (engine := ZeroEngine()).load_model(str(model), "bfloat16", str(folder))
    # Only its optimizer heeds `max_in_cpu`, so the share that fits is brought into memory here.
    for weight in engine.model.parameters():
        partition, size = weight.ds_tensor, weight.ds_numel * weight.element_size()
        if partition.status == PartitionedParamStatus.NOT_AVAILABLE and size <= cap_bytes:
            resident = torch.empty(partition.ds_numel, dtype=weight.dtype)
            weight.nvme_swapper.swap_into_buffer(weight, resident)
            partition.data, partition.final_location = resident, None
            partition.status = PartitionedParamStatus.AVAILABLE
            cap_bytes -= size
    return engine.model


def main(kind: str, model: str, cap_bytes: str, threads: str, folder: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # DeepSpeed logs to standard output.
    load = {"accelerate": _on_accelerate, "deepspeed": _on_deepspeed}[kind]
    loaded = load(Path(model), int(cap_bytes), Path(folder))
    torch.set_num_threads(int(threads))
    for batch in map(json.loads, sys.stdin):
        prompts, started = torch.tensor(batch.pop("prompts")), time.perf_counter()
        loaded.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, **batch)
        print(time.perf_counter() - started, file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
