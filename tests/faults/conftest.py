"""A scripted model behind a real chat template, or shared by two tenants."""

from contextlib import ExitStack

import pytest

from tests.support.families import END, PROMPT_OPTIONS
from tests.support.real_templates import marker_tokenizers, real_templates
from tests.support.reference import user
from tests.support.shared_server import Shared
from tests.support.tenants import clients_of, write_tenants
from tokenwire import Completion
from tools.ports import free_port

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")


@pytest.fixture(scope="module")
def tokenizers(tokenizer_folder, byte_level):
    return marker_tokenizers(tokenizer_folder, byte_level, MARKERS)


@pytest.fixture(params=["spelled", "added", "special"])
def markers(request):
    """Give each form of a marker in a vocabulary: spelled out, a plain token or a special token."""
    return request.param


@pytest.fixture
def serve(scripted, tokenizers):
    """Give `ask(answer, **options)`, with the model scripted to give that answer."""

    def start(template, markers="spelled", **settings):
        source = real_templates()[template]
        model, server = scripted(tokenizers(markers), settings, chat_template=source)

        def ask(answer, messages=None, **options):
            messages = messages or user("Hi")
            shown = {name: options.get(name) for name in PROMPT_OPTIONS}
            model.script(server.client.tokenize(messages=messages, **shown).text, answer, END)
            options = {"messages": messages, "max_tokens": 200} | options
            return Completion.join(server.client.generate(**options))

        ask.client, ask.model = server.client, model
        return ask

    return start


@pytest.fixture
def shared(scripted, tmp_path):
    with ExitStack() as stack:

        def start(a=None, b=None, settings=None, **options):
            http, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
            file = write_tenants(tmp_path / "tenants.toml", a=a or {}, b=b or {})
            given = {"tenants": file, "http_listen": (http,), "metrics_listen": metrics}
            model, server = scripted(settings=given | (settings or {}), **options)
            return Shared(model, server, stack.enter_context(clients_of(server)), metrics)

        yield start
