"""llama.cpp's plain decoding, with one sequence and no cache to start from."""

from contextlib import contextmanager

import llama_cpp as api
import numpy as np


@contextmanager
def plain_logprobs(path):
    """Give a function that returns the logprobs after each of some ids, computed in float32."""
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    parameters = api.llama_context_default_params()
    parameters.n_ctx = 0  # With more than the model's own window, LongRoPE takes other factors.
    parameters.n_threads = parameters.n_threads_batch = 1
    parameters.type_k = parameters.type_v = api.GGML_TYPE_F32
    parameters.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = api.llama_init_from_model(model, parameters)

    def decode(ids):
        tokens = (api.llama_token * len(ids))(*ids)
        assert api.llama_decode(context, api.llama_batch_get_one(tokens, len(ids))) == 0
        logits = np.array(api.llama_get_logits_ith(context, -1)[:size], np.float64)
        return logits - np.logaddexp.reduce(logits)

    def logprobs(prompt, answer):
        """Return the row from which each token of the answer was drawn."""
        api.llama_memory_clear(api.llama_get_memory(context), True)
        return np.array([decode(prompt), *(decode([token]) for token in answer[:-1])])

    try:
        yield logprobs
    finally:
        api.llama_free(context)
        api.llama_model_free(model)
