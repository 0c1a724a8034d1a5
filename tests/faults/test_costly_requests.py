"""A request that is huge, abandoned or held up by a hook takes bounded work, and only its own."""

import asyncio
import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.reference import user
from tests.support.servers import TIMEOUT, eventually, refused, text_of
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends.loading.host import usable_threads
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_server.core import limits
from tokenwire_server.preprocess import hook_threads

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
MEGABYTE = 2**20


class Watched:
    """A tokenizer that notes the length of each text, and holds long ones while `open` is clear."""

    def __init__(self, tokenizer):
        self.vocabulary, self.encode_plain = tokenizer.vocabulary, tokenizer.encode_plain
        self._encode, self.lengths = tokenizer.encode, []
        self.holding, self.open = threading.Event(), threading.Event()
        self.open.set()

    def encode(self, text):
        self.lengths.append(len(text))
        if len(text) > 5000 and not self.open.is_set():
            self.holding.set()
            assert self.open.wait(TIMEOUT)
        return self._encode(text)


@pytest.fixture(scope="module")
def watched(byte_level):
    return Watched(byte_level)


@pytest.fixture
def served(scripted, watched):
    model, server = scripted(watched, chat_template=CHATML, context_length=512)
    watched.lengths.clear()
    watched.holding.clear()
    yield model, server
    watched.open.set()


def was_cancelled(server):
    labels = {"method": "Generate", "status": "CANCELLED", "reason": "", "finish_reason": ""}
    registry = server.server.telemetry.metrics.registry
    return registry.get_sample_value("tokenwire_requests_total", labels)


def test_abandoned_and_refused_requests_leave_no_memory_and_no_work(served, watched):
    _, server = served
    watched.open.clear()
    request = pb.GenerateRequest(prompt="word " * MEGABYTE, truncation="TRUNCATION_KEEP_END")
    first = server.stub.Generate(request)
    assert watched.holding.wait(TIMEOUT)
    gc.disable()  # The server collects too seldom for a reference cycle to be harmless.
    tracemalloc.start()
    try:
        for _ in range(10):
            with refused("DEADLINE_EXCEEDED", ""):
                server.client.complete(request.prompt, truncation="keep_end", timeout=0.1)
        first.cancel()
        eventually(lambda: was_cancelled(server))
        watched.open.set()
        for _ in range(10):
            with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
                server.client.complete(request.prompt)
        by_server = [
            tracemalloc.Filter(True, "*/tokenwire_server/*"),
            tracemalloc.Filter(True, "*/asyncio/*"),
        ]

        def held():
            return sum(
                each.size for each in tracemalloc.take_snapshot().filter_traces(by_server).traces
            )

        eventually(lambda: held() < 3 * len(request.prompt), timeout=10)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(watched.lengths) < MEGABYTE


@pytest.mark.parametrize("kind", ["prompt", "chat"])
def test_truncation_tokenizes_little_of_what_it_drops(served, watched, reference_tokenizer, kind):
    model, server = served
    last = "The end is here."
    if kind == "prompt":
        options = {"prompt": "word " * (7 * MEGABYTE // 5) + last}
        tokens = 7 * MEGABYTE // 5
    else:
        options = {"messages": user("word " * 170) * 8191 + user(last)}
        tokens = 8191 * len(
            reference_tokenizer.ids(f"<|im_start|>user\n{'word ' * 170}<|im_end|>\n")
        )
    [answer] = server.client.complete(truncation="keep_end", max_tokens=1, **options).choices
    computed = [token for batch in model.runner.batches for token in batch[0].token_ids]
    assert last in reference_tokenizer.text(computed)
    assert len(computed) > 300
    assert answer.start.truncated_tokens == pytest.approx(tokens, rel=0.01)
    assert sum(watched.lengths) < 1.25 * MEGABYTE
    assert max(watched.lengths) < 20_000


def test_preprocessing_has_a_limit_on_its_time(scripted, monkeypatch):
    monkeypatch.setattr(limits, "PREPROCESS_SECONDS", 0.1)
    square = "{% for m in messages %}{% for n in messages %}{% endfor %}.{% endfor %}"
    _, server = scripted(chat_template=square)
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED") as caught:
        server.client.complete(messages=user("") * 8192)
    assert "limit of 0.1 s of CPU time" in caught.value.message


def test_the_tool_calls_of_a_chat_are_limited_in_all(served):
    message = pb.Message(role="ROLE_ASSISTANT", tool_calls=[{}] * 4097)
    call = served[1].stub.Generate(pb.GenerateRequest(chat={"messages": [message] * 2}))
    assert call.details() == "chat.messages: has 8194 tool calls; the limit is 8192"


def test_messages_are_counted_before_they_are_parsed(served):
    payload = pb.GenerateRequest(
        chat={"messages": [{"content": "é"}] * 200_000}
    ).SerializeToString()
    # Parsing a message would now fail, so the limit can only have come first.
    broken = payload.replace("é".encode(), b"\xff\xff")
    call = served[1].channel.unary_stream("/tokenwire.v1.GenerationService/Generate")(broken)
    assert call.details() == "chat.messages: has 200000 entries; the limit is 8192"


def test_a_response_fails_as_soon_as_it_is_too_large(scripted, monkeypatch):
    monkeypatch.setattr(limits, "RESPONSE_BYTES", 20_000)
    model, server = scripted(context_length=2**20)
    with refused("OUT_OF_RANGE", "RESPONSE_TOO_LARGE"):
        server.client.complete("Go", n=4, logprobs=20, timeout=TIMEOUT)
    server.wait_for_load(running=0)
    assert model.runner.computed_tokens < 10_000
    with refused("OUT_OF_RANGE", "RESPONSE_TOO_LARGE"):
        server.client.detokenize([model.filler] * 20_001)
    assert server.client.complete("Go", n=4, max_tokens=2000).usage.completion_tokens == 8000


def test_a_chat_that_is_refused_unread_counts_as_a_chat(scripted):
    model, server = scripted(slots=1, settings={"max_queue": 0})
    model.runner.pause()
    running = server.stub.Generate(pb.GenerateRequest(prompt="Go"))
    server.wait_for_load(running=1)
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        server.client.complete(messages=user("Hi"), seed=1)
    labels = {"gen_ai_operation_name": "chat", "error_type": "RESOURCE_EXHAUSTED"}
    labels |= {"gen_ai_provider_name": "tokenwire", "gen_ai_request_model": "scripted"}
    registry = server.server.telemetry.metrics.registry
    assert registry.get_sample_value("gen_ai_server_request_duration_seconds_count", labels) == 1
    running.cancel()


class Moderator:
    """Its hooks block on one word, raise on two others, and let the rest through."""

    state = SimpleNamespace()

    def on_input(self, text, role):
        self.state.seen.append((text, role))
        return self._judge(text)

    def on_output(self, text, last):
        return self._judge(text.replace("block", "slow"))

    def _judge(self, text):
        if "slow" in text:
            self.state.blocked.append(text)
            assert self.state.release.wait(TIMEOUT)
        if "cancel" in text:
            raise asyncio.CancelledError
        if "forbidden" in text:
            raise ValueError
        return text


@pytest.fixture
def moderated(scripted):
    state = Moderator.state = SimpleNamespace(seen=[], blocked=[], release=threading.Event())
    settings = {"extension": (f"{__name__}:Moderator",)}
    yield *scripted(slots=16, chat_template=CHATML, settings=settings), state
    state.release.set()


def test_slow_hooks_hold_up_no_other_call(moderated):
    model, server, state = moderated
    model.script("Say", "block", 2)
    with ThreadPoolExecutor(12) as pool:
        slow = [pool.submit(server.client.complete, p, max_tokens=1) for p in ["slow", "Say"] * 6]
        eventually(lambda: len(state.blocked) == 12)
        assert text_of(server.client.generate("Hi", max_tokens=3)) == "aaa"
        state.release.set()
        assert [call.result().text for call in slow] == ["a", "slow"] * 6


def test_output_hooks_that_never_block_share_one_thread(moderated, monkeypatch):
    monkeypatch.setattr(hook_threads, "_BLOCKED_SECONDS", TIMEOUT)  # A busy machine must not count.
    threads = set()

    def on_output(self, text, last):
        threads.add(threading.current_thread())
        return text

    monkeypatch.setattr(Moderator, "on_output", on_output)
    assert moderated[1].client.complete("Hi", n=16, max_tokens=20).usage.completion_tokens == 320
    assert len(threads) == 1


@pytest.mark.parametrize("word", ["slow", "cancel"])
def test_a_hook_that_hangs_or_is_cancelled_fails_its_request(moderated, monkeypatch, word):
    model, server, _ = moderated
    if word == "slow":
        monkeypatch.setattr(limits, "HOOK_SECONDS", 0.3)
    model.script("Say", word, 2)
    for prompt in (word, "Say"):
        with refused("INTERNAL", "EXTENSION_FAILED"):
            server.client.complete(prompt)


def test_the_input_hooks_see_what_comes_as_token_ids(moderated):
    model, server, state = moderated
    options = {"messages": user("Hi"), "max_tokens": 8}
    token = server.client.complete(**options).choices[0].start.resume_token
    # The output hook sees one token at a time, and so never the whole word.
    word = [*model.tokenizer.encode("for"), *model.tokenizer.encode("bidden")]
    with refused("INTERNAL", "EXTENSION_FAILED"):
        server.client.complete(resume={"resume_token": token, "token_ids": word}, **options)
    assert state.seen[-1] == ("forbidden", "assistant")
    with refused("INTERNAL", "EXTENSION_FAILED"):
        server.client.complete(tokens=word)
    resumed = {"resume_token": token, "token_ids": word[:1]}
    assert server.client.complete(resume=resumed, **options).text == "a" * 7


def test_an_operator_can_turn_resuming_off(scripted):
    token = scripted()[1].client.complete("Go", max_tokens=2).choices[0].start.resume_token
    model, server = scripted(settings={"no_resume": True})
    assert not server.client.complete("Go", max_tokens=2).choices[0].start.resume_token
    assert "resume" not in server.client.get_model().capabilities
    with refused("UNIMPLEMENTED", "UNSUPPORTED", "resume"):
        resumed = {"resume_token": token, "token_ids": [model.filler]}
        server.client.complete("Go", max_tokens=2, resume=resumed)


def test_slow_work_has_a_core_only_while_it_runs(scripted):
    square = "{% for m in messages %}{% for n in messages %}{% endfor %}.{% endfor %}"
    _, server = scripted(chat_template=square)
    engine = EngineThreads(2 * usable_threads(), lambda _: None)
    call = server.stub.Generate(
        pb.GenerateRequest(chat={"messages": [{"role": "ROLE_USER"}] * 8192})
    )
    eventually(lambda: engine.make_room() < 1)
    call.cancel()
    eventually(lambda: engine.make_room() == 1)
