"""What a chat with images promises on every engine."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.engines import documented_capabilities
from tests.support.pictures import asking, noise, png, saved
from tests.support.reference import user
from tests.support.servers import refused, tokens_of
from tests.support.vision_reference import assert_own_answer
from tests.vision.conftest import GREEDY

QUESTION = "What is this?"
SCHEMA = {"properties": {"kind": {"enum": ["map", "flag"]}}, "required": ["kind"]}
TOOL = {"name": "label", "parameters": SCHEMA | {"additionalProperties": False}}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("backend", metafunc.config.engines.names, scope="session")


@pytest.fixture
def server(served, backend):
    return served(backend)


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def reference(tiny, backend):
    return tiny("idefics3", backend)[1]


def test_the_model_reports_the_capability_and_the_limits(client, backend):
    model = client.get_model()
    assert "images" in {*model.capabilities} & documented_capabilities(backend)
    limits = model.limits
    assert (limits.images, limits.image_bytes, limits.image_pixels) == (32, 7 * 2**20, 2**26)


def test_images_of_one_size_get_their_own_answers_in_one_batch(client, reference):
    chats = [asking(png(seed), QUESTION) for seed in range(3)]
    chats += [asking("This ", png(0), " or ", png(1, (40, 128)), "?"), user(QUESTION)]
    with ThreadPoolExecutor(len(chats)) as pool:
        answers = list(pool.map(lambda chat: client.complete(messages=chat, **GREEDY), chats))
    for chat, answer in zip(chats, answers, strict=True):
        assert_own_answer(reference, chat, answer)
    assert len({answer.logprobs[0].logprob for answer in answers}) == len(chats)


def test_tokenize_and_usage_count_the_tokens_of_transformers(client, tiny):
    chat = asking("Look: ", png(0, (128, 64)), "\n", png(1, (128, 128)), " Well?")
    expected, tokenized = tiny("idefics3")[1], client.tokenize(messages=chat)
    assert list(tokenized.token_ids) == expected.ids(chat)
    assert tokenized.text == expected.tokenizer.decode(tokenized.token_ids)
    assert client.complete(messages=chat, max_tokens=1).usage.prompt_tokens == len(
        expected.ids(chat)
    )


def test_a_second_question_finds_the_image_cached_and_another_image_does_not(server, reference):
    def ask(*parts, **options):
        answer = server.client.complete(messages=asking(*parts), **GREEDY, **options)
        assert_own_answer(reference, asking(*parts), answer)
        return answer.usage.cached_tokens

    # vLLM shares whole blocks of 128 tokens on a CPU.
    image, other, more = png(10, (128, 128)), png(11, (128, 128)), "and so on " * 20
    assert ask(image, more) < 8
    assert ask(image, f"{more} And now?") >= 128
    assert ask(other, more) < 8
    ask("Elsewhere ", image)
    assert ask(image, more, cache_salt="another tenant") == 0


def test_a_stream_resumes_only_with_the_same_image(client, reference):
    chat = asking(png(0), QUESTION)
    whole = client.complete(messages=chat, **GREEDY)
    assert_own_answer(reference, chat, whole)
    held = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids[:2]}
    assert tokens_of(client.generate(messages=chat, resume=held, **GREEDY)) == whole.token_ids[2:]
    with refused("FAILED_PRECONDITION", "RESUME_MISMATCH"):
        list(client.generate(messages=asking(png(1), QUESTION), resume=held, **GREEDY))


def test_truncation_drops_a_turn_with_its_image(client, reference):
    old = [*asking(png(0), "word " * 960), {"role": "assistant", "content": "A map."}]
    last = asking(png(1), QUESTION)
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
        client.complete(messages=old + last, **GREEDY)
    answer = client.complete(messages=old + last, truncation="keep_end", **GREEDY)
    assert_own_answer(reference, last, answer)
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
        client.complete(messages=asking(*[png(1)] * 32), truncation="keep_end", **GREEDY)


def test_constraints_tools_and_choices(client):
    ask = partial(client.complete, messages=asking(png(0), QUESTION), temperature=0)
    assert ask(choices=["a map", "a flag"]).text in ("a map", "a flag")
    [call] = ask(tools=[TOOL], tool_choice="label", max_tokens=99).tool_calls[:1]
    assert json.loads(call.arguments)["kind"] in ("map", "flag")
    first, second = ask(n=2, max_tokens=4).choices
    assert first.token_ids == second.token_ids


def test_a_tools_result_may_be_an_image(client):
    def first_logprob(image):
        called = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "label"}]}
        result = {"role": "tool", "tool_call_id": "1", "content": ["Here: ", image]}
        chat = [*user(QUESTION), called, result]
        return client.complete(messages=chat, tools=[TOOL], **GREEDY).logprobs[0].logprob

    assert first_logprob(png(0)) != first_logprob(png(1))


def test_candidates_are_scored_after_an_image(client, reference, tiny):
    chat, words = asking(png(0), QUESTION), ["cat", "a small dog"]
    for word, score in zip(
        words, client.score(messages=chat, candidates=words).scores, strict=True
    ):
        ids = tiny("idefics3")[1].tokenizer.encode(word, add_special_tokens=False)
        expected = reference.logprobs(chat, ids)[range(len(ids)), ids].sum()
        assert score.logprob == pytest.approx(expected, abs=1e-3)


def test_a_damaged_image_fails_its_own_request_alone(client, reference):
    whole, chat = png(20, (300, 200)), asking(png(21), QUESTION)
    damaged = asking("Look", whole[: len(whole) // 2])
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(client.complete, messages=chat, **GREEDY)
        for data in (damaged, asking("Look", saved(noise(0, (300, 200)), "JPEG")[:-600])):
            with refused("INVALID_ARGUMENT", "INVALID_FIELD", "chat.messages[0].parts[1].image"):
                client.complete(messages=data, **GREEDY)
    assert_own_answer(reference, chat, beside.result())


def test_a_text_that_spells_an_images_token_stays_text(client):
    plain, spelled = (client.tokenize(messages=asking(png(0), text)) for text in ("a", "<image>"))
    token = max(plain.token_ids, key=list(plain.token_ids).count)
    assert list(spelled.token_ids).count(token) == list(plain.token_ids).count(token)
    with refused("INVALID_ARGUMENT", "TEMPLATE_REJECTED") as caught:
        client.tokenize(messages=asking(png(0), "<image>"), allow_special_tokens=True)
    assert "marks an image" in caught.value.message


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (60, 1), (3, 90)])
def test_a_tiny_or_thin_image(client, size):
    assert client.complete(messages=asking(png(0, size)), max_tokens=1).usage.prompt_tokens > 16
