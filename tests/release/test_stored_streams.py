"""Today's server reads each version of the resume token, in streams that releases really sent."""

import base64
import json

import pytest

from tests.release.releases import TODAY
from tests.release.streams import CASES, FOLDER, resumed, serving
from tests.support.servers import refused

# Each release has the newest version of the token that it issued.
VERSIONS = {"5e5f42b": 1, "38dd424": 2}


@pytest.fixture(scope="module", params=VERSIONS)
def streams(request):
    lines = (FOLDER / f"{request.param}.jsonl").read_text().splitlines()
    streams = {stream["case"]: stream for stream in map(json.loads, lines)}
    versions = {base64.urlsafe_b64decode(each["resume_token"])[0] for each in streams.values()}
    assert max(versions) == VERSIONS[request.param]
    return streams


@pytest.fixture(scope="module")
def client_of():
    with serving(TODAY) as start:
        yield start


@pytest.fixture
def resume(streams, client_of, pytestconfig):
    def rest(case, cut, **changes):
        server, request = CASES[case]
        if server == "smol" and pytestconfig.option.tiny:
            pytest.skip("this stream is SmolLM2's, which --tiny does not download")
        return resumed(client_of(server), request | changes, streams[case], cut)

    return rest


def last(count, items):
    return items[len(items) - count :]


@pytest.mark.parametrize("case", ["sampled", "chat", "call", "channels", "token ids"])
def test_a_stream_goes_on_from_any_token_as_its_release_would_have(streams, resume, case):
    stream = streams[case]
    message = stream["message"]
    for cut, (text, reasoning, calls) in enumerate(stream["unsent"]):
        rest = resume(case, cut)
        assert rest.token_ids == stream["token_ids"][cut:]
        assert rest.text == last(text, message["content"])
        assert rest.reasoning == last(reasoning, message.get("reasoning", ""))
        assert rest.message.get("tool_calls", []) == last(calls, message.get("tool_calls", []))
        assert rest.finish_reason == stream["finish_reason"]


def test_a_constrained_stream_goes_on_to_the_same_value(streams, resume):
    """Today's grammar also lets the model write whitespace after the value."""
    stream = streams["schema"]
    for cut, (text, _, _) in enumerate(stream["unsent"]):
        rest = resume("schema", cut)
        assert rest.text.rstrip() == last(text, stream["message"]["content"])
        assert rest.finish_reason == stream["finish_reason"]


def test_a_prompt_that_is_tokenized_otherwise_today_is_incompatible(resume):
    with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
        resume("retokenized", 2)


def test_another_prompt_may_be_the_releases_doing_unless_it_is_token_ids(resume):
    with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
        resume("call", 1, messages=[{"role": "user", "content": "Bye"}])
    with refused("FAILED_PRECONDITION", "RESUME_MISMATCH", "resume"):
        resume("token ids", 1, tokens=[65, 67])


def test_an_answer_that_todays_grammar_does_not_allow_is_incompatible(streams, client_of):
    (server, request), stream = CASES["unlisted key"], streams["unlisted key"]
    assert stream["message"]["content"] == '{"a":1,"b":2}'
    with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
        resumed(client_of(server), request, stream, 10)
