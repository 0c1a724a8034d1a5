"""`/v1/completions`, and the routes for tokens and models."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import openai
import pytest

from tests.http.conftest import anthropic_client, openai_client
from tests.support.http_client import COMPLETIONS, Call
from tests.support.reference import user
from tests.support.servers import TIMEOUT

# OpenAI's SDK warns that this API is deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def texts_of(answer):
    return [(choice.index, choice.text) for choice in answer.choices]


def test_each_form_of_prompt(serve, reference_tokenizer):
    model, server = serve()
    for word in ("red", "green"):
        model.script(f"Say {word}:", word, 2)
    texts = ["Say red:", "Say green:"]
    ids = list(map(reference_tokenizer.ids, texts))
    create = openai_client(server).completions.create
    for prompt in (texts[0], ids[0], texts[:1]):
        assert texts_of(create(model="scripted", prompt=prompt)) == [(0, "red")]
    for prompts in (texts, ids):
        answer = create(model="scripted", prompt=prompts, n=2)
        assert texts_of(answer) == [*enumerate(["red", "red", "green", "green"])]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (6, 8)
    [default] = create(model="scripted", prompt="Go").choices
    assert (default.text, default.finish_reason) == ("a" * 16, "length")


def test_a_list_streams_each_choice_under_its_index(serve):
    model, server = serve()
    model.script("B", "one two", 2)
    # The SDK's type of a chunk does not allow the null `finish_reason` that OpenAI itself sends.
    create = openai_client(server, strict=False).completions.create
    texts, endings = ["", ""], {}
    for chunk in create(model="scripted", prompt=["A", "B"], max_tokens=5, stream=True):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        endings[choice.index] = choice.finish_reason
    assert (texts, endings) == (["aaaaa", "one two"], {0: "length", 1: "stop"})


def test_a_long_list_neither_overflows_the_queue_nor_fills_it(serve):
    model, server = serve({"max_queue": 1}, slots=2)
    model.runner.pause()
    with ThreadPoolExecutor(1) as pool:
        listed = Call(server, COMPLETIONS, {"prompt": ["Go"] * 40, "max_tokens": 1})
        server.wait_for_load(running=2)
        other = pool.submit(server.client.complete, "Other", max_tokens=1)
        server.wait_for_load(running=2, waiting=1)
        model.runner.resume()
        assert other.result().text == "a"
    assert [choice["text"] for choice in listed.json["choices"]] == ["a"] * 40


def test_a_list_that_has_begun_is_not_refused_by_a_full_queue(serve):
    model, server = serve({"max_queue": 0}, slots=2, context_length=2**20)
    endless = Call(server, COMPLETIONS, {"prompt": "Go", "max_tokens": 10**6})
    server.wait_for_load(running=1)
    listed = Call(server, COMPLETIONS, {"prompt": ["Go"] * 5, "max_tokens": 1})
    assert [choice["text"] for choice in listed.json["choices"]] == ["a"] * 5
    assert model.backend.open_jobs == 1
    endless.close()


def test_a_drain_finishes_a_list_that_has_begun_and_refuses_one_that_waits(serve):
    model, server = serve(slots=2)
    model.runner.pause()
    begun = Call(server, COMPLETIONS, {"prompt": ["Go"] * 24, "max_tokens": 2})
    server.wait_for_load(running=2)
    waiting = Call(server, COMPLETIONS, {"prompt": ["Go"] * 3})
    server.wait_for_load(running=2, waiting=2)
    server.signal()
    assert waiting.status == 503
    model.runner.resume()
    assert [choice["text"] for choice in begun.json["choices"]] == ["aa"] * 24
    assert server.exit_status.result(TIMEOUT) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": ["Go"] * 2048, "n": 5}, "has 10240 choices in all; the limit is 8192"),
        ({"prompt": [[7] * 4000] * 300}, "tokens or more; the limit is 1048576"),
    ],
    ids=["choices", "tokens"],
)
def test_a_list_has_limits_as_a_whole(serve, body, message):
    _, server = serve()
    call = Call(server, COMPLETIONS, body)
    assert (call.status, call.error["param"]) == (400, "prompt")
    assert call.error["message"].endswith(message)


@pytest.mark.parametrize("bad", [[6, 10**6], [6] * 5000], ids=["unknown-id", "too-long"])
def test_a_bad_last_prompt_is_named_before_any_is_generated(serve, bad):
    model, server = serve()
    call = Call(server, COMPLETIONS, {"prompt": [*[[5]] * 23, bad]})
    assert (call.status, call.error["param"]) == (400, "prompt[23]")
    assert not model.runner.batches


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_prompts_logprobs_first(serve, reference_tokenizer, max_tokens):
    model, server = serve()
    model.script("The", " sky is green")
    pieces = ["The", " sky", " is", " blue", "a"][: 4 + max_tokens]
    body = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "n": 2}
    for prompt in ("The sky is blue", reference_tokenizer.ids("The sky is blue")):
        answer = Call(server, COMPLETIONS, body | {"prompt": prompt}).json
        assert answer["usage"]["completion_tokens"] == 2 * max_tokens
        for choice in answer["choices"]:
            scores = choice["logprobs"]
            assert (choice["text"], scores["tokens"]) == ("".join(pieces), pieces)
            assert scores["text_offset"] == [0, *accumulate(map(len, pieces[:-1]))]
            # The scripted token has a logit of 50, and all others have 0.
            assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
            assert scores["token_logprobs"][1:4] == pytest.approx([0, 0, -50], abs=1e-3)
            assert scores["top_logprobs"][3] == pytest.approx({" green": 0, " blue": -50}, abs=1e-3)


def test_offsets_skip_what_the_tokenizer_added(serve, sentence_piece):
    _, server = serve(tokenizer=sentence_piece)
    body = {"prompt": "a a", "echo": True, "logprobs": 0, "max_tokens": 1}
    [choice] = Call(server, COMPLETIONS, body).json["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a a a", [0, 0, 1, 3])


def test_tokenize_and_detokenize(serve, reference_tokenizer, rendered):
    _, server = serve()
    text = "Grüße <|im_end|>"
    ids = reference_tokenizer.ids(text)
    answer = Call(server, "/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, len(ids), 4096)
    assert answer["token_strs"][-1] == "<|im_end|>"
    assert Call(server, "/detokenize", {"tokens": ids}).json == {"prompt": text}
    chat = Call(server, "/tokenize", {"messages": user("Hi")}).json
    assert chat["tokens"] == reference_tokenizer.ids(rendered(user("Hi")))
    assert Call(server, "/detokenize", {"tokens": [-1]}).error["param"] == "tokens"
    info = Call(server, "/tokenizer_info").json
    assert info["eos_token"] == reference_tokenizer.tokenizer.eos_token


def test_both_sdks_list_the_model(serve):
    _, server = serve({"served_name": "org/model"})
    for models in (openai_client(server).models, anthropic_client(server).models):
        assert [model.id for model in models.list()] == ["org/model"]
        assert models.retrieve("org/model").max_model_len == 4096
    with pytest.raises(openai.NotFoundError, match="org/model") as caught:
        openai_client(server).models.retrieve("gpt-4")
    assert caught.value.code == "model_not_found"
