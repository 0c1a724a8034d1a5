"""What carries over when a stream is resumed, on exact texts, and which resumptions are refused."""

import base64
import re
from datetime import datetime

import pytest

from tests.support.reference import user
from tests.support.servers import refused, text_of, tokens_of
from tokenwire import FinishReason, TokenwireError
from tokenwire._requests import generate_request
from tokenwire_backends.interface import Bans
from tokenwire_server.preprocess import resume_token

END = 2


def held(start, token_ids=()):
    return {"resume_token": start.resume_token, "token_ids": token_ids}


def by_token(model, server, prompt, **options):
    """Return an answer with a message for each token, so that it can be cut anywhere."""
    model.runner.pause()
    call = server.stub.Generate(generate_request(prompt, options))
    chunks = []
    while not (chunks and chunks[-1].finish_reason):
        model.runner.allow_step()
        chunks.append(next(call))
    model.runner.resume()
    return chunks


@pytest.mark.parametrize(
    ("options", "text", "ending"),
    [
        ({}, "red 🦩𠮷 green grey blue", "EOS"),
        ({"stop": "n grey b"}, "red 🦩𠮷 gree", "STOP_SEQUENCE"),
        ({"stop": " green grey blues", "echo": True}, "Say:red 🦩𠮷 green grey blue", "EOS"),
        ({"stop": "re", "min_tokens": 2}, "red 🦩𠮷 g", "STOP_SEQUENCE"),
        ({"max_tokens": 3}, "red \ufffd", "MAX_TOKENS"),
    ],
    ids=["half a character", "held stop text", "echo", "min_tokens", "max_tokens"],
)
def test_a_cut_at_any_token_joins_to_the_whole_answer(scripted, options, text, ending):
    (first_model, first), (second_model, second) = scripted(), scripted()
    for model in (first_model, second_model):
        model.script("Say:", "red 🦩𠮷 green grey blue", END)
    whole = by_token(first_model, first, "Say:", **options)
    for cut in range(len(whole) + 1):
        head = whole[:cut]
        resumed = held(whole[0].start, tokens_of(head))
        rest = list(second.client.generate("Say:", resume=resumed, **options))
        assert text_of(head + rest) == text
        assert tokens_of(head + rest) == tokens_of(whole)
        assert FinishReason.Name(rest[-1].finish_reason) == f"FINISH_REASON_{ending}"
        assert rest[-1].usage.total_tokens == whole[-1].usage.total_tokens
        assert rest[0].start.resume_token == whole[0].start.resume_token


def test_the_first_replicas_settings_win_over_the_seconds(scripted):
    settings = {"default": ("max_tokens=6", "temperature=1"), "stop": ("zzz",)}
    _, first = scripted(settings=settings, context_length=64)
    _, second = scripted(settings={"default": ("max_tokens=2", 'sequences=["aaaa"]')})
    request = {"tokens": [300] * 100, "truncation": "keep_end"}
    start = next(first.client.generate(**request)).start
    rest = second.client.complete(**request, resume=held(start))
    assert (rest.text, rest.usage.prompt_tokens) == ("a" * 6, 64 - 6)
    assert rest.choices[0].start.seed == start.seed


def test_a_stream_keeps_the_models_defaults_that_it_began_with(scripted):
    _, first = scripted()
    _, second = scripted(stop_sequences=("aa",))
    start = first.client.complete("Go", max_tokens=4).choices[0].start
    assert second.client.complete("Go", max_tokens=4).text == ""
    assert second.client.complete("Go", max_tokens=4, resume=held(start)).text == "aaaa"


def test_the_templates_clock_is_pinned(scripted, monkeypatch):
    template = "{{ strftime_now('%Y-%m-%d %H:%M:%S') }} {{ messages[0].content }}"
    _, server = scripted(chat_template=template)
    request = {"messages": user("Hi"), "echo": True, "max_tokens": 1}
    [whole] = server.client.generate(**request)
    assert re.fullmatch(r"20\d\d-.* Hia", whole.text)

    class Later(datetime):
        now = staticmethod(lambda: datetime(2100, 1, 1))

    monkeypatch.setattr(resume_token, "datetime", Later)
    assert server.client.complete(**request).text == "2100-01-01 00:00:00 Hia"
    assert server.client.complete(**request, resume=held(whole.start)).text == whole.text


def test_a_hook_with_state_is_brought_up_to_date(scripted):
    model, server = scripted(settings={"extension": (f"{__name__}:Numbers",)})
    whole = by_token(model, server, "Go", max_tokens=3)
    rest = server.client.complete(
        "Go", max_tokens=3, resume=held(whole[0].start, whole[0].token_ids)
    )
    assert whole[0].text + rest.text == "1a2a3a"


class Numbers:
    count = 0

    def on_output(self, text, last):
        self.count += 1
        return f"{self.count}{text}"


def test_the_second_replicas_limits_still_hold(scripted):
    model, generous = scripted()
    start = next(generous.client.generate("Go", max_tokens=10)).start
    for limit, ending in [
        ({"settings": {"max_tokens": 4}}, FinishReason.FINISH_REASON_MAX_TOKENS),
        ({"context_length": 5}, FinishReason.FINISH_REASON_CONTEXT_FULL),
    ]:
        _, strict = scripted(**limit)
        rest = strict.client.complete("Go", max_tokens=10, resume=held(start, [model.filler] * 3))
        assert (rest.text, rest.finish_reason) == ("a", ending)
        with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
            strict.client.complete("Go", max_tokens=10, resume=held(start, [model.filler] * 4))


def test_what_does_not_match_is_refused(scripted):
    model, server = scripted()
    request = {"prompt": "Go", "max_tokens": 3, "logit_bias": {5: 1, 6: 1}}
    start = next(server.client.generate(**request)).start
    free = {"logit_bias": {6: 1, 5: 1}, "priority": 3, "request_id": "other"}
    assert server.client.complete(**request | free, resume=held(start)).text == "aaa"
    for change in ({"prompt": "Stop"}, {"max_tokens": 4}, {"seed": 1}, {"logit_bias": {5: 1}}):
        with refused("FAILED_PRECONDITION", "RESUME_MISMATCH", "resume"):
            server.client.complete(**request | change, resume=held(start))
    for other in ({"fingerprint": "other"}, {"settings": {"stop": ("aa",)}}):
        with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
            scripted(**other)[1].client.complete(**request, resume=held(start))
    for ids in ([-1], [10**6], [END, model.filler], [model.filler] * 4):
        with refused("INVALID_ARGUMENT", "INVALID_FIELD", "resume.token_ids"):
            server.client.complete(**request, resume=held(start, ids))
    for token in ("", "é", "AAAA", start.resume_token[:40]):
        with refused("INVALID_ARGUMENT", "INVALID_FIELD", "resume.resume_token"):
            server.client.complete(**request, resume={"resume_token": token})


@pytest.mark.parametrize(
    "other",
    [
        {"settings": {"extension": (f"{__name__}:Rewords",)}},
        {"settings": {"extension": (f"{__name__}:Retokenizes",)}},
        {"settings": {"extension": (f"{__name__}:Overfills",)}},
        {"end_ids": frozenset({END, 3})},
        {"bans": Bans(ids=frozenset({9}))},
        {"bans": Bans(sequences=((8, 9),))},
    ],
    ids=["text", "ids", "too long", "end ids", "suppressed token", "bad word"],
)
def test_a_replica_that_gives_the_model_something_else_takes_the_blame(scripted, other):
    template = "{{ messages[0].content }}"
    (_, first), (_, second) = (scripted(chat_template=template, **each) for each in ({}, other))
    for request, changed in [
        ({"prompt": "Go"}, {"prompt": "Go "}),
        ({"messages": user("Go")}, {"messages": user("Go ")}),
        ({"prompt": "Go"}, {"prompt": "Go", "temperature": 0}),
    ]:
        resume = held(first.client.complete(**request, max_tokens=1).choices[0].start)
        with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
            second.client.complete(**request, max_tokens=1, resume=resume)
        with pytest.raises(TokenwireError) as caught:
            second.client.complete(**changed, max_tokens=1, resume=resume)
        assert caught.value.reason in ("RESUME_MISMATCH", "PROMPT_TOO_LONG")


class Rewords:
    def on_input(self, text, role):
        return f"{text}!"


class Retokenizes:
    def on_tokens(self, ids):
        return [300, *ids]


class Overfills:
    def on_input(self, text, role):
        return text + " and" * 5000


def test_a_token_that_is_damaged_anywhere_is_refused_in_good_order(scripted):
    _, server = scripted(settings={"default": ("top_k=5",), "stop": ("zzz",)})
    request = {"prompt": "Go", "max_tokens": 3, "truncation": "keep_end"}
    data = base64.urlsafe_b64decode(next(server.client.generate(**request)).start.resume_token)
    for place in range(len(data)):
        for mask in (0x10, 0xFF):
            damaged = bytes(byte ^ mask * (index == place) for index, byte in enumerate(data))
            token = base64.urlsafe_b64encode(damaged).decode()
            with pytest.raises(TokenwireError) as caught:
                server.client.complete(**request, resume={"resume_token": token})
            assert caught.value.code.name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION")


def test_a_token_of_the_first_release_is_still_read(scripted):
    model, server = scripted()
    token = (
        "AfThognBMnkX0GxEgIRVGAdJaGvbn90AABBiLmsAAAAAABAA"
        "AAAAAAAKCQkAAAAAAAAAABICCAMaAKuSCXqsIbTB5dZwB1oGPSg="
    )
    resumed = {"resume_token": token, "token_ids": [model.filler]}
    answer = server.client.complete("Go", top_k=3, stop="z", logit_bias={5: 0.5}, resume=resumed)
    assert (answer.text, answer.usage.completion_tokens) == ("aa", 3)
