"""Tiny models whose sliding-window layers free their blocks, against their own forward pass."""

from contextlib import closing, nullcontext

import pytest
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support.paths import torch_alone
from tests.support.reference import Reference
from tests.support.sliding_windows import CONTEXT, assert_long_sequences_are_right, small_sizes
from tokenwire_backends import LoadOptions
from tokenwire_backends.transformers.backend import load_model
from tokenwire_backends.transformers.patch import attention


@pytest.fixture(params=["compiled", "uncompiled"])
def check(request, engines):
    engines.require("transformers")

    def check(folder):
        options = LoadOptions(
            model=str(folder), device="cpu", threads=1, max_concurrent=3, context_length=CONTEXT
        )
        with small_sizes(), torch_alone() if request.param == "uncompiled" else nullcontext():
            loaded = load_model(options)
        with closing(loaded.loop):
            assert loaded.info.execution_path == request.param
            assert_long_sequences_are_right(loaded, Reference(folder))

    return check


# All of Mistral's layers have a window, Gemma 4's share their KV, and gpt-oss has sinks.
@pytest.mark.parametrize("architecture", ["gemma3_text", "mistral", "gemma4_text", "gpt_oss"])
def test_long_sequences_share_a_small_pool(check, tiny_model, architecture):
    check(tiny_model(architecture))


def test_a_model_with_a_window_and_recurrent_layers(check, tiny_model, monkeypatch):
    """No family on a packed path has both, so Qwen 3.5 is given the library's sliding mask."""
    monkeypatch.setattr(modeling_qwen3_5, "create_causal_mask", create_sliding_window_causal_mask)
    monkeypatch.setattr(attention, "_SLIDING_KINDS", {"full_attention"})
    check(tiny_model("qwen3_5_text", sliding_window=12))
