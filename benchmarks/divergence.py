"""Measure the mean KL divergence of a quantized model from float32, over the whole vocabulary."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import load_tokenizer, short_name
from tools.artifacts import gguf_model, hub_model, llama_cpp_source
from tools.workspace import CACHE, pinned, say


class Corpus(NamedTuple):
    """The starts of some files, of which half are prose and half are code.

    They are files of the pinned llama.cpp, so that no edit of this project moves the figures.
    """

    files: tuple[str, ...]
    tokens: int
    stride: int = 1  # One position in this many is compared, since each takes a row of logprobs.

    def pieces(self, model: str) -> list[list[int]]:
        tokenizer = load_tokenizer(model)
        texts = ((llama_cpp_source() / path).read_text(encoding="utf-8") for path in self.files)
        return [tokenizer.encode(text).ids[: self.tokens] for text in texts]

    @property
    def positions(self) -> range:
        return range(self.stride - 1, self.tokens, self.stride)


SHORT_TEXTS = Corpus(
    (
        "CONTRIBUTING.md",
        "SECURITY.md",
        "docs/development/HOWTO-add-model.md",
        "grammars/README.md",
        "gguf-py/gguf/gguf_reader.py",
        "gguf-py/gguf/lazy.py",
        "gguf-py/gguf/metadata.py",
        "gguf-py/gguf/utility.py",
    ),
    tokens=512,
)
LONG_TEXTS = Corpus(("docs/build.md", "gguf-py/gguf/vocab.py"), tokens=8000, stride=8)


def reference_logprobs(model: str, kind: str, corpus: Corpus, threads: int) -> Path:
    """Return the cached file of plain transformers' float32 logprobs, computing it if needed.

    With a `kind`, the weights are that GGUF file's, as transformers itself dequantizes them.
    """
    target = _cache_file(model, corpus, f"{kind or 'float32'}.npy")
    if not target.exists():
        import torch
        from transformers import AutoModelForCausalLM

        say(f"Computing the float32 logprobs of {model} (a few minutes, once)")
        torch.set_num_threads(threads)
        file = gguf_model(kind, model) if kind else None
        folder, name = (file.parent, file.name) if file else (hub_model(model), None)
        network = AutoModelForCausalLM.from_pretrained(folder, gguf_file=name, dtype=torch.float32)
        wanted = {"logits_to_keep": torch.tensor(corpus.positions), "use_cache": False}
        with torch.inference_mode():
            logprobs = [
                network(torch.tensor([ids]), **wanted).logits[0].log_softmax(-1).numpy()
                for ids in corpus.pieces(model)
            ]
        partial = target.with_suffix(".partial.npy")
        np.save(partial, np.stack(logprobs))
        partial.rename(target)
    return target


def llama_cpp_divergence(model: str, kind: str, reference: Path, threads: int) -> float:
    """Return the cached divergence of llama.cpp on the short texts, computing it if needed."""
    target = reference.with_suffix(f".{kind}-{pinned('llama-cpp-python')}.txt")
    if not target.exists():
        from llama_cpp import Llama

        say(f"Computing the divergence of {model} in {kind} (a few minutes, once)")
        llama = Llama(
            str(gguf_model(kind, model)),
            n_ctx=SHORT_TEXTS.tokens,
            n_threads=threads,
            n_threads_batch=threads,
            logits_all=True,
            flash_attn=True,  # llama-server turns it on by default, and the bindings do not.
            verbose=False,
        )

        def logits(ids: list[int]) -> NDArray[np.float32]:
            llama.reset()  # type: ignore[no-untyped-call]
            llama.eval(ids)
            return np.asarray(llama.scores[: len(ids)], np.float32)

        target.write_text(str(mean_divergence(model, SHORT_TEXTS, reference, logits)))
    return float(target.read_text())


def mean_divergence(
    model: str, corpus: Corpus, file: Path, logits: Callable[[list[int]], NDArray[np.float32]]
) -> float:
    """Average KL(float32 || quantized) over the corpus's positions, whose `logits` are given."""
    references = np.load(file, mmap_mode="r")
    means = []
    for path, ids, reference in zip(corpus.files, corpus.pieces(model), references, strict=True):
        means.append(np.mean(list(map(_divergence, reference, logits(ids)))))
        say(f"{short_name(model)}, {path}: mean KL {means[-1]:.5f}")
    return float(np.mean(means))


def _divergence(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    expected, actual = _log_softmax(reference), _log_softmax(logits)
    return float((np.exp(expected) * (expected - actual)).sum())


def _log_softmax(row: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = row.astype(np.float64) - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _cache_file(model: str, corpus: Corpus, kind: str) -> Path:
    """Name the file after the weights' revision and the tokens, so that it cannot go stale."""
    identity = hub_model(model).name, corpus.pieces(model)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    folder = CACHE / "quality"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{short_name(model)}-{key}-{kind}"
