"""`--backend python`: serve the operator's own generator."""

import hashlib
import logging
import platform
from functools import partial
from typing import Any

from tokenwire_backends.capabilities import OPTIONS, Capability
from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.interface import ModelInfo, TextBackend, TextJob
from tokenwire_backends.loading import host
from tokenwire_backends.loading.references import import_reference
from tokenwire_backends.loading.templates import named_template
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.python_generator.backend import LoadedLoop, YieldLoopBackend
from tokenwire_backends.python_generator.signatures import Function
from tokenwire_backends.python_generator.tokenizer import adapt_tokenizer
from tokenwire_backends.runtime.sizing import default_context

log = logging.getLogger(__name__)

_INPUTS = {"prompt", "messages", "params"}
# Loops that take a `params` dictionary are known to read these options from it.
_PARAMS_OPTIONS = {"temperature", "top_p", "top_k", "repetition_penalty", "stop_token_ids"}
# A loop that formats `messages` itself gets this template, which only gives the prompt a length.
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content ~ '\n' }}{% endfor %}"
_FLAGS = ("revision", "dtype", "trust_remote_code", "device", "threads")


def create(options: LoadOptions) -> TextBackend:
    if not options.loop_text:
        hint = "set --loop-text delta if each yield is new text, or cumulative if it is all so far"
        raise LoadError(f"Tokenwire does not guess what a loop yields; {hint}")
    return YieldLoopBackend(partial(_load, options))


def _load(options: LoadOptions) -> LoadedLoop:
    loop = Function(import_reference(options.model), options.model)
    loader = Function(import_reference(options.loader), options.loader) if options.loader else None
    if not loop.names & _INPUTS:
        raise LoadError(f"{options.model} needs a parameter named prompt, messages or params")
    given = dict(options.engine_args)
    given |= {name: getattr(options, name) for name in _FLAGS if getattr(options, name)}
    for name in given:
        if not (loop.takes(name) or (loader and loader.takes(name))):
            raise LoadError(f"neither the loop nor a loader takes `{name}`; leave that setting out")

    fallbacks = {"device": "cpu", "threads": host.usable_threads(), "stream_interval": 1}
    model, raw_tokenizer = _run_loader(loader, fallbacks, given) if loader else (None, None)
    tokenizer, capabilities = adapt_tokenizer(raw_tokenizer)
    window = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    context_length = options.context_length or default_context(window)
    device = options.device or str(getattr(model, "device", "cpu"))
    offered = {"context_len": context_length} | given
    offered |= {"model": model, "tokenizer": raw_tokenizer} if loader else {}
    offered = loop.bind(fallbacks | {"device": device}, {*offered, *_INPUTS}) | offered
    fixed = {name: value for name, value in given.items() if not (loader and loader.takes(name))}

    takes_prompt = bool(loop.names & {"prompt", "params"})
    if "params" in loop.names:
        # Such a loop reads its options from there, even if it also has `**kwargs`.
        capabilities |= _PARAMS_OPTIONS | (OPTIONS & loop.names)
    else:
        capabilities |= set(filter(loop.takes, OPTIONS))
    capabilities |= {Capability.CONTINUE_FINAL_MESSAGE} if takes_prompt else set()
    template = named_template(raw_tokenizer, "default")
    if not template and "messages" in loop.names:
        template = _PLAIN_TEMPLATE
    identity = repr(
        (options.model, options.loader, getattr(model, "name_or_path", "").split("/")[-1])
    )
    info = ModelInfo(
        context_length=context_length,
        max_concurrent=options.max_concurrent or 1,
        end_ids=frozenset(),
        capabilities=frozenset(capabilities),
        chat_template=template,
        sampling_defaults={},
        fingerprint=hashlib.sha256(identity.encode()).hexdigest(),
        revision=options.revision or "",
        device=device,
        quantization=str(getattr(model, "dtype", "")).removeprefix("torch."),
        versions={"python": platform.python_version()},
    )
    log.info("context %d tokens, %d calls at a time", context_length, info.max_concurrent)
    start = partial(_start, loop, offered, fixed)
    return LoadedLoop(info, tokenizer, start, cumulative=options.loop_text == "cumulative")


def _run_loader(
    loader: Function, fallbacks: dict[str, Any], given: dict[str, Any]
) -> tuple[Any, Any]:
    offered = loader.bind(fallbacks, given)
    try:
        loaded = loader.call(offered, given)
    except Exception as error:
        log.exception("the loader failed")
        raise LoadError(f"the loader raised {type(error).__name__}: {first_line(error)}") from error
    if not (isinstance(loaded, tuple) and len(loaded) == 2):
        raise LoadError("the loader must return (model, tokenizer); the tokenizer may be None")
    return loaded


def _start(loop: Function, offered: dict[str, Any], fixed: dict[str, Any], job: TextJob) -> Any:
    options = dict(job.options)
    if "max_tokens" in options and loop.names & {"max_new_tokens", "params"}:
        options["max_new_tokens"] = options.pop("max_tokens")
    request = {
        "prompt": job.prompt,
        "messages": [dict(message) for message in job.messages],
        # Such loops echo unless they are told not to, and the server does that itself.
        "params": {"prompt": job.prompt, "echo": False, **options},
    }
    return loop.call(offered | request, fixed | options)
