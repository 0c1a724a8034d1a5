"""Load the model of `--draft-model` beside the one that serves."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias, cast

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Engine, Vocabulary
from tokenwire_backends.loading.sources import is_gguf
from tokenwire_backends.options import INT8_IF_POSSIBLE, LoadOptions
from tokenwire_backends.runtime.drafts.model import ModelDrafter
from tokenwire_backends.runtime.drafts.readers import MAX_CONTEXT, MAX_SLOTS, TokenReader
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner, LogitsModel
from tokenwire_backends.runtime.loop import BatchLoop

log = logging.getLogger(__name__)

_Loader: TypeAlias = Callable[[], LoadedModel]

_SHARED_OPTIONS = ("threads", "device", "gpu_layers", "compile_cache")
_CHECKPOINT_OPTIONS = ("dtype", "trust_remote_code")


def with_draft_model(options: LoadOptions, create: Callable[[LoadOptions], Engine]) -> Engine:
    """Return a backend that loads both models. `create` makes the backend of one."""
    if options.no_speculation:
        raise LoadError("--draft-model is for speculation, which --no-speculation turns off")
    load_target = _loader(create, options)
    with _naming_the_draft():
        load_draft = _naming_the_draft()(_loader(create, _draft_options(options)))
    return BatchedBackend(partial(_load, options, load_target, load_draft))


def _loader(create: Callable[[LoadOptions], Engine], options: LoadOptions) -> _Loader:
    if not isinstance(backend := create(options), BatchedBackend):
        raise LoadError(
            f"{options.model} embeds or reranks, and drafts need a model that generates"
        )
    return backend.load_model


@contextmanager
def _naming_the_draft() -> Iterator[None]:
    """A draft model's refusal must not move the other model to another engine."""
    try:
        yield
    except LoadError as error:
        raise LoadError(f"--draft-model: {error}") from error


def _draft_options(options: LoadOptions) -> LoadOptions:
    assert options.draft_model
    is_checkpoint = not is_gguf(options.draft_model, None)
    names = _SHARED_OPTIONS + _CHECKPOINT_OPTIONS * is_checkpoint
    slots = min(options.slots, MAX_SLOTS)
    return LoadOptions(
        model=options.draft_model,
        max_concurrent=slots,
        cache_tokens=slots * MAX_CONTEXT,
        quantize=INT8_IF_POSSIBLE if is_checkpoint else None,
        no_images=True,
        no_prefix_cache=True,
        no_speculation=True,
        **{name: getattr(options, name) for name in names},
    )


def _load(options: LoadOptions, load_target: _Loader, load_draft: _Loader) -> LoadedModel:
    # The draft model comes first, since the other sizes its cache by the memory that is left.
    log.info("loading the draft model %s", options.draft_model)
    draft = load_draft()
    log.info("loading %s", options.model)
    target = load_target()
    own, other = target.tokenizer.vocabulary, draft.tokenizer.vocabulary
    if (token := _first_difference(own, other)) is not None:
        pieces = [each.pieces[token].decode(errors="replace") for each in (other, own)]
        what = f"the draft model {options.draft_model} has another vocabulary than {options.model}"
        where = f"its token {token} is {pieces[0]!r}, not {pieces[1]!r}"
        raise LoadError(f"{what} ({where}); choose one of the same family")
    loop, small = _loop_of(target, options.model), _loop_of(draft, options.draft_model)
    reader = TokenReader(cast(LogitsModel, small.runner.kv_store), len(other.pieces))
    loop.use_model(drafter := ModelDrafter(reader, small.costs, loop.costs, len(own.pieces)))
    if isinstance(loop.runner, HostSamplingRunner) and isinstance(small.runner, HostSamplingRunner):
        loop.runner.mapped += small.runner.mapped
    if loop.threads and small.threads:
        loop.threads.include(small.threads)
    log.info("a step of the draft model costs %.2f single steps", drafter.step_cost)
    return target


def _loop_of(model: LoadedModel, name: str | None) -> BatchLoop:
    if not (isinstance(model.loop, BatchLoop) and model.loop.runner.kv_store.max_draft_tokens):
        what = f"{name} cannot take back a rejected token on this engine"
        raise LoadError(f"{what}; leave out --draft-model")
    return model.loop


def _first_difference(own: Vocabulary, other: Vocabulary) -> int | None:
    """Models of one family may still differ in their special tokens, and in how many are unused."""
    special = own.special_ids | other.special_ids
    pairs = enumerate(zip(own.pieces, other.pieces, strict=False))
    return next((n for n, (a, b) in pairs if a != b and a and b and n not in special), None)
