"""The FlexGen example on the real package, which needs CUDA, with random weights of OPT-125M."""

import os
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, OPTConfig, OPTForCausalLM

from tests.support import tiny_models
from tests.support.servers import ServerProcess
from tools.workspace import ROOT

PROMPT, TOKENS = "Good morning all", 20


def save(folder, tokenizer_folder):
    """FlexGen knows a model by its name, and reads each of its weights from a NumPy file."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.save_pretrained(folder / "opt-125m")
    torch.manual_seed(0)
    model = OPTForCausalLM(OPTConfig()).eval()
    tiny_models.enlarge_weights(model)
    with torch.no_grad():  # The tokenizer spells only its first ids, and 1 is FlexGen's padding.
        model.lm_head.weight[len(tokenizer) :] = model.lm_head.weight[:300] = 0
    (folder / "opt-125m-np").mkdir()
    for name, weight in model.state_dict().items():
        name = name.removeprefix("model.").replace("decoder.final_layer_norm", "decoder.layer_norm")
        with (folder / "opt-125m-np" / name).open("wb") as file:
            np.save(file, weight.half().numpy())
    return model, tokenizer


@pytest.mark.timeout(400)
def test_flexgen_with_weights_on_the_cpu_and_on_disk(engines, tmp_path, chat_model):
    pytest.importorskip("flexgen", reason="flexgen is not installed")
    if not engines.gpu:
        pytest.skip("FlexGen needs CUDA: run `make test-gpu ARGS=flexgen`")
    model, tokenizer = save(tmp_path, chat_model("transformers"))
    arguments = ["--backend=python", "--loop-text=cumulative", "--loader=examples.flexgen_opt:load"]
    for setting in ("name=opt-125m", "weights_folder=.", "offload_folder=disk", "cpu_percent=50"):
        arguments += ["--engine-arg", setting]
    started = {"cwd": tmp_path, "env": {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}}
    with ServerProcess("examples.flexgen_opt:generate", *arguments, **started) as server:
        text = server.client.complete(PROMPT, max_tokens=TOKENS).text
    # In float16 a near tie may go either way, so each token may be any that is nearly the best.
    answers = [tokenizer.encode(PROMPT)]
    start = len(answers[0])
    for _ in range(TOKENS // 2):
        with torch.inference_mode():
            rows = model(torch.tensor(answers)).logits[:, -1]
        near = (rows > rows.max(1, keepdim=True).values - 0.1).nonzero().tolist()
        answers = [[*answers[row], token] for row, token in near]
        answers = [ids for ids in answers if text.startswith(tokenizer.decode(ids[start:]))]
        assert answers, text
