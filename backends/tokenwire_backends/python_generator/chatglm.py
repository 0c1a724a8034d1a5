"""`--backend chatglm`: drive the `stream_chat` of a ChatGLM checkpoint's own code.

That code needs transformers 4, so nothing here may need version 5.
"""

import inspect
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.errors import JobFailed, LoadError, first_line
from tokenwire_backends.interface import ModelInfo, TextBackend, TextJob
from tokenwire_backends.loading import host
from tokenwire_backends.loading.sources import model_folder, model_weights
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.python_generator.backend import LoadedLoop, YieldLoopBackend
from tokenwire_backends.python_generator.tokenizer import LengthOnlyTokenizer
from tokenwire_backends.runtime.sizing import default_context
from tokenwire_backends.transformers.device import choose_device, choose_dtype

log = logging.getLogger(__name__)

_OPTIONS = frozenset({"temperature", "top_p", "top_k", "repetition_penalty"})
_NEWEST_THAT_WORKS = (4, 40)
# The templates spell out the two tokens that the tokenizer adds to every text.
_ADDED_TOKENS = re.compile(r"\A\[gMASK\]sop|\[gMASK\]<sop>\Z")
# The third generation encodes a role's token, its newline and its message each by itself.
_ROLE_TOKEN = re.compile(r"<\|(?:system|user|assistant|observation)\|>(\n?)")
# The model writes this for its year of training, which `stream_chat` puts in once it is whole.
_YEAR_MARK = "[[训练时间]]"


class _PromptTokenizer(LengthOnlyTokenizer):
    """A tokenizer that counts the control tokens of a rendered chat as tokens, not as text."""

    def encode(self, text: str) -> list[int]:
        parts = _ROLE_TOKEN.split(_ADDED_TOKENS.sub("", text))
        roles = len(parts) // 2
        plain = sum(len(self.encode_plain(part, after_special=True)) for part in parts)
        return [0] * max(1, self._added + roles + plain)


class _PromptLength:
    """A logits processor that only notes how many ids the model got for its first token."""

    def __init__(self) -> None:
        self.tokens: int | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.tokens = self.tokens or input_ids.shape[-1]
        return scores


def create(options: LoadOptions) -> TextBackend:
    if not options.trust_remote_code:
        raise LoadError(
            "ChatGLM runs the checkpoint's own code; read it, then pass --trust-remote-code"
        )
    return YieldLoopBackend(partial(_load, options))


def _load(options: LoadOptions) -> LoadedLoop:
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    torch.set_num_threads(options.threads or host.usable_threads())
    source = model_folder(options.model, options.revision, with_code=True)
    weights = model_weights(options.model, source)
    try:
        trusted: dict[str, Any] = {"trust_remote_code": True}
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.path, **trusted)
        model: Any = transformers.AutoModel.from_pretrained(
            source.path, torch_dtype=dtype, **trusted, **options.engine_args
        )
        if not hasattr(model, "stream_chat"):
            raise LoadError(f"{options.model} has no stream_chat; use --backend transformers")
        model = model.to(device).eval()
        generation, window = _generation_and_window(model)
        context_length = options.context_length or default_context(window)
        start = partial(_stream_chat, model, tokenizer, generation, context_length)
        # Old code often loads under a new transformers, and breaks only when it generates.
        greeting = [{"role": "user", "content": "Hi"}]
        list(start(TextJob(prompt="", messages=greeting, options={"max_tokens": 2})))
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(_explain(options.model, source.path, error)) from error

    log.info("%s on %s, context %d tokens", generation, device, context_length)
    info = ModelInfo(
        context_length=context_length,
        max_concurrent=options.max_concurrent or 1,
        end_ids=frozenset(),
        capabilities=_OPTIONS | {Capability.TOKEN_COUNTS},
        chat_template=generation,
        sampling_defaults={},
        fingerprint=source.fingerprint(weights),
        revision=source.revision,
        device=str(device),
        quantization=str(model.dtype).removeprefix("torch."),
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
    )
    return LoadedLoop(info, _PromptTokenizer(tokenizer), start, cumulative=True, knows_prompt=True)


def _generation_and_window(model: Any) -> tuple[str, int | None]:
    """Return ChatGLM's generation, which also names its built-in template, and its window."""
    if "role" in inspect.signature(model.stream_chat).parameters:
        return "chatglm3", getattr(model.config, "seq_length", None)
    if hasattr(model.config, "seq_length"):
        return "chatglm2", model.config.seq_length
    return "chatglm", getattr(model.config, "max_sequence_length", None)


def _stream_chat(
    model: Any, tokenizer: Any, generation: str, context_length: int, job: TextJob
) -> Iterator[dict[str, Any]]:
    arguments = {name: value for name, value in job.options.items() if name in _OPTIONS}
    if arguments.get("temperature") == 0:
        arguments |= {"do_sample": False, "temperature": 1.0}
    if "max_tokens" in job.options:
        arguments["max_new_tokens"] = job.options["max_tokens"]
    if generation == "chatglm3":
        *earlier, last = job.messages
        query = last["content"]
        history: list[Any] = [{"role": m["role"], "content": m["content"]} for m in earlier]
    else:
        query, history = _query_and_pairs(job.messages)
    prompt = _PromptLength()
    arguments["logits_processor"] = transformers.LogitsProcessorList([prompt])
    text = ""
    for text, _ in model.stream_chat(
        tokenizer, query, history, max_length=context_length, **arguments
    ):
        # The third generation parses a tool call into a dictionary as it goes.
        if not isinstance(text, str):
            raise JobFailed(f"stream_chat gave a {type(text).__name__} instead of text")
        if not text.endswith(tuple(_YEAR_MARK[:end] for end in range(1, len(_YEAR_MARK)))):
            yield {"text": text, "usage": {"prompt_tokens": prompt.tokens}}
    yield {"text": text, "usage": {"prompt_tokens": prompt.tokens}}


def _query_and_pairs(messages: Sequence[Mapping[str, str]]) -> tuple[str, list[tuple[str, str]]]:
    """Return the last question, and the earlier turns as (question, answer) pairs.

    The template has checked that roles alternate. These models know no system role, so that message
    opens the first question, as it does in the template.
    """
    texts = [message["content"] for message in messages]
    if messages[0]["role"] == "system":
        texts[:2] = ["\n\n".join(texts[:2])]
    return texts[-1], list(zip(texts[:-1:2], texts[1::2], strict=True))


def _explain(name: str, folder: Path, error: Exception) -> str:
    cause = f"{type(error).__name__}: {first_line(error)}"
    installed = transformers.__version__
    if tuple(map(int, installed.split(".")[:2])) <= _NEWEST_THAT_WORKS:
        return f"the code of {name} fails ({cause}); check its files and its own requirements"
    config = json.loads((folder / "config.json").read_bytes())
    written_for = config.get("transformers_version", "4")
    return (
        f"the code of {name} was written for transformers {written_for} and fails on {installed} "
        f"({cause}); in a new environment: pip install 'transformers==4.40.*'"
    )
