"""Give each token of a forward pass its own request's LoRA, image or soft prompt.

The library and PEFT choose these for a whole row, and here one row packs many requests.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenwire_backends.transformers.batch import Lora
from tokenwire_backends.transformers.ops import Operators

_OVERRIDES = ("given", "embeddings", "axes", "deepstack")


@contextmanager
def hooked(
    model: Any, operators: Operators, loras: Mapping[str, Lora], inputs: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Apply the overrides among `ForwardBatch.inputs`, and give the rest, which the model takes."""
    with ExitStack() as hooks:
        for name, weights in loras.items() if operators.batch.lora_rows else ():
            hook = partial(_add_lora, operators, weights)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        if "given" in inputs:
            embedding, decoder = model.get_input_embeddings(), model.get_decoder()
            embed, give = partial(_embed, inputs), partial(_give_to_decoder, inputs)
            hooks.enter_context(embedding.register_forward_hook(embed))
            hooks.enter_context(decoder.register_forward_pre_hook(give, with_kwargs=True))
        if "deepstack" in inputs:  # The library's own picks rows by a mask, which no trace can.
            decoder._deepstack_process = lambda hidden, _, added: hidden + added
            hooks.callback(delattr, decoder, "_deepstack_process")
        yield {name: tensor for name, tensor in inputs.items() if name not in _OVERRIDES}


def _add_lora(operators: Operators, weights: Lora, _: Any, inputs: Any, output: Tensor) -> Tensor:
    rows = (each.reshape(operators.batch.rows, each.shape[-1]) for each in (inputs[0], output))
    return operators.add_lora(weights, *rows).view_as(output)


def _embed(inputs: Mapping[str, Tensor], _: Any, __: Any, output: Tensor) -> Tensor:
    return torch.where(inputs["given"], inputs["embeddings"], output)


def _give_to_decoder(inputs: Mapping[str, Tensor], _: Any, positional: Any, named: Any) -> Any:
    """Add the images' M-RoPE positions and deepstack features to the decoder's arguments."""
    given, named = inputs["given"], dict(named)
    if "axes" in inputs:
        positions = torch.where(given, inputs["axes"], inputs["position_ids"].T)
        named["position_ids"] = positions.T[:, None]
    if "deepstack" in inputs:
        added = inputs["deepstack"].where(given[..., None], 0)
        named |= {"visual_pos_masks": given.T, "deepstack_visual_embeds": [*added.unbind(1)]}
    return positional, named
