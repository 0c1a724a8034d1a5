"""ChatGLM: its prompts, and `stream_chat` under the transformers that its code needs."""

import json
import shutil
import site
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.engines import documented_capabilities
from tests.support.reference import user
from tests.support.servers import ServerProcess, refused, run_command
from tokenwire import messages_from_transcript
from tokenwire_server.preprocess.chat.template import load_template
from tools.engine_environments import engine_python

CHAT = [*user("你好"), {"role": "assistant", "content": "Hello"}, *user("Bye")]
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("chatglm", user("你好"), "你好[gMASK]<sop>"),
        ("chatglm", CHAT, "[Round 0]\n问：你好\n答：Hello\n[Round 1]\n问：Bye\n答：[gMASK]<sop>"),
        (
            "chatglm2",
            CHAT,
            "[gMASK]sop[Round 1]\n\n问：你好\n\n答：Hello\n\n[Round 2]\n\n问：Bye\n\n答：",
        ),
        ("chatglm2", SYSTEM + user("Hi"), "[gMASK]sop[Round 1]\n\n问：Be brief.\n\nHi\n\n答："),
        (
            "chatglm3",
            SYSTEM + user("Hi"),
            "[gMASK]sop<|system|>\nBe brief.<|user|>\nHi<|assistant|>",
        ),
    ],
    ids=range(5),
)
def test_the_built_in_templates(name, messages, expected):
    assert load_template(name).render(messages, {}, add_generation_prompt=True) == expected


def checkpoint(folder, model_class, **config):
    shutil.copy(Path(__file__).parents[1] / "support/chatglm_stand_in.py", folder / "code.py")
    auto_map = {"AutoConfig": "code.Config", "AutoModel": f"code.{model_class}"}
    config |= {"model_type": "chatglm", "auto_map": auto_map, "transformers_version": "4.30.2"}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = {"auto_map": {"AutoTokenizer": ["code.Tokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    weights = {"layer.weight": torch.ones(1, 1), "layer.bias": torch.ones(1)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder, "--backend=chatglm", "--trust-remote-code"


def serve_under_transformers_4(folder, model_class, **config):
    # That environment holds only the packages that differ. torch and the rest come from this one.
    python = engine_python("transformers-4")
    packages = next(python.parents[1].glob("lib/*/site-packages"))
    (packages / "main.pth").write_text(site.getsitepackages()[0])
    return ServerProcess(
        *checkpoint(folder, model_class, **config),
        command=(python, "-m", "tokenwire"),
        env={"HF_MODULES_CACHE": str(folder / "modules")},
    )


def test_the_first_two_generations_get_pairs(tmp_path):
    with serve_under_transformers_4(tmp_path, "Pairs", seq_length=512) as server:
        client = server.client
        model = client.get_model()
        assert model.versions["transformers"].startswith("4.40")
        assert set(model.capabilities) == documented_capabilities("chatglm")
        assert model.context_length == 512
        assert json.loads(client.complete("Hi").text) == ["Hi", [], True, {}]
        answer = client.complete(messages=SYSTEM + CHAT, temperature=0, top_k=5, max_tokens=400)
        assert json.loads(answer.text) == [
            "Bye",
            [["Be brief.\n\n你好", "Hello"]],
            False,
            {"temperature": 1, "top_k": 5, "max_new_tokens": 400},
        ]
        assert answer.usage.completion_tokens == len(answer.text)
        # Two control tokens come first. A raw prompt is laid out as a question too.
        for asked in ({"prompt": "Hi"}, {"messages": user("Hi")}):
            usage = client.complete(**asked).usage
            assert usage.prompt_tokens == 2 + len("[Round 1]\n\n问：Hi\n\n答：")
        assert client.complete("When?").text == "It was in 2023年, see [1] and ["
        with refused("INVALID_ARGUMENT", "TEMPLATE_REJECTED"):
            client.complete(messages=CHAT[:2])
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "sampling.seed") as caught:
            client.complete("Hi", seed=1)
        assert "chatglm backend" in caught.value.message


def test_the_third_generation_gets_roles(tmp_path):
    with serve_under_transformers_4(tmp_path, "Roles", seq_length=512) as server:
        answer = server.client.complete(messages=SYSTEM + CHAT)
        assert json.loads(answer.text)[:2] == ["Bye", SYSTEM + CHAT[:2]]
        # Two control tokens, a role's token and a newline for each message, and the last role's.
        assert answer.usage.prompt_tokens == 2 + 4 * 2 + len("Be brief.你好HelloBye") + 1
        longest = "x" * (511 - 5)
        assert server.client.complete(messages=user(longest)).usage.prompt_tokens == 511
        with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
            server.client.complete(messages=user(f"{longest}x"))


def test_code_that_needs_an_older_transformers_says_so(tmp_path):
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    result = run_command("serve", *checkpoint(tmp_path, "Pairs"), "--listen=127.0.0.1:0", env=env)
    assert result.returncode == 1
    last_line = result.stderr.splitlines()[-1]
    assert "written for transformers 4.30.2" in last_line
    assert "pip install 'transformers==4.40.*'" in last_line


def test_a_transcript_becomes_messages():
    transcript = "Be brief.\r\n###human: 你好\r\n### AI：Hello\n###human: Bye\n###ai: "
    assert messages_from_transcript(transcript) == SYSTEM + CHAT
    assert messages_from_transcript("###human: ### Title\nhuman: x") == user("### Title\nhuman: x")
    with pytest.raises(ValueError, match="no ###human"):
        messages_from_transcript("Hello")
