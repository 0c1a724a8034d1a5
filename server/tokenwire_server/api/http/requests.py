"""Build the service's request from an API's fields, with the options that all the APIs share.

Those that OpenAI lacks have vLLM's names and meanings. Other servers' names are synonyms.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenwire_server.api.http import constraints
from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.core.errors import CallError, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import (
    OutputOptions,
    Request,
    SamplingOptions,
    StoppingOptions,
    Truncation,
)
from tokenwire_server.preprocess.validation import check_model_name

# These differ from our own fields in name at most.
_OPTIONS: dict[str, tuple[str, object]] = {
    "temperature": ("sampling.temperature", float),
    "min_p": ("sampling.min_p", float),
    "repetition_penalty": ("sampling.repetition_penalty", float),
    "frequency_penalty": ("sampling.frequency_penalty", float),
    "presence_penalty": ("sampling.presence_penalty", float),
    "logit_bias": ("sampling.logit_bias", dict[Int32, float]),
    "max_tokens": ("stopping.max_tokens", Int32),
    "min_tokens": ("stopping.min_tokens", Int32),
    "stop_token_ids": ("stopping.token_ids", tuple[Int32, ...]),
    "ignore_eos": ("stopping.suppress_eos", bool),
    "stream_interval": ("output.min_chunk_tokens", Int32),
    "request_id": ("request_id", str),
    "cache_salt": ("cache_salt", str),
}
_SYNONYMS = {
    "max_tokens": (
        *("max_completion_tokens", "max_output_tokens", "max_new_tokens"),
        *("n_predict", "num_predict"),
    ),
    "min_tokens": ("min_new_tokens",),
    "repetition_penalty": ("repeat_penalty",),
    "ignore_eos": ("suppress_eos",),
    "n": ("n_cmpl",),
    "add_special_tokens": ("add_special",),
    "truncation_side": ("truncation_direction",),
    "thinking_token_budget": (
        *("thinking_budget_tokens", "reasoning_budget_tokens", "max_reasoning_tokens"),
    ),
}
_NO_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_LEAST_TOP_P = 1e-9  # OpenAI takes 0 for the likeliest token alone, and so is this.
_LAST_STEP = re.compile(r"(\.\w+|\[\d+\])$")


class Sources(dict[str, str]):
    """For each field of the service's request, the path of the API's field that set it."""

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """Have an error name the field that the caller sent."""
        try:
            yield
        except CallError as error:
            error.field = self._source_of(error.field)
            raise

    def _source_of(self, field: str) -> str:
        known = field
        while known not in self and (step := _LAST_STEP.search(known)):
            known = known[: step.start()]
        return self.get(known, field)


class RequestBuilder:
    def __init__(self, body: Fields, model: ServedModel) -> None:
        self.body, self.model, self.sources = body, model, Sources()
        self._sections = defaultdict[str, dict[str, Any]](dict)
        body.flatten("options")  # Ollama nests its options here,
        body.flatten("parameters")  # and TGI here.
        # llama-server and Ollama take -1 for no limit, and -2 for the rest of the context.
        for name in ("n_predict", "num_predict"):
            if body.discard(name, -1, -2):
                self.set("unlimited", True, name)
        if "max_completion_tokens" in body:
            body.take("max_tokens", Int32)  # OpenAI's newer name wins over its older one.
        for name, synonyms in _SYNONYMS.items():
            body.rename(name, *synonyms)
        self.model_name = body.take("model", str) or model.name
        if self.model_name != model.name and self.model_name in model.info.adapters:
            self.set("adapter", self.model_name, "model")
        else:
            check_model_name(self.model_name, model)
        body.rename("adapter", "adapter_id")
        self.read("adapter", "adapter", str)

    def set(self, field: str, value: object, source: str) -> None:
        """Set a field by its path, unless `value` is `None`."""
        if value is not None:
            section, _, name = field.rpartition(".")
            self._sections[section][name] = value
            self.sources[field] = self.body.path_of(source)

    def unset(self, field: str) -> None:
        section, _, name = field.rpartition(".")
        self._sections[section].pop(name, None)

    def get(self, field: str) -> Any:
        section, _, name = field.rpartition(".")
        return self._sections[section].get(name)

    def read(self, field: str, name: str, kind: object) -> None:
        self.set(field, self.body.take(name, kind), name)

    def read_options(self) -> None:
        body = self.body
        # An operator's default must not put the prompt into an answer that has no place for it.
        self.set("output.echo", False, "echo")
        for name, (field, kind) in _OPTIONS.items():
            self.read(field, name, kind)
        self._read_sampling()
        self.constrain(constraints.of_body(body))
        self.read_truncation()
        self._read_stops()
        if body.take("skip_special_tokens", bool) is False:
            self.set("output.keep_special_tokens", True, "skip_special_tokens")
        # For vLLM, the lower goes first.
        self.set("priority", -(body.take("priority", Int32) or 0), "priority")

    def read_truncation(self) -> None:
        body, name = self.body, "truncate_prompt_tokens"
        body.discard("truncation", False)
        cuts = {
            "truncation": body.word("truncation", "auto", "disabled", default="") == "auto",
            "truncate": body.peek("truncate") is True and body.discard("truncate", True),
            name: body.discard(name, -1, "-1"),
        }
        body.refuse("truncate", "can only be true, which cuts a prompt to fit the context")
        if name in body:
            raise body.unsupported(name, "can only be -1, which cuts a prompt to fit the context")
        for source in filter(cuts.get, cuts):
            why = "only a prompt's start can be cut; send left"
            body.refuse("truncation_side", why, "left", "Left")
            self.set("truncation", Truncation.KEEP_END, source)

    def read_bos(self, *, default: bool) -> None:
        """By `default`, the tokenizer or the template decides."""
        wanted = self.body.take("add_special_tokens", bool)
        if wanted is not None and wanted != default:
            self.set("add_bos", wanted and self.model.vocabulary.adds_bos, "add_special_tokens")

    def constrain(self, found: constraints.Constraints) -> None:
        for source, constraint in found:
            if self.get("constraint") not in (None, constraint):
                raise invalid(source, f"cannot be set together with {self.sources['constraint']}")
            self.set("constraint", constraint, source)

    def build(self, **fields: Any) -> Request:
        sections = self._sections
        return Request(
            sampling=SamplingOptions(**sections["sampling"]),
            stopping=StoppingOptions(**sections["stopping"]),
            output=OutputOptions(**sections["output"]),
            **sections[""],
            **fields,
        )

    def _read_sampling(self) -> None:
        body = self.body
        top_p, top_k = body.take("top_p", float), body.take("top_k", Int32)
        self.set("sampling.top_p", _LEAST_TOP_P if top_p == 0 else top_p, "top_p")
        self.set("sampling.top_k", 0 if top_k == -1 else top_k, "top_k")
        if (seed := body.take("seed", int)) is not None and seed != -1:
            self.set("sampling.seed", seed % 2**64, "seed")
        # As on TGI, any option of sampling turns it on.
        shaping = (self.get(f"sampling.{name}") for name in ("temperature", "top_p", "top_k"))
        if body.take("do_sample", bool) is False and all(each is None for each in shaping):
            self.set("sampling.temperature", 0.0, "do_sample")
        window = body.take("repeat_last_n", Int32)
        penalizes = any(
            self.get(f"sampling.{n}") not in (None, v) for n, v in _NO_PENALTIES.items()
        )
        if penalizes and window is not None and 0 <= window < self.model.info.context_length:
            raise body.unsupported("repeat_last_n", "can only be -1, for the whole context")

    def _read_stops(self) -> None:
        for name in ("stop", "stop_sequences"):
            if (stops := self.body.take(name, str | list[str])) is not None:
                listed = filter(None, [stops] if isinstance(stops, str) else stops)
                earlier = self.get("stopping.sequences") or ()
                self.set("stopping.sequences", (*earlier, *listed), name)
