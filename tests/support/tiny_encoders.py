"""Embedding models and rerankers with random weights, saved by sentence-transformers itself."""

import json
import shutil

import sentencepiece
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from tools.workspace import ROOT

WIDTH = 64
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 258}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32}
_LOCAL = {"layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 96},
    "modernbert": _LOCAL | {"local_attention": 16, "classifier_pooling": "mean"},
    "qwen3": _DECODER,
    "gemma3_text": _DECODER | _LOCAL | {"sliding_window": 16, "use_bidirectional_attention": True},
    "mpnet": {},
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": WIDTH},
    "t5": {"d_kv": 32, "d_ff": 96},
}

# A model-written template in the layout of Qwen3-Reranker's: the prompt is the instruction.
PAIR_TEMPLATE = """\
{% macro said(role) %}{{ messages | selectattr("role", "eq", role) | map(attribute="content")
    | first | default("Find the answer") }}{% endmacro %}
<|im_start|>system
Say "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ said("system") }}
<Query>: {{ said("query") }}
<Document>: {{ said("document") }}<|im_end|>
<|im_start|>assistant
<think>

</think>


"""


def train_tokenizer(folder):
    """Follow XLM-RoBERTa's recipe: a unigram model, with `<s> a </s></s> b </s>` for a pair."""
    with (folder / "sentencepiece.bpe.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter((ROOT / "LICENSE").read_text().splitlines()),
            model_writer=model,
            vocab_size=300,
            minloglevel=2,
        )
    config = {"tokenizer_class": "XLMRobertaTokenizer", "model_max_length": 256}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def save_reranker(folder, tokenizer_folder, architecture, labels=1):
    return _save(folder, tokenizer_folder, architecture, AutoModelForSequenceClassification, labels)


def save_language_reranker(folder, tokenizer_folder, architecture="qwen3", **options):
    """Save a language model that scores by "yes" and "no". `options` are `CrossEncoder`'s."""
    base = _save(folder / "base", tokenizer_folder, architecture, AutoModelForCausalLM)
    (base / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    CrossEncoder(str(base), **options).save(str(folder), create_model_card=False)
    return folder


def save_embedder(
    folder, tokenizer_folder, architecture, *later, pooling=None, config=None, **options
):
    """`later` are the modules after the pooling, and `options` those of `SentenceTransformer`."""
    base = _save(folder / "base", tokenizer_folder, architecture, **config or {})
    encoder = modules.Transformer(str(base))
    layers = [encoder, modules.Pooling(WIDTH, **pooling or {}), *later]
    SentenceTransformer(modules=layers, **options).save(str(folder), create_model_card=False)
    return folder


def _save(folder, tokenizer_folder, architecture, kind=AutoModel, labels=1, **changes):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    values = _SIZES | ARCHITECTURES[architecture] | tokens | changes
    config = AutoConfig.for_model(architecture, **values)
    config.num_labels = labels
    torch.manual_seed(0)
    model = kind.from_config(config)
    # Fresh weights are so small that attention hardly matters, which would hide a wrong mask.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 2:
                weight.normal_(std=1.2 / weight.shape[1] ** 0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for pieces in tokenizer_folder.glob("*.model"):
        shutil.copy(pieces, folder)
    return folder
