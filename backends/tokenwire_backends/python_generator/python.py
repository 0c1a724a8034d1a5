"""`--backend python`: serve the operator's own generator."""

import hashlib
import logging
import platform
from dataclasses import fields
from functools import partial
from typing import Any

from tokenwire_backends.capabilities import OPTIONS, Capability
from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import ModelInfo, Sampling, TextBackend, TextJob
from tokenwire_backends.loading import host
from tokenwire_backends.loading.templates import named_template
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.python_generator.backend import LoadedLoop, YieldLoopBackend
from tokenwire_backends.python_generator.signatures import Function
from tokenwire_backends.python_generator.source import Loaded, LoopSource
from tokenwire_backends.python_generator.tokenizer import adapt_tokenizer, is_llama
from tokenwire_backends.runtime.sizing import default_context

log = logging.getLogger(__name__)

_INPUTS = {"prompt", "messages", "params"}
# Loops that take a `params` dictionary are known to read these options from it.
_PARAMS_OPTIONS = {"temperature", "top_p", "top_k", "repetition_penalty", "stop_token_ids"}
# A loop that formats `messages` itself gets this template, which only gives the prompt a length.
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content ~ '\n' }}{% endfor %}"
_LAYOUT = "apply_chat_template"
_WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "n_positions", "n_ctx")
# A loop may require these parameters, since `--default` can set the options that fill them.
_DEFAULTED = {field.name: field.name for field in fields(Sampling)}
_DEFAULTED |= dict.fromkeys(("max_tokens", "max_new_tokens"), "max_tokens")
_FLAGS = ("revision", "dtype", "trust_remote_code", "device", "threads")


def create(options: LoadOptions) -> TextBackend:
    if not options.loop_text:
        hint = "set --loop-text delta if each yield is new text, or cumulative if it is all so far"
        raise LoadError(f"Tokenwire does not guess what a loop yields; {hint}")
    return YieldLoopBackend(partial(_load, options))


def _load(options: LoadOptions) -> LoadedLoop:
    source = LoopSource(options.model, options.loader)
    if not source.loop.names & _INPUTS:
        raise LoadError(f"{options.model} needs a parameter named prompt, messages or params")
    given = dict(options.engine_args)
    given |= {name: getattr(options, name) for name in _FLAGS if getattr(options, name)}
    fixed = {k: v for k, v in given.items() if not any(each.takes(k) for each in source.setup)}
    if unknown := next((name for name in fixed if not source.loop.takes(name)), None):
        raise LoadError(f"neither the loop nor a loader takes `{unknown}`; leave that setting out")
    honoured = _honoured_options(source.loop, options.loop_options)

    fallbacks = {"device": "cpu", "threads": host.usable_threads(), "stream_interval": 1}
    loaded = source.load(fallbacks, given)
    loop, model = loaded.loop, loaded.model
    tokenizer, capabilities = adapt_tokenizer(loaded.tokenizer, model)
    window = _window(model) or _window(loaded.tokenizer)
    context_length = options.context_length or default_context(window)
    device = options.device or str(getattr(model, "device", "cpu"))
    offered = {"context_len": context_length} | given
    offered |= {"model": model, "tokenizer": loaded.tokenizer} if source.setup else {}
    # The server checks that the operator's defaults give these to every call.
    needed = {name for name in loop.required if name in _DEFAULTED and name not in offered}
    fallbacks |= {"device": device, "stop": []}
    offered = loop.bind(fallbacks, {*offered, *_INPUTS, *needed}) | offered

    capabilities |= honoured
    if loop.names & {"prompt", "params"}:
        capabilities.add(Capability.CONTINUE_FINAL_MESSAGE)
    identity = repr(
        (options.model, options.loader, str(getattr(model, "name_or_path", "")).split("/")[-1])
    )
    info = ModelInfo(
        context_length=context_length,
        max_concurrent=options.max_concurrent or 1,
        end_ids=frozenset(),
        capabilities=frozenset(capabilities),
        chat_template=_template(loaded),
        template_functions={_LAYOUT: loaded.lay_out_chat} if loaded.lay_out_chat else {},
        needed_options=frozenset(_DEFAULTED[name] for name in needed),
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


def _honoured_options(loop: Function, listed: str | None) -> set[str]:
    """Only the operator knows what a loop reads from `params` or `**kwargs`."""
    has_params = "params" in loop.names
    if listed is None:
        # Such a loop reads its options from `params`, even if it also has `**kwargs`.
        return (
            _PARAMS_OPTIONS | (OPTIONS & loop.names)
            if has_params
            else {*filter(loop.takes, OPTIONS)}
        )
    names = set(listed.replace(",", " ").split()) - {"none", "max_tokens", "max_new_tokens", "stop"}
    for name in sorted(names):
        if name not in OPTIONS:
            known = ", ".join(sorted(OPTIONS))
            raise LoadError(f"--loop-options {name} is not known; use none, or some of {known}")
        if not (has_params or loop.takes(name)):
            raise LoadError(f"--loop-options {name}: the loop has no such parameter; leave it out")
    return names


def _window(model: Any) -> int | None:
    config = getattr(model, "config", None)
    for holder in (config, getattr(config, "text_config", None), model):
        for key in _WINDOW_KEYS:
            value = getattr(holder, key, None)
            if isinstance(value := value() if callable(value) else value, int) and value > 0:
                return value
    return None


def _template(loaded: Loaded) -> str | None:
    if loaded.lay_out_chat:
        return f"{{{{ {_LAYOUT}(messages, add_generation_prompt) }}}}"
    llamas = filter(is_llama, (loaded.tokenizer, loaded.model))
    own = named_template(loaded.tokenizer, "default")
    own = own or next((each.metadata.get("tokenizer.chat_template") for each in llamas), None)
    return own or (_PLAIN_TEMPLATE if "messages" in loaded.loop.names else None)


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
