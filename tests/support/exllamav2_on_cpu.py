"""`tokenwire` with the real ExLlamaV2 on a machine that has no GPU.

Its configuration, tokenizer, model and cache classes, generator, jobs and page table all run. Only
what needs CUDA is replaced: streams, loading the weights, allocating the cache, and the forward
pass. That comes from transformers, over a "KV cache" that holds each position's token id.
"""

from unittest import mock

import exllamav2
import torch
from exllamav2 import attn
from exllamav2.generator import ExLlamaV2DynamicGenerator
from transformers import AutoModelForCausalLM

from tokenwire.cli import main
from tokenwire_backends.exllamav2 import backend, loading


def load(model, *_, **__):
    config = model.config
    model.stand_in = AutoModelForCausalLM.from_pretrained(config.model_dir, dtype=torch.float32)
    assert config.rotary_embedding_base == model.stand_in.config.rope_parameters["rope_theta"]


def create_state_tensors(cache, *_, **__):
    for states in (cache.key_states, cache.value_states, cache.key_scales, cache.value_scales):
        states += [torch.zeros(1, cache.max_seq_len, 1, 1) for _ in range(cache.num_hidden_layers)]


def forward_chunk(model, input_ids, cache, *_, attn_params, preprocess_only=False, **__):
    stored = cache.key_states[0].view(-1)
    rows = []
    for row, new_ids in enumerate(input_ids):
        if attn_params.paged:
            size, past = attn_params.page_size, int(attn_params.cache_seqlens[row])
            cells = (attn_params.block_index[row, :, None] * size + torch.arange(size)).view(-1)
        else:
            cells, past = torch.arange(len(stored)), attn_params.past_len
        cells = cells[: past + len(new_ids)]
        stored[cells[past:]] = new_ids.float()
        if not preprocess_only:
            rows.append(model.stand_in(stored[cells].long()[None], logits_to_keep=1).logits)
    if preprocess_only:
        return {}
    padding = -model.config.vocab_size % 32
    return {"logits": torch.nn.functional.pad(torch.cat(rows), (0, padding), value=-65504).half()}


if __name__ == "__main__":
    # `autospec` holds our calls to the real methods' signatures.
    for owner, name, replacement in [
        (exllamav2.ExLlamaV2, "load", load),
        (exllamav2.ExLlamaV2, "load_autosplit", load),
        (exllamav2.ExLlamaV2CacheBase, "create_state_tensors", create_state_tensors),
        (exllamav2.ExLlamaV2, "forward_chunk", forward_chunk),
        (exllamav2.ExLlamaV2, "unload", None),
        (exllamav2.model, "ExLlamaV2DeviceContext", None),
        (ExLlamaV2DynamicGenerator, "defrag_cache", None),
    ]:
        mock.patch.object(owner, name, autospec=True, side_effect=replacement).start()
    attn.has_flash_attn_with_paged = True
    loading.free_gpu_memory = lambda: 2**30
    backend.torch = mock.Mock()
    main()
