"""Servers with an HTTP port, and the vendors' own SDKs to call them."""

import anthropic
import openai
import pytest
from transformers import AutoTokenizer

from tests.support.families import QWEN, Speaker
from tests.support.real_templates import real_templates, with_markers
from tests.support.servers import TIMEOUT
from tools.ports import free_port

_SDK_OPTIONS = {"api_key": "unused", "max_retries": 0, "timeout": TIMEOUT}


def openai_client(server, kind=openai.OpenAI, *, strict=True, **options):
    options = {**_SDK_OPTIONS, "_strict_response_validation": strict, **options}
    return kind(base_url=f"{server.url}/v1", **options)


def anthropic_client(server, **options):
    options = {**_SDK_OPTIONS, "_strict_response_validation": True, **options}
    return anthropic.Anthropic(base_url=server.url, **options)


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def serve(scripted):
    """Give a scripted model behind Qwen3's template, and its server."""

    def start(settings=None, **options):
        settings = {"http_listen": (f"127.0.0.1:{free_port()}",), **(settings or {})}
        options.setdefault("chat_template", real_templates()[QWEN])
        return scripted(settings=settings, **options)

    return start


@pytest.fixture
def socket_address(socket_path):
    """A Unix socket holds far fewer unread bytes than TCP on loopback does."""
    return f"unix:{socket_path}"


@pytest.fixture(scope="session")
def rendered(tokenizer_folder):
    """Give the prompt that plain transformers makes of a chat with Qwen3's template."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)

    def render(messages, **options):
        options.setdefault("add_generation_prompt", "continue_final_message" not in options)
        source = real_templates()[QWEN]
        return tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, **options
        )

    return render


@pytest.fixture(scope="session")
def qwen_tokenizer(tokenizer_folder):
    markers = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    return with_markers(tokenizer_folder, markers, special=False)


class Qwen(Speaker):
    """It answers each request with `text`, and shows what the engine was last asked."""

    def __init__(self, model, server):
        super().__init__(model, server)
        self.server, self.url, self.text = server, server.url, "Hello."
        self.openai, self.anthropic = openai_client(server), anthropic_client(server)

    @property
    def job(self):
        return self.model.backend.last_job

    @property
    def prompt(self):
        return b"".join(self._pieces[token] for token in self.job.prompt_ids).decode()

    @property
    def _prompt_length(self):
        return len(self.job.prompt_ids)


@pytest.fixture
def qwen(serve, qwen_tokenizer):
    speaker = Qwen(*serve(tokenizer=qwen_tokenizer))
    with speaker.openai, speaker.anthropic:
        yield speaker


@pytest.fixture(scope="session")
def smol(real_server, engines):
    """Give a real server with a real model."""
    return real_server(engines.names[0])
