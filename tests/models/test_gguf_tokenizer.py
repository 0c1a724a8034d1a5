"""A GGUF file's tokenizer without llama.cpp, against llama.cpp's own on the same file."""

import itertools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import tokenizers

from tests.support import gguf_files
from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.loading.gguf.file import GgufFile
from tokenwire_backends.loading.gguf.tokenizer import FileTokenizer, build, obstacle
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer
from tokenwire_backends.loading.gguf.words import PRE_TOKENIZERS
from tools import artifacts

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
DECODERS = [
    *("aquila", "baichuan", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4"),
    *("gpt-2", "gpt-neox", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact"),
    "starcoder",
]
SCRAPS = [
    *" \t\n\r\v\f\0\x04\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u3000\ufeff▁",
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~«…。€→",
    *("the", " the", "Hello", " World", "camelCase", "HTTPServer", "x", "Z", "<0x41>", "</s>"),
    *("'s", "'S", "'t", "'re", "'RE", "'Ve", "'m", "'ll", "'lL", "'d", "'\u017f", "\u2019s"),
    *("0", "7", "42", "1234567", "½", "²", "٣٤", "Ⅷ", "\uff11\uff12"),
    *("é", "e\u0301", "\u0301", "Über", "ÉCOLE", "ǅ", "ß", "İ", "õ", "ü", "Привет", "λόγος"),
    *("中文", "日本語", "かな", "カナ", "한국어", "नमस्ते", "สวัสดี", "مرحبا", "𠀀", "\U00010400"),
    *("😀", "👩‍👩‍👧", "🇳🇴", "❤️", "\ue000", "\U0010ffff", "\r\n", "\n\n", "  "),
    # Unicode 16 added a letter, a mark, a digit and an emoji here.
    *"\u1c89\u0897\U00010d40\U0001fae9",
]


def published(name):
    return artifacts.llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"


def random_texts(count, extra=()):
    draw = random.Random(0)

    def scrap():
        kind = draw.random()
        if kind < 0.1:
            return draw.choice(" \n\t") * draw.randint(1, 70)
        if kind < 0.15:
            return chr(draw.choice([draw.randrange(0xD800), draw.randrange(0xE000, 0x20000)]))
        return draw.choice(extra if extra and kind < 0.3 else SCRAPS)

    return ["".join(scrap() for _ in range(draw.randint(0, 24))) for _ in range(count)]


def assert_as_llama_cpp(path, texts=(), count=200):
    file, model = GgufFile(path), Model(path, vocab_only=True)
    assert obstacle(file) == ""
    ours, theirs = FileTokenizer(file), GgufTokenizer(model)
    assert ours.vocabulary == theirs.vocabulary
    assert ours.end_ids == model.end_ids()
    added = sorted(model.control_ids() | model.user_defined_ids())
    spellings = [theirs.vocabulary.pieces[token].decode() for token in added]
    for text in [*texts, " ".join(spellings[:300]), *random_texts(count, spellings[:60])]:
        assert ours.encode(text) == theirs.encode(text), ascii(text)
        for after_special in (False, True):
            expected = theirs.encode_plain(text, after_special=after_special)
            assert ours.encode_plain(text, after_special=after_special) == expected, ascii(text)
    return ours


def write(path, name="test", **keys):
    """Write a file with these keys under `tokenizer.ggml`."""
    writer = gguf.GGUFWriter(path / "vocabulary.gguf", "llama")
    writer.add_name(name)
    for key, value in keys.items():
        is_id = key.endswith("_id")
        kind = gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
    return gguf_files.finish(writer)


def byte_level(added=(), merges=(), without="", **keys):
    """Return the keys of a vocabulary of bytes, and of `added`, which has each token's type."""
    alphabet = sorted(set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) - set(without))
    types = dict.fromkeys([*alphabet, "ab"], NORMAL) | dict(added)
    listed = {"tokens": list(types), "token_type": list(types.values())}
    return {"model": "gpt2", "pre": "gpt-2", "merges": [*merges, "a b"], **listed, **keys}


@pytest.fixture(scope="module")
def every_pair():
    """Give a vocabulary that merges any two bytes, so that a wrong cut between words shows."""
    pairs = list(itertools.product(byte_level()["tokens"][:256], repeat=2))
    random.Random(0).shuffle(pairs)
    in_use = tokenizers.pre_tokenizers.ByteLevel(use_regex=False).pre_tokenize_str("".join(SCRAPS))
    pairs = [pair for pair in pairs if set(pair) <= set(in_use[0][0])]
    # No merge leads to the last token.
    added = dict.fromkeys([*map("".join, pairs), "Hello"], NORMAL)
    return byte_level(added, map(" ".join, pairs))


@pytest.mark.parametrize("name", DECODERS)
def test_a_published_vocabulary(name):
    samples = published("qwen35").with_suffix(".gguf.inp"), published(name).with_suffix(".gguf.inp")
    joined = "".join(path.read_bytes().decode() for path in samples if path.exists())
    assert_as_llama_cpp(published(name), joined.split("\n__ggml_vocab_test__\n"), count=100)


@pytest.mark.parametrize("name", sorted(PRE_TOKENIZERS.keys() - {"gemma4"}))
def test_a_pre_tokenizer(tmp_path, every_pair, name):
    assert_as_llama_cpp(write(tmp_path, **every_pair | {"pre": name}), ["Hello"], count=100)


@pytest.mark.parametrize(
    "names",
    [
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|return|> <|call|> <|endoftext|>",
        "<|end|> <|calls|> <|flush|>",
        "<|end|> <|call|> <|user|> </s>",
        "<eos> <turn|> <|tool_response> <|tool_call> </s>",
        "<|im_end|> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <think>",
        "<|eot_id|> <|eom_id|> <|end_of_text|> <end_of_turn> <|file_sep|> [PAD] <PRE> [EOS] [e~[",
        "<\uff5cend▁of▁sentence\uff5c> <\uff5cfim▁hole\uff5c> <\uff5cUser\uff5c>",
    ],
)
@pytest.mark.parametrize("kind", [NORMAL, CONTROL, USER_DEFINED, UNUSED])
def test_tokens_that_are_known_by_name(tmp_path, names, kind):
    keys = byte_level(dict.fromkeys(names.split(), kind))
    assert_as_llama_cpp(write(tmp_path, **keys), [names], count=20)


@pytest.mark.parametrize(
    "keys",
    [
        {"bos_token_id": 257, "eos_token_id": 258, "padding_token_id": 259, "add_bos_token": True},
        {"eot_token_id": 257, "eom_token_id": 258, "eos_token_id": 9999},
        {"eos_token_id": 257, "fim_pad_token_id": 257, "prefix_token_id": 258},
        {"pre": "llama3", "add_bos_token": False, "add_space_prefix": True},
        {"pre": "gemma4", "add_bos_token": False},
    ],
)
def test_roles_that_a_file_gives(tmp_path, keys):
    added = {"<a>": CONTROL, "<b>": CONTROL, "<c>": UNKNOWN, "<PRE>": NORMAL, "[PAD]": NORMAL}
    assert_as_llama_cpp(write(tmp_path, **byte_level(added, **keys)), count=20)


def test_the_longest_of_overlapping_tokens_wins(tmp_path):
    keys = byte_level({"xy": USER_DEFINED, "yzz": USER_DEFINED, "zzzz": CONTROL})
    assert_as_llama_cpp(write(tmp_path, **keys), ["xyzz", "xyzzzz", "xyxyz"], count=0)


def test_an_untidy_vocabulary(tmp_path):
    """It lacks a byte, repeats a merge, and has merges that lead to no token."""
    added = {"bc": NORMAL, "xyz": NORMAL, "": NORMAL, "nul\0l": NORMAL, "a 中": NORMAL}
    merges = ["a b", "b c", "x y", "xy z", "q r", "lone"]
    path = write(tmp_path, **byte_level(added, merges, without="!"))
    assert_as_llama_cpp(path, ["abc", "a!b", "xyz xy qr"], count=20)


@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": False}])
def test_sentencepiece_with_added_tokens(tmp_path, keys):
    """As in Gemma 3, runs of white space are user-defined. One word's letters are no tokens."""
    metadata = GgufFile(published("llama-spm")).metadata
    added = {"<|endoftext|>": CONTROL, "<end_of_turn>": CONTROL, "𠀀𠀁": NORMAL}
    added |= {space * n: USER_DEFINED for space in " \n" for n in range(2, 32)}
    path = write(
        tmp_path,
        model="llama",
        tokens=[*metadata["tokenizer.ggml.tokens"].texts(), *added],
        token_type=[*metadata["tokenizer.ggml.token_type"].tolist(), *added.values()],
        scores=metadata["tokenizer.ggml.scores"].tolist() + [-1000.0] * len(added),
        **keys,
    )
    assert_as_llama_cpp(path, ["𠀀𠀁𠀀 𠀁"], count=100)


@pytest.mark.parametrize(
    ("keys", "clause"),
    [
        ({"pre": "foo"}, "its pre-tokenizer foo is not known"),
        ({"model": "rwkv"}, "its kind of tokenizer, rwkv, is not known"),
        ({"tokens": None}, "it has no vocabulary"),
        ({"merges": None}, "its tokenizer has no merges"),
        ({"model": "llama"}, "its tokenizer.ggml.scores does not cover its tokens"),
        ({"token_type": [1]}, "its tokenizer.ggml.token_type does not cover its tokens"),
        ({"metaspace.prepend_scheme": "first"}, "its tokenizer puts a space before a text"),
    ],
)
def test_an_obstacle_is_named(tmp_path, keys, clause):
    present = {key: value for key, value in byte_level().items() if key not in keys}
    present |= {key: value for key, value in keys.items() if value is not None}
    assert obstacle(GgufFile(write(tmp_path, **present))) == clause


def test_what_was_built_spares_reading_the_merges(tmp_path):
    file = GgufFile(write(tmp_path, **byte_level(merges=["x y"], without="!")))
    built, expected = build(file), FileTokenizer(file).encode("ab xy a!b")
    del file.metadata["tokenizer.ggml.merges"]
    assert FileTokenizer(file, built).encode("ab xy a!b") == expected


def test_threads_share_a_tokenizer_and_run_beside_it():
    tokenizer, texts = FileTokenizer(GgufFile(published("gpt-2"))), random_texts(200)
    started = threading.Event()

    def encode_long_text():
        started.set()
        return tokenizer.encode("Some words, and 12 more. " * 20_000)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, texts)) == list(map(tokenizer.encode, texts))
        encoding, turns = pool.submit(encode_long_text), 0
        started.wait()
        while not encoding.done():
            time.sleep(0.001)
            turns += 1
    assert turns > 20


def test_no_engine_is_imported():
    program = (
        "import sys; from tokenwire_backends.loading.gguf import info, tokenizer\n"
        "assert not sys.modules.keys() & {'torch', 'transformers', 'llama_cpp', 'gguf'}"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
