"""During an upgrade, today's server goes on exactly with a stream that the release began."""

import pytest

from tests.support.reference import user
from tests.support.servers import text_of, tokens_of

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


@pytest.mark.parametrize("asked", [{"prompt": STORY}, {"messages": user("Name three rivers.")}])
def test_a_stream_begun_on_llama_cpp_goes_on_on_our_kernels(real_servers, real_server, asked):
    (old, _), new = real_servers("llama-cpp"), real_server("gguf")
    options = asked | SAMPLED | {"suppress_eos": True, "max_tokens": LENGTH}
    whole = list(old.client.generate(**options))
    held = {"resume_token": whole[0].start.resume_token, "token_ids": tokens_of(whole)[:5]}
    assert tokens_of(new.client.generate(resume=held, **options)) == tokens_of(whole)[5:]
