"""The resume token: what one replica decided about a request, so that another can agree.

It is not signed. It gives no power that a request lacks, since all of it is validated again and
the limits of the replica that reads it still hold. Its released format is defined in terms of
protobuf's encoding and field numbers, whichever protocol a request comes by.
"""

import base64
import hashlib
import json
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from google.protobuf.message import DecodeError, Message

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Capability
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Defaults, Request, given
from tokenwire_server.preprocess import validation
from tokenwire_server.preprocess.defaults import NEUTRAL, defaults_for, overlay
from tokenwire_server.preprocess.prompt import Prompt

_FIELD = "resume.resume_token"
# The version that is issued. Earlier ones are still read. Raise it when the same request and prompt
# get another grammar or another parser.
_VERSION = 3
_ALL_FORMATS = frozenset({Capability.TOOLS, Capability.REASONING})
# These are the version, fingerprint, seed, clock, context and cap. They are followed by a hash of
# the request as it was sent (from version 3), the defaults, and a hash of what the model was given.
_HEAD = struct.Struct("<B16sQqII")
_REQUEST_HASH_BYTES = 8
_HASH_BYTES = 16
# The clock is local time with no zone, as templates expect, so it reads the same in every zone.
_EPOCH = datetime(1970, 1, 1)
# JavaScript holds integers exactly up to here.
_SEED_BITS = 53
# These fields may differ between a request and its resumption.
_UNPINNED = ("resume", "request_id", "priority", "model", "tenant")
_INPUTS = ("prompt", "chat", "tokens")
_NOT_IN_THE_PROTO = ("single_call", "prompt_only", "unlimited")


@dataclass(frozen=True, slots=True)
class PinnedSettings:
    """All that shapes an answer, besides the request and the model."""

    version: int
    fingerprint: str
    formats: frozenset[str]  # The stream began with these of the model's formats.
    seed: int  # It serves a request that has none.
    now: datetime
    context_length: int
    max_tokens_cap: int | None
    defaults: Defaults
    encoded_defaults: bytes
    request_hash: bytes = b""  # A new stream has none yet, and versions 1 and 2 never had one.

    @property
    def is_from_earlier_release(self) -> bool:
        return self.version < _VERSION

    @property
    def is_first_version(self) -> bool:
        """Such a stream keeps the newlines before markers, sends each call whole, and ends only
        with the model's own tokens."""
        return self.version == 1

    def blames(self, request: Request) -> bool:
        """Return whether a resumption that does not match is known to have changed its request."""
        if self.request_hash:
            return self.request_hash != _hash_request(request)
        # Token ids are neither rendered nor tokenized, so every release makes one prompt of them.
        return request.tokens is not None


class ResumeTokens:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._usual_defaults = _encode_defaults(model.defaults)

    def pinned_settings(self, request: Request) -> PinnedSettings:
        """Return those of the request's token, or else this server's own."""
        if request.resume:
            validation.require(Capability.RESUME, "resume", self._model)
            return self._read(request.resume.resume_token)
        now = datetime.now().replace(microsecond=0)
        fingerprint, seed = self._model.fingerprint, secrets.randbits(_SEED_BITS)
        defaults = defaults_for(request, model := self._model)
        encoded = self._usual_defaults if defaults is model.defaults else _encode_defaults(defaults)
        own = (model.info.context_length, model.max_tokens_cap, defaults, encoded)
        return PinnedSettings(_VERSION, fingerprint, _ALL_FORMATS, seed, now, *own)

    def token(self, pinned: PinnedSettings, request: Request, prompt: Prompt) -> str:
        """A request and its resumption get equal tokens only if the model is given the same."""
        clock = (pinned.now - _EPOCH) // timedelta(seconds=1)
        numbers = (pinned.seed, clock, pinned.context_length, pinned.max_tokens_cap or 0)
        data = _HEAD.pack(pinned.version, bytes.fromhex(pinned.fingerprint), *numbers)
        setup = b""
        if pinned.version >= 3:
            data += pinned.request_hash or _hash_request(request)
            setup = self._setup(request)
        data += pinned.encoded_defaults
        ids = struct.pack(f"<{len(prompt.ids)}i", *prompt.ids)
        digest = hashlib.sha256(data + setup + ids)
        for span in prompt.spans:  # Images of one size have the same ids.
            digest.update(span.file.digest)
        options = given(request, without=(*_UNPINNED, *_INPUTS, *_NOT_IN_THE_PROTO))
        listed = pb.GenerateRequest(**options).ListFields()
        if request.chat:
            listed = [*listed, *pb.Chat(tool_choice=given(request.chat.tool_choice)).ListFields()]
            # The prompt does not show which tools are strict.
            if strict := [tool.name for tool in request.chat.tools if tool.strict]:
                digest.update(ascii(strict).encode())
        digest.update(ascii(_canonical_fields(listed)).encode())
        return base64.urlsafe_b64encode(data + digest.digest()[:_HASH_BYTES]).decode()

    def _setup(self, request: Request) -> bytes:
        """Describe what else shapes the answer on this replica, and is not in its fingerprint."""
        adapter = self._model.adapter_fingerprints.get(request.adapter, "")
        end_ids, bans = self._model.info.end_ids, self._model.info.bans
        ids = map(sorted, (end_ids, bans.ids, bans.first_ids))
        return ascii((adapter, *ids, sorted(bans.sequences))).encode()

    def _read(self, token: str) -> PinnedSettings:
        try:
            data = base64.urlsafe_b64decode(token)[:-_HASH_BYTES]
            version, fingerprint, seed, clock, context, cap = _HEAD.unpack_from(data)
            now = _EPOCH + timedelta(seconds=clock)
        except (ValueError, OverflowError, struct.error) as error:
            raise _malformed() from error
        model, hash_end = self._model, _HEAD.size
        known = model.earlier_fingerprints
        if version >= 3:
            known, hash_end = {model.fingerprint: _ALL_FORMATS}, _HEAD.size + _REQUEST_HASH_BYTES
        if not 1 <= version <= _VERSION or fingerprint.hex() not in known:
            raise incompatible("the stream began on another model, or on a newer release")
        request_hash, encoded = data[_HEAD.size : hash_end], data[hash_end:]
        defaults = _decode_defaults(encoded)
        try:
            validation.check_options(defaults, self._model.vocab_size)
            validation.check_stop_sequences(_FIELD, defaults.added_stop_sequences)
        except CallError as error:
            raise _malformed() from error
        # The operator's stops must hold, and a new one would hold back text that the caller has.
        if not {*model.operator_defaults.added_stop_sequences} <= {*defaults.added_stop_sequences}:
            raise incompatible("this server adds a stop sequence that the stream began without")
        began = (version, fingerprint.hex(), known[fingerprint.hex()], seed, now)
        return PinnedSettings(*began, context, cap or None, defaults, encoded, request_hash)


def incompatible(why: str) -> CallError:
    return CallError(Reason.RESUME_INCOMPATIBLE, f"{why}; try another replica", field="resume")


def _malformed() -> CallError:
    return invalid(_FIELD, "is not one of ours; send `start.resume_token` as it came")


def _hash_request(request: Request) -> bytes:
    """Hash the request as it was sent. A field that a later release adds changes no hash."""

    def to_json(value: Any) -> object:
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        pinned = _pinned_fields(value.__class__)
        return {name: each for name, unset in pinned if (each := getattr(value, name)) not in unset}

    text = json.dumps(request, default=to_json, sort_keys=True)
    return hashlib.sha256(text.encode()).digest()[:_REQUEST_HASH_BYTES]


@cache
def _pinned_fields(kind: Any) -> list[tuple[str, tuple[object, ...]]]:
    """Return each field's name, and the values that mean that it is unset."""
    return [(f.name, (f.default, {})) for f in fields(kind) if f.name not in _UNPINNED]


def _encode_defaults(defaults: Defaults) -> bytes:
    """The neutral values are left out, and whoever reads the token puts them back."""
    values = given(defaults)
    for section, neutral in NEUTRAL.items():
        values[section] = {k: v for k, v in values.get(section, {}).items() if v != neutral.get(k)}
    return pb.Defaults(**values).SerializeToString()


def _decode_defaults(encoded: bytes) -> Defaults:
    try:
        message = pb.Defaults.FromString(encoded)
    except DecodeError as error:
        raise _malformed() from error
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() < size:
        raise incompatible("the stream began on a newer release")
    values: dict[str, Any] = {"added_stop_sequences": message.added_stop_sequences}
    for section, neutral in NEUTRAL.items():
        values[section] = {
            **neutral,
            **{f.name: v for f, v in getattr(message, section).ListFields()},
        }
    return overlay(Defaults(), values)


def _canonical_fields(listed: Sequence[tuple[Any, Any]]) -> list[tuple[int, object]]:
    """Protobuf's own encoding may differ between its releases, and orders a map as it likes."""
    canonical = []
    for field, value in listed:
        if isinstance(value, Message):
            value = _canonical_fields(value.ListFields())
        elif field.message_type:
            value = sorted(value.items())
        elif not isinstance(value, int | float | str):
            value = list(value)
        if value != []:
            canonical.append((field.number, value))
    return canonical
