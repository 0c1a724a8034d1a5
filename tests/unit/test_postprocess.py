"""Properties of postprocessing, however its input is cut."""

import asyncio

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from tokenwire_backends.python_generator.deltas import CumulativeDeltas, Yielded
from tokenwire_server.core.stops import StopMatcher
from tokenwire_server.core.types import Delta, Ending, FinishReason
from tokenwire_server.postprocess.answer import Answer, AnswerRules
from tokenwire_server.postprocess.buffer import OutputBuffer
from tokenwire_server.postprocess.detokenizer import Detokenizer

ALPHABET = "ab \né野🦩\ufffd"
texts = st.text(ALPHABET, min_size=1, max_size=16)
stop_lists = st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=4)


@pytest.fixture(scope="module", params=["byte_level", "sentence_piece"])
def vocabulary_case(request, reference_tokenizer, sentencepiece_folder):
    """Give our vocabulary, and an outside encoder whose tokens for a text add exactly that text."""
    vocabulary = request.getfixturevalue(request.param).vocabulary
    if request.param == "byte_level":
        return vocabulary, reference_tokenizer.ids
    pieces = sentencepiece.SentencePieceProcessor(str(sentencepiece_folder / "tokenizer.model"))
    newline = len(pieces.encode("\n"))
    return vocabulary, lambda text: pieces.encode("\n" + text)[newline:]


def first_stop(text, stops):
    """Return the text before the first stop to complete, and that stop, by brute force."""
    for end in range(1, len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            longest = max(matches, key=len)
            return text[: end - len(longest)], longest
    return text, None


def must_hold(text, stops):
    """Find by brute force the longest suffix of `text` that could grow into a stop sequence."""
    starts = [stop[:n] for stop in stops for n in range(len(stop))]
    return max((start for start in starts if text.endswith(start)), key=len, default="")


def pieces_of(text, cuts):
    edges = [0, *sorted(cuts), len(text)]
    return [text[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@given(text=texts)
def test_a_stream_cut_after_any_token_is_a_prefix_of_its_text(vocabulary_case, text):
    vocabulary, encode = vocabulary_case
    tokens = encode(text)
    for cut in range(len(tokens) + 1):
        detokenizer = Detokenizer(vocabulary, keep_special_tokens=False)
        released = "".join(map(detokenizer.feed, tokens[:cut]))
        assert text.startswith(released)
        held = sum(len(vocabulary.pieces[token]) for token in tokens[:cut]) - len(released.encode())
        assert held < len(text[len(released) :][:1].encode()) or held == 0
        assert detokenizer.finish() == "\ufffd" * bool(held)
    assert released == text


@given(
    tokens=st.lists(st.integers(0, 49151) | st.integers(0, 300), max_size=12), keep=st.booleans()
)
def test_any_byte_level_tokens_decode_as_transformers_does(
    byte_level, reference_tokenizer, tokens, keep
):
    detokenizer = Detokenizer(byte_level.vocabulary, keep_special_tokens=keep)
    text = "".join(map(detokenizer.feed, tokens)) + detokenizer.finish()
    assert text == reference_tokenizer.text(tokens, special=keep)


@given(
    text=st.text("ab", max_size=10),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_stops_do_not_depend_on_the_cuts(text, stops):
    every_pair = [{i, j} for i in range(len(text) + 1) for j in range(i + 1)]
    for cuts in [*every_pair, set(range(len(text)))]:
        matcher, fed, released, matched = StopMatcher(stops), "", "", None
        for piece in pieces_of(text, cuts):
            delta, matched = matcher.feed(piece)
            fed, released = fed + piece, released + delta
            if matched:
                break
            assert released + must_hold(fed, stops) == fed
        assert (released + matcher.finish(), matched) == first_stop(text, stops)


@given(text=texts, stops=stop_lists, step=st.integers(1, 9))
def test_an_answer_ends_at_its_first_stop(vocabulary_case, text, stops, step):
    vocabulary, encode = vocabulary_case
    tokens = encode(text)
    answer = Answer(AnswerRules(max_tokens=len(tokens), stop_sequences=tuple(stops)), vocabulary)
    released = ""
    for start in range(0, len(tokens), step):
        delta = answer.feed_all(tokens[start : start + step])
        released += delta.text
        if delta.ending:
            break
    expected, stop = first_stop(text, stops)
    reason = FinishReason.STOP_SEQUENCE if stop else FinishReason.MAX_TOKENS
    assert (released, delta.ending) == (expected, Ending(reason, stop or ""))


def test_tokens_that_come_together_hide_special_ones_and_end_where_they_should(byte_level):
    red, green, blue = byte_level.encode("red green blue")
    rules = AnswerRules(max_tokens=9, ending_tokens={blue: Ending(FinishReason.STOP_TOKEN)})
    answer = Answer(rules, byte_level.vocabulary)
    assert answer.feed_all([red, 1, green]) == Delta([red, 1, green], "red green")
    last = answer.feed_all([green, blue, red])
    assert (last.token_ids, last.text) == ([green, blue], " green")
    assert last.ending == Ending(FinishReason.STOP_TOKEN)


def test_a_stop_may_begin_within_min_tokens_but_not_end_there(byte_level):
    rules = AnswerRules(max_tokens=9, min_tokens=3, stop_sequences=("red green",))
    answer = Answer(rules, byte_level.vocabulary)
    deltas = list(map(answer.feed, byte_level.encode("red green red green")))
    assert [delta.text for delta in deltas] == ["", "red green", " ", ""]
    assert [bool(delta.ending) for delta in deltas] == [False, False, False, True]


@given(reads=st.lists(st.booleans(), min_size=1, max_size=20), min_tokens=st.integers(1, 4))
def test_the_output_buffer_keeps_tokens_with_their_text_whenever_it_is_read(reads, min_tokens):
    async def run():
        buffer, taken, unread = OutputBuffer(min_tokens), [], 0
        for token, read in enumerate(reads):
            buffer.put(Delta([token], f"<{token}>"))
            unread += 1
            if read and unread >= min_tokens:
                taken.append(await buffer.take())
                unread = 0
        buffer.put(Delta([len(reads)], f"<{len(reads)}>", Ending(FinishReason.EOS)))
        return [*taken, await buffer.take()]

    taken = asyncio.run(run())
    assert [token for delta in taken for token in delta.token_ids] == list(range(len(reads) + 1))
    assert all(delta.text == "".join(f"<{t}>" for t in delta.token_ids) for delta in taken)
    assert [bool(delta.ending) for delta in taken] == [False] * (len(taken) - 1) + [True]


@given(text=texts, stops=stop_lists, interval=st.integers(1, 3))
def test_a_loop_that_decodes_all_its_tokens_each_time_gives_its_final_text(
    reference_tokenizer, text, stops, interval
):
    tokens, deltas = reference_tokenizer.ids(text), CumulativeDeltas(stops)
    lengths = [*range(1, len(tokens), interval), len(tokens), len(tokens)]
    sent = "".join(
        deltas.feed(Yielded(reference_tokenizer.text(tokens[:length]))) for length in lengths
    )
    assert sent + deltas.finish() == text
