"""guidellm, a load generator, finishes a short run and gets the lengths that it asked for."""

import json

import pytest

from tests.ecosystem.guarded import run_tool
from tests.support.reference import user

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 32, 16


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_a_run_has_no_errors_and_exact_token_counts(
    route, server, tokenizer_folder, reference_tokenizer, tmp_path
):
    lengths = f"prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"
    run_tool(
        *(tmp_path, server.url, "-m", "guidellm", "run", "--disable-progress"),
        # With no model named, it asks the server for one.
        f"--backend=kind=openai_http,target={server.url},request_format={route}",
        f"--tokenizer=kind=huggingface_auto,model={tokenizer_folder}",
        f"--data=kind=synthetic_text,{lengths}",
        "--profile=kind=concurrent,streams=2",
        f"--constraint=kind=max_requests,count={REQUESTS}",
        # This replaces the default reports, of which one is a web page.
        "--output=kind=json,path=report.json",
    )

    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert len(requests["successful"]) == REQUESTS
    template_tokens = 0 if route == "/v1/completions" else len(reference_tokenizer.ids(user("")))
    for request in requests["successful"]:
        assert request["prompt_tokens"] == PROMPT_TOKENS + template_tokens
        assert request["output_tokens"] == OUTPUT_TOKENS
        assert request["time_to_first_token_ms"] is not None
