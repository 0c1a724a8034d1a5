"""The operator's settings, as a caller sees them."""

import pytest

from tests.support.reference import user
from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerThread, eventually, refused
from tokenwire import FinishReason
from tokenwire_server.app.loading import ModelSetup
from tokenwire_server.core.errors import StartupError
from tokenwire_server.settings import Settings


def test_the_caller_beats_the_operator_who_beats_the_model(scripted):
    _, server = scripted(
        sampling_defaults={"temperature": 0.6, "top_k": 20},
        settings={"default": ("temperature=0", "stopping.max_tokens=3", "echo=true")},
    )
    sampling = server.client.get_model().defaults.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0, 20, 1)
    assert server.client.complete("Hi").text == "Hiaaa"
    assert server.client.complete("Hi", echo=False, max_tokens=2).text == "aa"
    assert server.client.complete("Hi", echo=False, min_tokens=5).text == "aaaaa"


def test_default_stops_are_replaced_and_added_stops_are_not(scripted):
    model, server = scripted(settings={"default": ('sequences=["green"]',), "stop": ("blue",)})
    model.script("Say:", "red green blue black")
    assert server.client.complete("Say:").text == "red "
    assert server.client.complete("Say:", stop="black").text == "red green "


def test_the_cap_lowers_max_tokens(scripted):
    _, server = scripted(settings={"max_tokens": 4})
    for asked, given in [(None, 4), (100, 4), (2, 2)]:
        answer = server.client.complete("Hi", max_tokens=asked)
        assert answer.usage.completion_tokens == given
        assert answer.finish_reason == FinishReason.FINISH_REASON_MAX_TOKENS
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "stopping.min_tokens"):
        server.client.complete("Hi", min_tokens=5)


def test_a_template_file_overrides_the_models_and_changes_the_fingerprint(scripted, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("Q: {{ messages[0].content }}")
    _, own = scripted(chat_template="{{ messages[0].content }}")
    _, given = scripted(
        chat_template="{{ messages[0].content }}", settings={"chat_template": str(path)}
    )
    assert given.client.tokenize(messages=user("Hi")).text == "Q: Hi"
    assert given.client.get_model().fingerprint != own.client.get_model().fingerprint


def test_calls_are_refused_while_the_model_loads(byte_level):
    model = ScriptedModel(byte_level)
    model.may_load.clear()
    with ServerThread(model.backend, wait=False) as server:
        assert eventually(lambda: server.is_ready() is not None)
        assert not server.client.health()
        with refused("UNAVAILABLE", "LOADING"):
            server.client.complete("Hi")
        model.may_load.set()
        eventually(server.is_ready)
        assert server.client.complete("Hi", max_tokens=1).text == "a"


@pytest.mark.parametrize("setting", ["tool_format", "reasoning_format"])
def test_an_unknown_format_is_refused_before_the_load_with_the_known_ones(setting):
    with pytest.raises(
        StartupError, match=r"-format hermez is not known; use auto, none, .*harmony"
    ):
        ModelSetup(Settings(model="", **{setting: "hermez"}))
