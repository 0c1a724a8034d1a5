"""The batch loop for a backend in another package, whose engine need only give logits."""

from collections.abc import Callable

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Backend, ModelInfo, Tokenizer
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner, LogitsModel
from tokenwire_backends.runtime.loop import BatchLoop


def batched_backend(
    load: Callable[[], tuple[LogitsModel, Tokenizer, ModelInfo]], options: LoadOptions
) -> Backend:
    """Give a model batching, sampling, constraints, the prefix cache and speculative decoding.

    `load` runs on the engine thread, as does every call of the model that it returns.
    """

    def load_model() -> LoadedModel:
        model, tokenizer, info = load()
        sizes = model.sizes
        # The scheduler makes progress only if any one request fits in the cache.
        if not info.context_length <= sizes.context_length <= sizes.cache_tokens:
            raise LoadError(
                f"the backend offers a context of {info.context_length} tokens, but its sizes are "
                f"a context of {sizes.context_length} and a KV cache of {sizes.cache_tokens}"
            )
        return LoadedModel(info, tokenizer, BatchLoop.tuned(HostSamplingRunner(model), options))

    return BatchedBackend(load_model)
