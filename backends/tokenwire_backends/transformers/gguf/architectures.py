"""The GGUF architectures that run on our kernels. Importing this loads no engine.

The check at start cannot see a wrong mapping, so a test compares each of them with llama.cpp.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenwire_backends.transformers.gguf import orders, settings
from tokenwire_backends.transformers.gguf.header import Header


class Architecture(NamedTuple):
    read_settings: Callable[[Header], dict[str, Any]]
    find_orders: Callable[[Any], orders.Orders] = orders.unchanged
    # The library's norms add 1 to their weights, and the file's weights include that.
    shifts_norms: bool = False
    # If llama.cpp heeds the file's divisors of frequencies, they apply to this rotary buffer.
    divided_buffer: str | None = None


_GRANITE = Architecture(settings.granite, orders.rotated_pairs)
ARCHITECTURES = {
    "llama": Architecture(settings.llama, orders.rotated_pairs, divided_buffer="inv_freq"),
    "mistral3": Architecture(settings.mistral3, orders.rotated_pairs),
    "smollm3": Architecture(settings.smollm3, orders.rotated_pairs),
    "qwen2": Architecture(settings.qwen2),
    "qwen2moe": Architecture(settings.qwen2moe),
    "qwen3": Architecture(settings.qwen3),
    "qwen3moe": Architecture(settings.qwen3moe),
    "qwen35": Architecture(settings.qwen35, orders.tiled_value_heads, shifts_norms=True),
    "qwen35moe": Architecture(settings.qwen35moe, orders.tiled_value_heads, shifts_norms=True),
    "gemma3": Architecture(settings.gemma3, shifts_norms=True),
    "gemma4": Architecture(settings.gemma4, divided_buffer="full_attention_inv_freq"),
    "gpt-oss": Architecture(settings.gpt_oss, orders.interleaved_experts),
    "phi3": Architecture(settings.phi3),
    "lfm2": Architecture(settings.lfm2),
    "lfm2moe": Architecture(settings.lfm2moe),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitehybrid": Architecture(settings.granitehybrid, orders.rotated_pairs),
}
