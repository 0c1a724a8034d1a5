"""lm-eval scores a multiple-choice task the same through the server as on plain transformers."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.ecosystem.guarded import run_tool

TASK = Path(__file__).with_name("task")
# In nats, for a whole choice. Both sides use float32, but add in different orders.
TOLERANCE = 1e-3


class Scores(NamedTuple):
    accuracies: dict[str, float]
    loglikelihoods: list[float]
    greedy: list[str]


def evaluate(folder, url, model, arguments):
    shutil.copytree(TASK, folder / "task")
    run_tool(
        *(folder, url, "-m", "lm_eval", "run", "--model", model, "--model_args", arguments),
        *("--include_path=task", "--tasks=everyday", "--batch_size=8", "--device=cpu"),
        *("--log_samples", "--output_path=results"),
    )
    (summary,) = folder.glob("results/*/results_*.json")
    (samples,) = folder.glob("results/*/samples_*.jsonl")
    totals = json.loads(summary.read_text())["results"]["everyday"]
    questions = map(json.loads, samples.read_text().splitlines())
    choices = [choice for question in questions for choice in question["filtered_resps"]]
    return Scores(
        {name: totals[f"{name},none"] for name in ("acc", "acc_norm")},
        [float(loglikelihood) for loglikelihood, _ in choices],
        [greedy for _, greedy in choices],
    )


@pytest.fixture(scope="module")
def plain(chat_model, tmp_path_factory):
    arguments = f"pretrained={chat_model('transformers')},dtype=float32"
    scores = evaluate(tmp_path_factory.mktemp("plain"), None, "hf", arguments)
    questions = map(json.loads, (TASK / "questions.jsonl").read_text().splitlines())
    assert len(scores.loglikelihoods) == sum(len(each["choices"]) for each in questions)
    # Scores that were all alike could match by accident.
    assert 0 < scores.accuracies["acc"] < 1
    assert set(scores.greedy) == {"True", "False"}
    return scores


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_the_scores_equal_those_of_plain_transformers(
    tokenizer, plain, server, tokenizer_folder, tmp_path
):
    # A retry would hide a failed request.
    arguments = f"model=smol,base_url={server.url}/v1/completions,max_retries=1"
    arguments += f",tokenizer_backend={tokenizer}"
    arguments += f",tokenizer={tokenizer_folder}" if tokenizer == "huggingface" else ""

    served = evaluate(tmp_path, server.url, "local-completions", arguments)

    assert served.loglikelihoods == pytest.approx(plain.loglikelihoods, abs=TOLERANCE)
    assert served.greedy == plain.greedy
    assert served.accuracies == plain.accuracies
