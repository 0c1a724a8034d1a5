"""During an upgrade, today's server goes on exactly with a stream that a release began."""

import pytest

from tests.support.real_templates import real_templates
from tests.support.reference import user
from tests.support.schemas import record
from tests.support.servers import text_of, tokens_of
from tokenwire import Completion

STORY = "Once upon a time"
LENGTH = 12
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 2, "presence_penalty": 1}
SAMPLED = {"temperature": 1.2, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 7, **PENALTIES}
REQUESTS = {
    "greedy": {"temperature": 0},
    "sampled": SAMPLED,
    # The bias makes the answer repeat itself, so that the penalties decide tokens.
    "repetitive": SAMPLED | {"logit_bias": {300: 30, 301: 29}},
}


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("backend", ["llama-cpp", "transformers"])
def test_the_joined_answer_is_the_unbroken_one_of_the_release(real_servers, backend, kind):
    old, new = (server.client for server in real_servers(backend))
    options = REQUESTS[kind] | {"suppress_eos": True, "max_tokens": LENGTH}
    whole = list(old.generate(STORY, **options))
    tokens, resume_token = tokens_of(whole), whole[0].start.resume_token
    assert len(tokens) == LENGTH
    for cut in (1, 7):
        held = {"resume_token": resume_token, "token_ids": tokens[:cut]}
        rest = list(new.generate(STORY, resume=held, **options))
        assert tokens[:cut] + tokens_of(rest) == tokens
        assert old.detokenize(tokens[:cut]) + text_of(rest) == text_of(whole)
        assert rest[-1].finish_reason == whole[-1].finish_reason
        assert rest[-1].usage.completion_tokens == LENGTH


def check_every_cut(old, new, step=1, **options):
    """The chunks up to each cut are those that the release had sent for those tokens."""
    whole = Completion.join(old.generate(messages=user("Hi"), **options))
    resume_token = whole.choices[0].start.resume_token
    for cut in range(1, len(whole.token_ids), step):
        held = {"resume_token": resume_token, "token_ids": whole.token_ids[:cut]}
        expected, rest = (
            Completion.join(each.generate(messages=user("Hi"), resume=held, **options))
            for each in (old, new)
        )
        assert (rest.message, rest.finish_reason) == (expected.message, expected.finish_reason)
    return whole


@pytest.mark.parametrize(
    ("template", "answer", "tools"),
    [
        (
            "Qwen-Qwen3-0.6B",
            '<think>\nA\n\nB\n</think>\n\nC\n\nD\n<tool_call>\n{"name": "f"}\n</tool_call>\nE',
            [{"name": "f"}],
        ),
        # The release knew neither of this template's formats, and so had another fingerprint.
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>A<|end|>", None),
    ],
    ids=["newlines", "new formats"],
)
def test_a_chat_goes_on_as_the_release_would_have_parsed_it(
    plugin_servers, tmp_path, template, answer, tools
):
    (tmp_path / "template").write_text(real_templates()[template])
    flags = ("--chat-template", tmp_path / "template", "--context-length", 2000)
    servers = plugin_servers("token-parrot", *flags, "--engine-arg", f"greeting={answer}")
    old, new = (server.client for server in servers)
    whole = check_every_cut(old, new, tools=tools, max_tokens=len(answer))
    assert whole.text == ("C\n\nD\nE" if tools else answer)


def test_a_long_call_that_the_release_had_held_back_arrives_whole(real_servers):
    old, new = (server.client for server in real_servers("llama-cpp"))
    tools = [{"name": "f", "parameters": record(a={"const": "understand " * 16})}]
    whole = check_every_cut(old, new, step=9, tools=tools, tool_choice="f", temperature=0)
    assert len(whole.tool_calls) == 1
