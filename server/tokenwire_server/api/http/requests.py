"""Build the service's request from an API's fields, with the options that all the APIs share.

Those that OpenAI lacks have vLLM's names and meanings.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.core.errors import CallError, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import (
    Choices,
    ConstraintSpec,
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
    "min_tokens": ("stopping.min_tokens", Int32),
    "stop_token_ids": ("stopping.token_ids", tuple[Int32, ...]),
    "ignore_eos": ("stopping.suppress_eos", bool),
    "stream_interval": ("output.min_chunk_tokens", Int32),
    "request_id": ("request_id", str),
    "cache_salt": ("cache_salt", str),
}
_UNSUPPORTED = (
    *("use_beam_search", "allowed_token_ids", "bad_words", "repetition_detection"),
    *("logits_processors", "include_stop_str_in_output", "prompt_embeds", "kv_transfer_params"),
    *("logprob_token_ids", "return_token_ids", "return_tokens_as_token_ids"),
)
_LEAST_TOP_P = 1e-9  # OpenAI takes 0 for the likeliest token alone, and so is this.
_ANY_OBJECT = '{"type": "object"}'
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
        self.model_name = body.take("model", str) or model.name
        if self.model_name != model.name and self.model_name in model.info.adapters:
            self.set("adapter", self.model_name, "model")
        else:
            check_model_name(self.model_name, model)

    def set(self, field: str, value: object, source: str) -> None:
        """Set a field by its path, unless `value` is `None`."""
        if value is not None:
            section, _, name = field.rpartition(".")
            self._sections[section][name] = value
            self.sources[field] = source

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
        for name in _UNSUPPORTED:
            body.refuse(name, "is not supported")
        body.refuse("length_penalty", "is not supported", 1)
        self._read_sampling()
        self._read_constraints()
        self._read_truncation()
        self.read_stops("stop")
        if body.take("skip_special_tokens", bool) is False:
            self.set("output.keep_special_tokens", True, "skip_special_tokens")
        # For vLLM, the lower goes first.
        self.set("priority", -(body.take("priority", Int32) or 0), "priority")

    def read_stops(self, name: str) -> None:
        if (stops := self.body.take(name, str | list[str])) is not None:
            listed = [stops] if isinstance(stops, str) else stops
            self.set("stopping.sequences", tuple(filter(None, listed)), name)

    def read_bos(self, *, default: bool) -> None:
        """By `default`, the tokenizer or the template decides."""
        wanted = self.body.take("add_special_tokens", bool)
        if wanted is not None and wanted != default:
            self.set("add_bos", wanted and self.model.vocabulary.adds_bos, "add_special_tokens")

    def read_format(self, form: Fields) -> None:
        """Read `{"type": "json_schema", ...}` and its kin. Only chats nest the schema."""
        kind = form.word("type", "text", "json_object", "json_schema", default="text")
        if kind == "json_object":
            self._constrain(form.path, json_schema=_ANY_OBJECT)
        elif kind == "json_schema":
            form = form.object("json_schema") if "json_schema" in form else form
            form.take("strict", bool)  # Every schema is enforced.
            if (schema := form.json("schema")) is None:
                raise invalid(form.path_of("schema"), "is required")
            self._constrain(form.path_of("schema"), json_schema=schema)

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

    def _read_truncation(self) -> None:
        body, name = self.body, "truncate_prompt_tokens"
        if (length := body.take(name, Int32)) is None:
            return
        if length != -1:
            raise body.unsupported(name, "can only be -1, which cuts a prompt to fit the context")
        body.refuse("truncation_side", "only a prompt's start can be cut; send left", "left")
        self.set("truncation", Truncation.KEEP_END, name)

    def _read_constraints(self) -> None:
        body, nested = self.body, self.body.object("structured_outputs")
        for fields, prefix in ((nested, ""), (body, "guided_")):
            name = f"{prefix}json"
            self._constrain(fields.path_of(name), json_schema=fields.json(name))
            name = f"{prefix}regex"
            self._constrain(fields.path_of(name), regex=fields.take(name, str))
            name = f"{prefix}grammar"
            self._constrain(fields.path_of(name), lark_grammar=fields.take(name, str))
            name = f"{prefix}choice"
            if (values := fields.take(name, list[str])) is not None:
                self._constrain(fields.path_of(name), choices=Choices(values))
            fields.refuse(f"{prefix}whitespace_pattern", "is not supported; JSON is compact")
        self._constrain("regex", regex=body.take("regex", str))
        if nested.take("json_object", bool):
            self._constrain(nested.path_of("json_object"), json_schema=_ANY_OBJECT)
        nested.refuse("structural_tag", "is not supported; use strict tools")

    def _constrain(self, source: str, **kind: Any) -> None:
        if None in kind.values():
            return
        if earlier := self.sources.get("constraint"):
            raise invalid(source, f"cannot be set together with {earlier}")
        self.set("constraint", ConstraintSpec(**kind), source)
