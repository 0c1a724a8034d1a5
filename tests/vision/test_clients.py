"""Images over the three HTTP APIs, in the Python client and on the command line."""

import base64
import json

import pytest

from tests.support.http_client import CHAT, MESSAGES, RESPONSES, Call
from tests.support.pictures import asking, data_url, png
from tests.support.servers import run_command
from tokenwire.v1 import generation_pb2 as pb

IMAGE, QUESTION = png(0), "What is this?"
GREEDY_FLAGS = ("--temperature=0", "--max-tokens=6")


def image_part(path, url):
    if path == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        is_data = url.startswith("data:")
        return {"type": "image", "source": source if is_data else {"type": "url", "url": url}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def call(server, path, url):
    text = {"type": "input_text" if path == RESPONSES else "text", "text": QUESTION}
    messages = asking(image_part(path, url), text)
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return Call(server, path, dict(zip(names, (messages, 6), strict=True)) | {"temperature": 0})


@pytest.fixture(scope="module")
def server(served):
    return served("transformers")


@pytest.fixture(scope="module")
def answer_to(server):
    """`test_contract.py` checks these answers against the reference."""
    return lambda chat: server.client.complete(messages=chat, temperature=0, max_tokens=6).text


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_each_api_takes_a_data_url(server, answer_to, path):
    body = call(server, path, data_url(IMAGE)).json
    if path == CHAT:
        text = body["choices"][0]["message"]["content"]
    else:
        text = (body["output"][0] if path == RESPONSES else body)["content"][0]["text"]
    assert text == answer_to(asking(IMAGE, QUESTION))
    assert answer_to(asking(image_part(path, data_url(IMAGE)), QUESTION)) == text


def test_ollamas_images_come_before_the_text(server, answer_to):
    images = {"images": [base64.b64encode(IMAGE).decode()]}
    question, expected = {"role": "user", "content": QUESTION}, answer_to(asking(IMAGE, QUESTION))
    assert expected != answer_to([question])
    for fields in ({"messages": [question | images]}, {"messages": [question], **images}):
        body = Call(server, CHAT, fields | {"max_tokens": 6, "temperature": 0}).json
        assert body["choices"][0]["message"]["content"] == expected


@pytest.mark.parametrize(
    "encoded",
    [
        base64.encodebytes(IMAGE).replace(b"\n", b"\r\n"),
        base64.urlsafe_b64encode(IMAGE),
        base64.b64encode(IMAGE + b"\0").rstrip(b"="),
    ],
    ids=["wrapped", "url-safe", "unpadded"],
)
def test_base64_as_tools_write_it_under_a_wrong_type(server, answer_to, encoded):
    body = call(server, CHAT, f"DATA:image/jpeg;base64,{encoded.decode()}").json
    assert body["choices"][0]["message"]["content"] == answer_to(asking(IMAGE, QUESTION))


@pytest.mark.parametrize(
    ("path", "url", "field", "says"),
    [
        (CHAT, "http://127.0.0.1:1/a.png", "messages[0].content[0].image_url.url", "never fetched"),
        (RESPONSES, "file:///a.png", "input[0].content[0].image_url", "never fetched"),
        (MESSAGES, "http://127.0.0.1:1/a.png", "messages[0].content[0].source.type", "fetches no"),
        (CHAT, "data:image/png;base64,b'é'", "messages[0].content[0].image_url.url", "base64"),
        (CHAT, data_url(IMAGE[:90]), "messages[0].content[0].image_url.url", "is damaged"),
        (MESSAGES, data_url(b"text"), "messages[0].content[0].source.data", "is not a PNG"),
    ],
    ids=["url", "file", "source", "base64", "damaged", "no image"],
)
def test_a_refusal_names_the_apis_own_field(server, path, url, field, says):
    refusal = call(server, path, url)
    assert refusal.status == 400
    assert field in refusal.error["message"]
    assert says in refusal.error["message"]


def test_a_tools_image_in_anthropics_and_openais_forms(server):
    def counted(path, messages):
        name = "input" if path == RESPONSES else "messages"
        limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 1}
        return Call(server, path, {name: messages, **limit}).json["usage"]["input_tokens"]

    used = {"type": "tool_use", "id": "1", "name": "shoot", "input": {}}
    shot = {"type": "tool_result", "tool_use_id": "1"}
    shot["content"] = [image_part(MESSAGES, data_url(IMAGE))]
    anthropic = [{"role": "assistant", "content": [used]}, *asking(shot)]
    called = {"type": "function_call", "call_id": "1", "name": "shoot", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1"}
    output["output"] = [image_part(RESPONSES, data_url(IMAGE))]
    own = [
        {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "shoot"}]},
        {"role": "tool", "tool_call_id": "1", "content": [IMAGE]},
    ]
    expected = len(server.client.tokenize(messages=own).token_ids)
    assert counted(RESPONSES, [called, output]) == expected > 48
    assert counted(MESSAGES, anthropic) <= expected  # It counts cached tokens apart.


def test_text_parts_are_lines(server):
    parts = [{"text": "One"}, {"text": "two"}]
    request = pb.GenerateRequest(chat={"messages": [{"role": "ROLE_USER", "parts": parts}]})
    request.output.echo, request.stopping.max_tokens = True, 1
    assert "user\nOne\ntwo<|im_end|>" in server.stub.Complete(request).choices[0].text


def test_the_client_fetches_nothing(server):
    with pytest.raises(ValueError, match="never fetched"):
        server.client.tokenize(messages=asking(image_part(CHAT, "http://127.0.0.1:1/a.png")))


def test_generate_on_the_command_line(server, answer_to, tmp_path):
    (first := tmp_path / "a photo.png").write_bytes(IMAGE)
    (second := tmp_path / "b.png").write_bytes(png(1))
    command = ("generate", "--target", server.target, *GREEDY_FLAGS, "--image", first)
    result = run_command(*command, "--image", second, QUESTION)
    assert result.stdout == answer_to(asking(IMAGE, png(1), QUESTION)) + "\n"

    (history := tmp_path / "chat.json").write_text(json.dumps(asking("Hello")))
    result = run_command(*command, "--messages", history, QUESTION)
    assert result.stdout == answer_to(asking("Hello") + asking(IMAGE, QUESTION)) + "\n"
    for wrong, says in ((tmp_path / "none.png", "No such file"), (history, "is not a PNG")):
        result = run_command(*command[:-1], wrong, QUESTION)
        assert result.returncode
        assert says in result.stderr


def test_chat_on_the_command_line(server, answer_to, tmp_path):
    (first := tmp_path / "a.png").write_bytes(IMAGE)
    (second := tmp_path / "my photo.png").write_bytes(png(1))
    typed = f"{QUESTION}\n/image missing.png\n/image '{second}'\nAnd this?\n"
    result = run_command(
        "chat", "--target", server.target, *GREEDY_FLAGS, "--image", first, stdin=typed
    )
    chat = asking(IMAGE, QUESTION)
    chat += [{"role": "assistant", "content": answer_to(chat)}, *asking(png(1), "And this?")]
    assert result.stdout == f"{chat[1]['content']}\n{answer_to(chat)}\n"
    assert "missing.png" in result.stderr
