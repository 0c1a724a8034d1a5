"""Exact texts that no real model can be made to say, through a real server and tokenizer."""

import pytest

from tests.support.scripted import scripted_info
from tests.support.servers import ServerThread, refused, text_of
from tokenwire import FinishReason
from tokenwire.v1.generation_pb2 import GenerateRequest
from tokenwire_backends import EngineStats, Step

END = 2


def test_characters_split_across_tokens(scripted, reference_tokenizer):
    model, server = scripted()
    tokens = model.script("Say:", "🦩𠮷野家", END)
    assert text_of(server.client.generate("Say:")) == "🦩𠮷野家"
    for cut in range(1, len(tokens)):
        answer = server.client.complete("Say:", max_tokens=cut)
        assert (
            answer.text
            == reference_tokenizer.text(tokens[:cut])
            == server.client.detokenize(tokens[:cut])
        )


def test_a_real_replacement_character_does_not_stall_the_stream(scripted):
    model, server = scripted()
    tokens = model.script("Say:", "ok \ufffd", " more words", END)
    model.runner.pause()
    call = server.stub.Generate(GenerateRequest(prompt="Say:"))
    received = ""
    for _ in range(len(model.tokenizer.encode("ok \ufffd"))):
        model.runner.allow_step()
        received += next(call).text
    assert received == "ok \ufffd"
    model.runner.resume()
    chunks = list(call)
    assert (text_of(chunks), chunks[-1].usage.completion_tokens) == (" more words", len(tokens))


def test_sentencepiece_spaces(scripted, sentence_piece):
    model, server = scripted(sentence_piece)
    model.script("Good", "morning all", END)
    assert text_of(server.client.generate("Good")) == " morning all"
    assert text_of(server.client.generate("Good", echo=True)) == "Good morning all"


@pytest.mark.parametrize(
    ("stops", "text", "matched"),
    [
        (["d gre"], "re", "d gre"),
        (["ree"], "red g", "ree"),
        (["greet"], "red green blue", ""),
        (["blues"], "red green blue", ""),
        (["red green", "gre"], "red ", "gre"),
        (["een", "green"], "red ", "green"),
        (["Colours"], "red green blue", ""),
        ([":red"], "red green blue", ""),
    ],
)
def test_stop_sequences(scripted, stops, text, matched):
    model, server = scripted()
    model.script("Colours:", "red green blue", END)
    chunks = list(server.client.generate("Colours:", stop=stops, echo=True))
    assert (text_of(chunks), chunks[-1].stop_sequence) == ("Colours:" + text, matched)


def test_every_end_id_ends_the_answer(scripted):
    model, server = scripted(end_ids=frozenset({0, END}))
    for end in (0, END):
        tokens = model.script("Say:", "done", end)
        answer = server.client.complete("Say:")
        assert (answer.text, answer.token_ids) == ("done", tokens)
        assert answer.finish_reason == FinishReason.FINISH_REASON_EOS


def test_tokens_past_the_ending_appear_nowhere(byte_level):
    tokens = byte_level.encode("red green blue")

    class RunsAhead:
        facts, tokenizer = scripted_info(), byte_level

        async def load(self): ...

        async def ping(self):
            return EngineStats()

        async def close(self): ...

        async def generate(self, job):
            yield Step(tokens)

    with ServerThread(RunsAhead()) as server:
        answer = server.client.complete("Say:", stop="een")
        assert (answer.text, answer.token_ids) == ("red gr", tokens[:2])
        assert answer.usage.completion_tokens == 2
        # This backend just stops, and a cut stream must not end OK.
        with refused("INTERNAL", "JOB_FAILED"):
            server.client.complete("Say:")


def test_an_echo_larger_than_a_message(scripted):
    _, server = scripted(context_length=2**17, batch_tokens=2**17)
    prompt = "-" * 64 * 70_000
    chunks = list(server.client.generate(prompt, echo=True, max_tokens=1))
    assert text_of(chunks) == prompt + "a"
    with refused("OUT_OF_RANGE", "RESPONSE_TOO_LARGE") as caught:
        server.client.complete(prompt, echo=True, max_tokens=1)
    assert "use Generate" in caught.value.message
