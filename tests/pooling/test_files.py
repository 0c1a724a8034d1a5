"""Each key of sentence-transformers' files gives that library's outputs, or a refusal by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from tests.pooling.conftest import (
    LONG,
    QUERY,
    TEXTS,
    assert_embeds_alike,
    assert_reranks_alike,
    edit,
    scores,
    vectors,
)
from tests.support.servers import refused
from tests.support.tiny_encoders import (
    PAIR_TEMPLATE,
    WIDTH,
    save_embedder,
    save_language_reranker,
    save_reranker,
)
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_server.core.errors import StartupError

ABOUT, ENCODER = "config_sentence_transformers.json", "sentence_bert_config.json"
OWN_CODE = """
from transformers import BertForSequenceClassification, BertModel


class Narrow(BertModel):
    def forward(self, input_ids, attention_mask=None, token_type_ids=None, **ignored):
        output = super().forward(input_ids, attention_mask, token_type_ids)
        output["last_hidden_state"] = output.last_hidden_state[..., 8:40].sin()
        return output


class ReadsTypes(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, token_type_ids=None, **ignored):
        output = super().forward(input_ids, attention_mask, token_type_ids)
        if token_type_ids is not None:
            output["logits"] = output.logits + token_type_ids.sum(1, keepdim=True)
        return output
"""


@pytest.fixture(scope="module")
def saved_embedder(tmp_path_factory, unigram_folder):
    later = Dense(WIDTH, 48), Normalize()
    return save_embedder(tmp_path_factory.mktemp("embedder"), unigram_folder, "bert", *later)


@pytest.fixture
def embedder(saved_embedder, tmp_path):
    return shutil.copytree(saved_embedder, tmp_path / "embedder")


def test_a_language_model_reranks_by_yes_and_no(serve, tmp_path, byte_level_folder):
    prompts = {"prompts": {"query": "Find the rule", "law": "Find the law"}}
    folder = save_language_reranker(
        tmp_path, byte_level_folder, **prompts, default_prompt_name="query"
    )
    client = serve(folder)
    assert client.get_model().execution_path == "compiled"
    assert_reranks_alike(client, folder)
    assert_reranks_alike(client, folder, prompt_name="law")
    pairs = [(QUERY, text) for text in TEXTS]
    logits = CrossEncoder(str(folder)).predict(pairs, prompt="", activation_fn=torch.nn.Identity())
    response = client.rerank(QUERY, TEXTS, prompt_name="", raw_scores=True)
    assert scores(response) == pytest.approx(logits, abs=1e-4)
    assert [rank.index for rank in response.ranks] == list(np.argsort(-logits))
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "texts[1]"):
        client.rerank(QUERY, ["short", LONG])
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "query"):
        client.rerank(LONG, ["short"], truncate=True)

    laid_out = CrossEncoder(str(folder)).preprocess([(QUERY, "")], prompt="Find the rule")
    assert client.tokenize(QUERY).token_ids == laid_out["input_ids"][0].tolist()

    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE.replace("Say", "Tell"))
    assert serve(folder).get_model().fingerprint != client.get_model().fingerprint


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ messages[0].content }}", "drops the document message"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages }} {{ strftime_now('%d') }}", "strftime_now"),
        ("{% if messages %}", "is not valid"),
    ],
)
def test_a_template_that_cannot_carry_a_pair(serve, tmp_path, unigram_folder, template, named):
    folder = save_reranker(tmp_path, unigram_folder, "bert")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(StartupError, match=named):
        serve(folder)


def test_a_score_of_one_token_keeps_the_models_soft_cap(serve, tmp_path, byte_level_folder):
    folder = save_language_reranker(tmp_path, byte_level_folder, "gemma3_text")
    edit(folder / "config.json", final_logit_softcapping=0.5, use_bidirectional_attention=False)
    edit(folder / "1_LogitScore/config.json", false_token_id=None)
    assert_reranks_alike(serve(folder), folder)


def test_a_classifier_with_a_template_and_no_modules(serve, tmp_path, byte_level_folder):
    folder = save_reranker(tmp_path, byte_level_folder, "qwen3")
    edit(folder / "config.json", pad_token_id=0)
    edit(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    assert_reranks_alike(serve(folder), folder)


def test_a_reranker_that_pools(serve, tmp_path, embedder):
    layers = [Transformer(str(embedder)), Pooling(WIDTH, "cls"), Dense(WIDTH, 8)]
    layers.append(Dense(8, 1, activation_function=None, module_output_name="scores"))
    CrossEncoder(modules=layers).save(str(folder := tmp_path / "a"), create_model_card=False)
    assert_reranks_alike(serve(folder), folder)


@pytest.mark.parametrize("restore_suffix", [True, False])
def test_an_embedder_with_a_named_template(serve, embedder, restore_suffix):
    (embedder / "chat_template.jinja").write_text("{{ messages[-1].content[0].text }}")
    (embedder / "additional_chat_templates").mkdir()
    (embedder / "additional_chat_templates/search.jinja").write_text(
        "{{ bos_token }}{% for each in messages %}{{ each.role }}: {{ each.content[0].text }} "
        "{% endfor %}{% if add_generation_prompt %}in {{ length }} words{{ eos_token }}{% endif %}"
    )
    call = {"method": "forward", "method_output_name": "last_hidden_state"}
    arguments = {"chat_template": "search", "add_generation_prompt": True, "length": "few"}
    edit(
        embedder / ENCODER,
        modality_config={"text": call, "message": {**call, "format": "structured"}},
        processing_kwargs={"chat_template": {**arguments, "restore_suffix": restore_suffix}},
    )
    edit(embedder / ABOUT, prompts={"query": "A question"})
    edit(embedder / "1_Pooling/config.json", include_prompt=False)
    client = serve(embedder)
    assert_embeds_alike(client, embedder)
    assert_embeds_alike(client, embedder, prompt_name="query")


def test_a_saved_width(serve, embedder):
    edit(embedder / ABOUT, truncate_dim=16)
    client, reference = serve(embedder), SentenceTransformer(str(embedder))
    assert client.get_model().dimensions == 16
    assert_embeds_alike(client, embedder)
    for width, options in ((16, {"normalize": True}), (8, {"dimensions": 8})):
        expected = reference.encode(TEXTS, truncate_dim=width, normalize_embeddings=True)
        assert vectors(client.embed(TEXTS, **options)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (ENCODER, {"config_kwargs": {"hidden_act": "relu"}, "do_lower_case": True}),
        (ENCODER, {"max_seq_length": 99, "processing_kwargs": {"text": {"max_length": 20}}}),
        (
            "sentence_roberta_config.json",
            {
                "max_seq_length": 99,
                "config_args": {"layer_norm_eps": 0.5},
                "tokenizer_args": {"model_max_length": 30, "truncation_side": "left"},
            },
        ),
    ],
)
def test_arguments_for_the_transformer(serve, embedder, file, changes):
    edit((embedder / ENCODER).rename(embedder / file), **changes)
    assert_embeds_alike(serve(embedder), embedder)


def test_lowercasing_spares_special_tokens(serve, embedder):
    for file in embedder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<mask>", "[SEP]"))
    edit(embedder / ENCODER, do_lower_case=True)
    assert_embeds_alike(serve(embedder), embedder)


def test_a_pair_is_cut_at_its_start_if_the_tokenizer_says_so(serve, tmp_path, unigram_folder):
    folder = save_reranker(tmp_path, unigram_folder, "xlm-roberta")
    edit(folder / "tokenizer_config.json", truncation_side="left")
    assert_reranks_alike(serve(folder), folder)


def test_a_models_own_class_runs_or_is_refused(serve, embedder):
    shutil.rmtree(embedder / "2_Dense")
    listing = embedder / "modules.json"
    listing.write_text(json.dumps(json.loads(listing.read_text())[:2]))
    (embedder / "own.py").write_text(OWN_CODE)
    edit(embedder / "config.json", auto_map={"AutoModel": "own.Narrow"})
    with pytest.raises(LoadError, match=r"own\.Narrow of its auto_map.*--trust-remote-code"):
        serve(embedder)
    client = serve(embedder, trust_remote_code=True)
    assert client.get_model().dimensions == 32
    assert_embeds_alike(client, embedder, trusted=True)


def test_a_head_that_needs_more_than_the_states_is_refused(serve, tmp_path, unigram_folder):
    folder = save_reranker(tmp_path, unigram_folder, "bert")
    (folder / "own.py").write_text(OWN_CODE)
    edit(folder / "config.json", auto_map={"AutoModelForSequenceClassification": "own.ReadsTypes"})
    with pytest.raises(LoadError, match="does not give the score of a plain forward pass"):
        serve(folder, trust_remote_code=True)


def test_long_rope_ends_at_its_short_window(serve, tmp_path, unigram_folder):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 4.0}
    folder = save_embedder(tmp_path, unigram_folder, "qwen3", config={"rope_parameters": rope})
    client, expected = serve(folder), SentenceTransformer(str(folder)).encode(TEXTS[:2])
    assert vectors(client.embed(TEXTS[:2])) == pytest.approx(expected, abs=1e-4)
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "inputs[0]"):
        client.embed(TEXTS[5])
    with pytest.raises(LoadError, match="above the model's window; use 64"):
        serve(folder, context_length=128)


def test_a_required_version_of_transformers(serve, embedder):
    edit(embedder / ABOUT, requirements={"transformers": {"specifier": "<4"}})
    with pytest.raises(LoadError, match="transformers<4"):
        serve(embedder)


POOLER = {"method": "forward", "method_output_name": "pooler_output"}


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (ABOUT, {"model_type": "SparseEncoder"}, "model_type to 'SparseEncoder'"),
        (ABOUT, {"model_type": "CrossEncoder"}, "end with sentence_embedding"),
        (ABOUT, {"query_prefix": "[Q] "}, "query_prefix"),
        (ENCODER, {"transformer_task": "fill-mask"}, "transformer_task to 'fill-mask'"),
        (ENCODER, {"modality_config": {"text": POOLER}}, "modality_config.text.method_output_name"),
        (ENCODER, {"model_args": {"default_task": "a"}}, "model_kwargs.default_task"),
        (ENCODER, {"config_kwargs": {"no_such_key": 1}}, "no_such_key"),
        (ENCODER, {"processor_kwargs": {"add_eos_token": True}}, "processor_kwargs.add_eos_token"),
        (ENCODER, {"processing_kwargs": {"text": {"truncation": "only_first"}}}, "text.truncation"),
        (ENCODER, {"query_length": 32}, "query_length"),
        (ENCODER, {"tokenizer_name_or_path": "elsewhere"}, "tokenizer_name_or_path"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "activation own.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "Dense module"),
        ("3_Normalize/config.json", {"module_output_name": "unit"}, "end with unit"),
    ],
)
def test_a_key_that_is_not_served_is_named(embedder, file, changes, named):
    edit(embedder / file, **changes)
    with pytest.raises(LoadError, match=named):
        Checkpoint(LoadOptions(model=str(embedder)))


@pytest.mark.parametrize(
    ("index", "changes", "named"),
    [
        (0, {"type": "own.Transformer"}, "module own.Transformer"),
        (0, {"type": "sentence_transformers.models.Router"}, "Router module"),
        (0, {"path": "0_Transformer"}, "0_Transformer"),
        (1, {"type": "own.Pooling"}, "module own.Pooling"),
        (1, {"type": "sentence_transformers.models.Dense"}, "Dense module"),
    ],
)
def test_a_module_that_is_not_served_is_named(embedder, index, changes, named):
    modules = json.loads((listing := embedder / "modules.json").read_text())
    modules[index] |= changes
    listing.write_text(json.dumps(modules))
    with pytest.raises(LoadError, match=named):
        Checkpoint(LoadOptions(model=str(embedder), trust_remote_code=True))
