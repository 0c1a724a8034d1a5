"""A plug-in backend that a release serves through its entry point is served today too."""

import ast
import json
from pathlib import Path

import pytest

from tests.release.releases import PROGRAMS, TODAY
from tests.support.servers import eventually, refused
from tokenwire import Completion, FinishReason

CHAT = [{"role": "user", "content": "cracker"}]


@pytest.fixture
def clients(plugin_servers):
    return [server.client for server in plugin_servers("token-parrot")]


def summary(answer):
    (choice,) = answer.choices
    return answer.text, answer.token_ids, answer.finish_reason, answer.usage, list(choice.logprobs)


def test_the_plugin_imports_only_the_top_of_the_package():
    nodes = list(ast.walk(ast.parse((PROGRAMS / "parrot.py").read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert modules == {"tokenwire_backends"}


def test_each_server_loads_it_with_its_own_code_and_the_options(release, clients):
    for source, client in zip((release, TODAY), clients, strict=True):
        model = client.get_model()
        assert Path(model.revision).is_relative_to(source.root)
        assert (model.backend, model.context_length) == ("token-parrot", 200)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"prompt": "crâcker"}, "Hi: crâcker"),
        ({"messages": CHAT}, "Hi: [cracker]"),
        ({"prompt": "cracker", "stop": "ck"}, "Hi: cra"),
        ({"prompt": "cracker", "max_tokens": 2, "logprobs": 1}, "Hi"),
        ({"prompt": "cracker", "regex": "[A-Z][0-9]=.[a-z]{3}"}, "H0= cra"),
        ({"prompt": "cracker", "choices": ["Bye", "Hello"]}, "Hello"),
    ],
    ids=["prompt", "chat", "stop", "logprobs", "regex", "choices"],
)
def test_its_answers_are_the_same(clients, options, text):
    old, new = (Completion.join(client.generate(**options)) for client in clients)
    assert old.text == text
    assert summary(new) == summary(old)


def test_its_constrained_answer_is_resumed_from_the_release(clients):
    old, new = clients
    options = {"prompt": "cracker", "regex": "[a-z]{3}[0-9]{3}"}
    whole = old.complete(**options)
    held = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids[:2]}
    rest = new.complete(resume=held, **options)
    assert rest.token_ids == whole.token_ids[2:]
    assert rest.finish_reason == FinishReason.FINISH_REASON_EOS


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "seed": 0, "top_k": 3, "logit_bias": {9: -1, 2: 0.5}},
        {"stop": ["zz", "é"], "stop_token_ids": [1], "min_tokens": 0, "suppress_eos": False},
        {"echo": True, "logprobs": 0, "min_chunk_tokens": 2, "keep_special_tokens": False},
        {"truncation": "keep_end", "add_bos": False, "n": 1, "cache_salt": "tenant"},
        {"choices": ["Hi: there", ""]},
        {"messages": CHAT, "tool_choice": "auto"},
        {"messages": CHAT, "tool_choice": "none", "priority": 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_today_derives_the_releases_resume_token_from_any_field(clients, options):
    """A server accepts a token only if it derives that same one from the request."""
    options = options if "messages" in options else options | {"prompt": "cracker"}
    old, new = clients
    whole = old.complete(**options)
    held = {"resume_token": whole.choices[0].start.resume_token}
    assert new.complete(resume=held, **options).token_ids == whole.token_ids


def test_today_derives_the_releases_resume_token_from_a_schema(clients):
    """Today's grammar lets the model write whitespace too, so only the value is the same."""
    (old, new), options = clients, {"prompt": "cracker", "json_schema": {"const": "text"}}
    held = {"resume_token": old.complete(**options).choices[0].start.resume_token}
    assert json.loads(new.complete(resume=held, **options).text) == "text"


def test_the_release_sends_a_stream_of_today_on_to_another_replica(clients):
    old, new = clients
    held = {"resume_token": new.complete("cracker").choices[0].start.resume_token}
    with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
        old.complete("cracker", resume=held)


def test_its_errors_keep_their_reasons(clients):
    for client in clients:
        with refused("INTERNAL", "JOB_FAILED"):
            client.complete("fail")
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "sampling.top_k"):
            client.complete("cracker", top_k=257)


def test_a_plugin_that_gives_text_answers_the_same(plugin_servers):
    old, new = (
        server.client.complete(messages=CHAT, temperature=0.5, max_tokens=9)
        for server in plugin_servers("text-parrot")
    )
    assert old.text == "Hi: [cracker] user [('max_tokens', 9), ('temperature', 0.5)]"
    assert summary(new) == summary(old)


def test_an_output_hook_may_start_tasks(plugin_servers):
    for server in plugin_servers("token-parrot", "--extension=audit:audit"):
        assert server.client.complete("cracker").text == "Hi: cracker"
        eventually(lambda client=server.client: client.tokenize("report").text == "Hi: cracker")
