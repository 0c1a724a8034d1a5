"""Refusals, cancellation and isolation on real engines."""

import hashlib
import math
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tests.support.engines import ON_GGUF, backend_name, documented_capabilities
from tests.support.reference import Reference
from tests.support.servers import TOKENWIRE, refused

STORY = "Once upon a time"
ENDLESS = {"suppress_eos": True}


def test_get_model(client, backend, reference, engines):
    model = client.get_model()
    assert (model.model, model.backend) == ("smol", backend_name(backend))
    assert model.vocab_size == reference.model.config.vocab_size
    unmet = {"reasoning", "embed", "rerank", "images"}
    if engines.dtype_of(backend) != "float32" and model.execution_path != "compiled":
        unmet.add("exact_resume")
    assert set(model.capabilities) == documented_capabilities(backend) - unmet
    assert model.device.startswith("cuda") or not engines.gpu
    assert (
        model.template_hash
        == hashlib.sha256(reference.tokenizer.chat_template.encode()).hexdigest()
    )
    assert model.quantization == ("F32" if backend in ON_GGUF else engines.dtype_of(backend))
    assert model.defaults.sampling.temperature == 1
    assert "tokenwire" in model.versions
    assert "/" not in str(model)


def test_transformers_takes_its_fastest_path(server, tiny_server, backend, engines):
    """A fallback gives the right tokens, so no other test would notice one."""
    if backend_name(backend) != "transformers":
        pytest.skip("only transformers has execution paths")
    for each in (server, tiny_server):
        model = each.client.get_model()
        expected = "gpu" if engines.gpu_path else "compiled"
        assert (model.execution_path, list(model.fallbacks)) == (expected, []), each.log


def test_bad_values_leave_a_neighbour_untouched(client, reference):
    neighbour = client.generate(STORY, temperature=0, max_tokens=24)
    tokens = list(next(neighbour).token_ids)
    for field, options in [
        ("sampling.temperature", {"prompt": "a", "temperature": math.nan}),
        ("sampling.temperature", {"prompt": "a", "temperature": math.inf}),
        ("sampling.logit_bias", {"prompt": "a", "logit_bias": {49152: 1}}),
        ("tokens.ids", {"tokens": [5, 49152]}),
        ("tokens.ids", {"tokens": [-1]}),
    ]:
        with refused("INVALID_ARGUMENT", "INVALID_FIELD", field):
            client.complete(**options)
    tokens += [token for chunk in neighbour for token in chunk.token_ids]
    reference.assert_greedy(STORY, tokens, 24)


def test_a_bias_against_every_token_changes_nothing_or_is_refused(client, reference, backend):
    options = {"logit_bias": dict.fromkeys(range(len(reference.tokenizer)), -100), "temperature": 0}
    if backend == "vllm" and len(reference.tokenizer) > 1000:
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "sampling.logit_bias"):
            client.complete(STORY, **options)
    else:
        reference.assert_greedy(STORY, client.complete(STORY, max_tokens=2, **options).token_ids, 2)


def test_a_request_that_bans_every_token_is_refused(tiny_server):
    every_token = range(tiny_server.client.get_model().vocab_size)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "stopping"):
        tiny_server.client.complete("a", stop_token_ids=every_token, min_tokens=1)


def test_two_live_calls_may_share_a_request_id(client, reference):
    first, second = (
        client.generate(STORY, temperature=0, max_tokens=8, request_id="twin") for _ in range(2)
    )
    heads = [next(first), next(second)]
    for head, rest in zip(heads, (first, second), strict=True):
        tokens = [token for chunk in (head, *rest) for token in chunk.token_ids]
        reference.assert_greedy(STORY, tokens, 8)


def test_a_deadline_ends_the_work(server):
    with refused("DEADLINE_EXCEEDED", ""):
        server.client.complete(STORY, timeout=0.5, request_id="late", **ENDLESS)
    logged = server.logged("late")
    assert logged["status"] == "DEADLINE_EXCEEDED"
    assert "finish" not in logged


def test_a_killed_client_ends_the_work(server):
    command = [
        *TOKENWIRE,
        "generate",
        "--target",
        server.target,
        "--suppress-eos",
        "--seed=4242",
        "a",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.kill()
    line = server.wait_for_log(r"request .* seed=4242\n")[0]
    assert "status=CANCELLED" in line
    assert "finish=" not in line


def test_cancel_and_resend_200_times(tiny_server, tiny_model):
    client, reference = tiny_server.client, Reference(tiny_model())

    def cancel_after(messages):
        stream = client.generate(STORY, temperature=0, max_tokens=100, **ENDLESS)
        chunks = list(islice((chunk for chunk in stream if chunk.token_ids), messages))
        stream.close()
        return [token for chunk in chunks for token in chunk.token_ids]

    with ThreadPoolExecutor(20) as pool:
        for tokens in pool.map(cancel_after, random.Random(0).choices(range(1, 5), k=200)):
            reference.assert_greedy(STORY, tokens, len(tokens), suppress_tokens=[2])
    # This takes nearly a whole context, which would not fit if KV blocks had leaked.
    answer = client.complete(STORY, temperature=0, max_tokens=100, **ENDLESS)
    reference.assert_greedy(STORY, answer.token_ids, 100, suppress_tokens=[2])
    assert "Traceback" not in tiny_server.log


def test_the_log_line_has_the_figures_and_never_the_text(server, reference):
    secret = "The password is xyzzy"
    server.client.complete(secret, seed=5, max_tokens=4, request_id="audit", **ENDLESS)
    logged = server.logged("audit")
    assert min(float(logged.pop(key)) for key in ("queue_ms", "first_token_ms")) >= 0
    # A tiny model's tokens may all arrive together, and then they have no pace.
    assert float(logged.pop("tokens_per_second", 1)) > 0
    assert logged == {
        "status": "OK",
        "finish": "MAX_TOKENS",
        "prompt_tokens": str(len(reference.ids(secret))),
        "completion_tokens": "4",
        "seed": "5",
    }
    assert "xyzzy" not in server.log


@pytest.mark.parametrize("request_id", ["a\nforged line", "a\u2028forged line"], ids=ascii)
def test_a_request_id_cannot_forge_a_log_line(server, request_id):
    server.client.complete("a", max_tokens=1, request_id=request_id)
    server.wait_for_log("forged line")
    assert not [line for line in server.log.splitlines() if line.startswith("forged")]


def test_the_sizes_are_printed_at_start(server):
    model = server.client.get_model()
    assert (
        f"context {model.context_length} tokens, {model.limits.max_concurrent} slots" in server.log
    )
