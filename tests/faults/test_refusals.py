"""Bad requests get the right status, reason and field."""

import math

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from tests.support.reference import user
from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerThread, refused
from tokenwire.v1 import generation_pb2 as pb

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ raise_exception('no such role') }}"
    "{% endif %}{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def server(byte_level):
    model = ScriptedModel(byte_level, context_length=2**14, chat_template=TEMPLATE)
    with ServerThread(model.backend) as server:
        yield server


def send(server, payload, method="Complete"):
    """Send raw bytes, and read the status, reason and field as a client in any language would."""
    with pytest.raises(grpc.RpcError) as caught:
        server.channel.unary_unary(f"/tokenwire.v1.GenerationService/{method}")(payload)
    trailers = dict(caught.value.trailing_metadata())
    status = status_pb2.Status.FromString(trailers["grpc-status-details-bin"])
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    assert status.details[0].Unpack(info)
    assert (info.reason, info.domain) == (trailers["tokenwire-error"], "tokenwire")
    assert (status.code, status.message) == (caught.value.code().value[0], caught.value.details())
    field = bad_request.field_violations[0].field if status.details[-1].Unpack(bad_request) else ""
    return caught.value.code().name, info.reason, field


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("sampling.temperature", {"temperature": -0.1}),
        ("sampling.top_p", {"top_p": 0}),
        ("sampling.top_p", {"top_p": 1.01}),
        ("sampling.top_k", {"top_k": -1}),
        ("sampling.min_p", {"min_p": math.nan}),
        ("sampling.repetition_penalty", {"repetition_penalty": 0}),
        ("sampling.frequency_penalty", {"frequency_penalty": -math.inf}),
        ("sampling.presence_penalty", {"presence_penalty": 1e300}),
        ("sampling.logit_bias[5]", {"logit_bias": {5: -math.inf}}),
        ("sampling.logit_bias", {"logit_bias": {-1: 1}}),
        ("stopping.max_tokens", {"max_tokens": 0}),
        ("stopping.min_tokens", {"min_tokens": 5, "max_tokens": 4}),
        ("stopping.sequences[1]", {"stop": ["a", ""]}),
        ("stopping.token_ids", {"stop_token_ids": [49152]}),
        ("output.min_chunk_tokens", {"min_chunk_tokens": -1}),
    ],
    ids=str,
)
def test_values_out_of_range(server, field, options):
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", field):
        server.client.complete("Hi", **options)


@pytest.mark.parametrize(
    ("field", "limit", "options_of_size"),
    [
        ("stopping.sequences", "stop_sequences", lambda n: {"stop": list(map(str, range(n)))}),
        ("stopping.sequences[0]", "stop_sequence_bytes", lambda n: {"stop": "x" * n}),
        ("stopping.token_ids", "stop_token_ids", lambda n: {"stop_token_ids": range(n)}),
        ("chat.messages", "messages", lambda n: {"messages": user("!") * n}),
    ],
)
def test_each_stated_limit_is_exact(server, field, limit, options_of_size):
    most = getattr(server.client.get_model().limits, limit)
    prompt = None if limit == "messages" else "Hi"
    assert server.client.complete(prompt, max_tokens=1, **options_of_size(most)).finish_reason
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", field):
        server.client.complete(prompt, **options_of_size(most + 1))


def test_the_other_limits(server):
    limits = server.client.get_model().limits
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "sampling.logit_bias"):
        server.client.complete(
            "Hi", logit_bias=dict.fromkeys(range(limits.logit_bias_entries + 1), 1)
        )
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "request_id"):
        server.client.complete("Hi", request_id="x" * 129)
    with refused("RESOURCE_EXHAUSTED", ""):
        server.client.complete("x" * limits.request_bytes)


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("input", {}),
        ("chat.messages", {"chat": {}}),
        ("chat.messages[0].role", {"chat": {"messages": [{"content": "Hi"}]}}),
        (
            "chat.add_generation_prompt",
            {
                "chat": {
                    "messages": [{"role": pb.ROLE_USER}],
                    "add_generation_prompt": True,
                    "continue_final_message": True,
                }
            },
        ),
    ],
)
def test_incomplete_requests(server, field, fields):
    payload = pb.GenerateRequest(**fields).SerializeToString()
    assert send(server, payload) == ("INVALID_ARGUMENT", "INVALID_FIELD", field)


def test_unknown_fields_and_values_at_any_depth(server):
    field_99 = b"\x98\x06\x01"

    def request():
        return pb.GenerateRequest(chat={"messages": [{"role": pb.ROLE_USER, "content": "Hi"}]})

    top, nested, listed, enum = (request() for _ in range(4))
    top.MergeFromString(field_99)
    nested.sampling.MergeFromString(field_99)
    listed.chat.messages[0].MergeFromString(field_99)
    enum.chat.messages[0].role = 77
    for message, field in [
        (top, "99"),
        (nested, "sampling.99"),
        (listed, "chat.messages[0].99"),
        (enum, "chat.messages[0].role"),
        (pb.GenerateRequest(prompt="Hi", truncation=9), "truncation"),
    ]:
        assert send(server, message.SerializeToString()) == (
            "UNIMPLEMENTED",
            "UNKNOWN_FIELD",
            field,
        )
    for method in ("Tokenize", "Detokenize", "GetModel"):
        assert send(server, field_99, method) == ("UNIMPLEMENTED", "UNKNOWN_FIELD", "99")


@pytest.mark.parametrize("payload", [b"\xff\xff", b"\x0a\x02\xc3\x28"], ids=["noise", "bad UTF-8"])
def test_malformed_bytes(server, payload):
    assert send(server, payload) == ("INVALID_ARGUMENT", "MALFORMED_REQUEST", "")


def test_another_model(server):
    assert server.client.tokenize("Hi", model="scripted").token_ids
    with refused("NOT_FOUND", "UNKNOWN_MODEL", "model"):
        server.client.complete("Hi", model="模型" * 50_000)
    with refused("NOT_FOUND", "UNKNOWN_MODEL", "model"):
        server.client.tokenize("Hi", model="other")


def test_detokenize_checks_its_ids(server):
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "token_ids"):
        server.client.detokenize([-1])


def test_a_conversation_that_the_template_refuses(server):
    with refused("INVALID_ARGUMENT", "TEMPLATE_REJECTED", "chat.messages") as caught:
        server.client.complete(messages=[{"role": "assistant", "content": "Hi"}])
    assert "no such role" in caught.value.message


@pytest.mark.parametrize("template", [None, "{% broken"])
def test_chat_on_a_model_with_no_usable_template(scripted, template):
    _, server = scripted(chat_template=template)
    assert "chat" not in server.client.get_model().capabilities
    with refused("FAILED_PRECONDITION", "NO_CHAT_TEMPLATE", "chat"):
        server.client.complete(messages=user("Hi"))
