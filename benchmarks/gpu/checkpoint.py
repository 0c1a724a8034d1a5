"""Write a Llama checkpoint with random weights and a synthetic tokenizer."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.gpu.limit import StepBytes
from benchmarks.gpu.workload import Workload

_BOS, _EOS = "<|begin|>", "<|end|>"


@torch.no_grad()
def save(workload: Workload, folder: Path) -> StepBytes:
    """Make the weights on the device, and return what a step must read of the model."""
    config = LlamaConfig(**workload.config, bos_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    with torch.device(workload.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With the library's own initial weights, each layer would amplify the rounding of the last,
    # and a server's check of its fast path could fail for that alone.
    embeddings = model.get_input_embeddings().weight.normal_()
    for layer in model.model.layers:
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            projection.weight /= (2 * config.num_hidden_layers) ** 0.5
    model.save_pretrained(folder, max_shard_size="4GB")
    _tokenizer(config.vocab_size).save_pretrained(folder)

    # A step reads only a few rows of the embeddings.
    weights = sum(weight.nbytes for weight in model.parameters()) - embeddings.nbytes
    keys = sum(layer.self_attn.k_proj.out_features for layer in model.model.layers)
    return StepBytes(weights, kv_per_token=2 * keys * embeddings.element_size())


def _tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """Make a byte-level vocabulary, filled up with words so that each token has text to send."""
    space = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    pieces = [_BOS, _EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = (space + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    pieces += islice(words, vocab_size - len(pieces))
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=_BOS, eos_token=_EOS)
