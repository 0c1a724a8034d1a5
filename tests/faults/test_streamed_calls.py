"""Tool calls whose arguments stream as they are written."""

import json

from tests.support.families import CALL, QWEN, TOOLS, calls_of
from tests.support.reference import user
from tests.support.schemas import record
from tests.support.servers import refused, tokens_of
from tokenwire import Completion


def call_deltas(ask, answer, **options):
    ask(answer, **options)
    chunks = list(ask.client.generate(messages=user("Hi"), **{"max_tokens": 400} | options))
    return [delta for chunk in chunks for delta in chunk.tool_calls], Completion.join(chunks)


def test_arguments_stream_if_the_caller_asks_or_a_grammar_guarantees_a_long_call(serve):
    ask, tools = serve(QWEN, "added"), [{"name": "say", "parameters": record(a={"type": "string"})}]
    for words, options, streams in [
        (60, {}, False),
        (60, {"stream_tool_calls": True}, True),
        (60, {"tool_choice": "say"}, True),
        (60, {"tool_choice": "say", "stream_tool_calls": False}, False),
        (9, {"tool_choice": "say"}, False),
    ]:
        arguments = json.dumps({"a": " word" * words})
        call = f'<tool_call>\n{{"name": "say", "arguments": {arguments}}}\n</tool_call>'
        deltas, answer = call_deltas(ask, call, tools=tools, **options)
        assert calls_of(answer) == [("say", arguments)]
        assert len(deltas) > 20 if streams else len(deltas) == 1
        assert [bool(delta.id and delta.name) for delta in deltas].count(True) == 1


def test_a_streamed_call_that_is_cut_is_withdrawn_and_comes_back_as_text(serve):
    ask, options = serve(QWEN, "added"), {"tools": TOOLS, "max_tokens": 15}
    deltas, answer = call_deltas(ask, CALL, stream_tool_calls=True, **options)
    assert (deltas[0].name, deltas[-1].withdrawn) == ("add", True)
    whole = ask.client.complete(messages=user("Hi"), stream_tool_calls=True, **options)
    assert answer.message == whole.message == ask(CALL, **options).message
    assert CALL.startswith(answer.text)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "chat.messages[0].tool_calls[0]"):
        ask("", [{"role": "assistant", "tool_calls": [{"name": "add", "withdrawn": True}]}])


def test_a_streamed_call_resumes_after_any_message(serve):
    ask, options = serve(QWEN, "added"), {"tools": TOOLS, "stream_tool_calls": True}
    ask(f"<think>\nHm\n</think>\n\nOn it.\n\nNow.\n{CALL}", **options)
    chunks = list(ask.client.generate(messages=user("Hi"), **options))
    for cut in range(1, len(chunks)):
        held = {"resume_token": chunks[0].start.resume_token, "token_ids": tokens_of(chunks[:cut])}
        rest = ask.client.generate(messages=user("Hi"), resume=held, **options)
        assert Completion.join([*chunks[:cut], *rest]).message == Completion.join(chunks).message
    assert calls_of(Completion.join(chunks)) == [("add", '{"a": 1}')]
