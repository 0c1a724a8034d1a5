"""The service's request types follow the proto, field for field."""

from dataclasses import fields

import pytest

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.api.grpc.requests import decode
from tokenwire_server.core import types

HTTP_ONLY = {"single_call", "prompt_only", "unlimited"}
FULL = {
    "chat": {
        "messages": [{"role": "ROLE_TOOL", "tool_calls": [{"name": "f"}]}],
        "tools": [{"name": "f"}],
        "tool_choice": {"mode": "TOOL_MODE_NONE"},
    },
    "sampling": {"logit_bias": {5: 0.5}},
    "stopping": {"sequences": ["a"]},
    "output": {"echo": False},
    "resume": {"token_ids": [1]},
    "constraint": {"choices": {"values": ["a"]}},
}


def assert_same_fields(message, converted):
    names = message.DESCRIPTOR.fields_by_name
    extra = HTTP_ONLY | {"tenant"} if isinstance(message, pb.GenerateRequest) else set()
    assert {field.name for field in fields(converted)} == set(names) | extra
    for field, value in message.ListFields():
        ours = getattr(converted, field.name)
        if hasattr(value, "DESCRIPTOR"):
            assert_same_fields(value, ours)
        elif field.message_type and isinstance(ours, tuple):
            assert_same_fields(value[0], ours[0])
        else:
            assert ours == (tuple(value) if isinstance(ours, tuple) else value)


@pytest.mark.parametrize(
    "message",
    [
        pb.GenerateRequest(**FULL),
        pb.GenerateRequest(tokens={"ids": [1, 2]}),
        pb.DetokenizeRequest(token_ids=[3]),
    ],
    ids=["chat", "tokens", "detokenize"],
)
def test_each_field_of_a_request_has_its_counterpart(message):
    assert_same_fields(message, decode(type(message), message.SerializeToString()))


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("Role", "ROLE_"), ("ToolMode", "TOOL_MODE_"), ("Truncation", "TRUNCATION_")],
)
def test_enums_have_the_protos_numbers(name, prefix):
    ours = {prefix + member.name: member.value for member in getattr(types, name)}
    assert ours == dict(getattr(pb, name).items())
