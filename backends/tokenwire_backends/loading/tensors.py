"""Refuse a checkpoint with tensors that nothing reads, unless they are known to be inert."""

import re
from collections.abc import Iterable

from safetensors import safe_open

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import Checkpoint

_INERT = re.compile(
    "|".join(
        (
            # Older releases saved these constants, which the model's code now computes.
            r"(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|_extra_state)$",
            r"\.version$",
            r"\b(attn|attention)\.bias$",
            # These are for an engine that also quantizes activations or the KV cache.
            r"\b(k|v|kv|q|prob|input|activation)_scale$",
            # These draft tokens ahead, or served in training.
            r"(\b|_)(mtp|nextn|medusa)(\b|_)",
            r"^(v_head|value_head|score)\.",
            # A part for another kind of input or output never sees text.
            r"(\b|_)(vision|visual|image|video|audio|speech|talker|token2wav|code2wav)(\b|_)",
            r"\b(multi_modal_projector|mm_projector|connector)\.",
        )
    )
)
_DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_LAYER = re.compile(r"\blayers\.(\d+)\.")


def refuse_unread(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Raise if the answers would differ for want of these tensors, which the engine skips."""
    text = checkpoint.config.get_text_config()
    # Some models keep their layers for multi-token prediction after the others.
    count = getattr(text, "num_hidden_layers", 0)
    drafting = range(count, count + max(getattr(text, key, 0) or 0 for key in _DRAFT_LAYER_COUNTS))

    def drafts(name: str) -> bool:
        return bool((layer := _LAYER.search(name)) and int(layer[1]) in drafting)

    suspect = {name for name in names if not (_INERT.search(name) or drafts(name))}
    if unread := sorted(suspect - _zero_biases(checkpoint, suspect)):
        what = f"{len(unread)} of the tensors of {checkpoint.name}, such as {unread[0]}"
        hint = "check that config.json fits the weights, or use an engine that knows their format"
        raise LoadError(f"nothing would read {what}; {hint}")


def _zero_biases(checkpoint: Checkpoint, names: set[str]) -> set[str]:
    """Return those of `names` that add nothing. GPTQ's tools save one for each layer."""
    biases, zero = {name for name in names if name.endswith(".bias")}, set[str]()
    for path in checkpoint.weights:
        if biases and path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                present = biases.intersection(file.keys())
                zero.update(name for name in present if not file.get_tensor(name).any())
    return zero
