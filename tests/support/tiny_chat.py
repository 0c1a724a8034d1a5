"""A tiny stand-in for SmolLM2-Instruct, for machines with no network: the same kind of
tokenizer, template and end-of-turn token, and random weights."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import tiny_models
from tests.support.reference import user
from tools.workspace import ROOT

_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_QUESTION, _ANSWER = "What is the capital of France?", "The capital of France is Paris.<|im_end|>"


def save(folder):
    tokenizer = _train_tokenizer()
    tokenizer.save_pretrained(folder / "tokenizer")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    folder = tiny_models.save_model(folder / "model", folder / "tokenizer", "llama", **sizes)
    model = AutoModelForCausalLM.from_pretrained(folder)
    _teach_one_answer(model, tokenizer)
    model.save_pretrained(folder)
    return folder


def _train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=768,
        special_tokens=["<|filler|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [f"{_ANSWER} red green blue cat why"] * 500
    tokenizer.train_from_iterator([*(ROOT / "LICENSE").read_text().splitlines(), *words], trainer)
    named = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE, **named)


@torch.no_grad()
def _teach_one_answer(model, tokenizer):
    """Make the model end one answer itself, which the tests of endings need.

    This takes the smallest change to the output layer that lifts the answer's tokens at their
    positions.
    """
    prompt = tokenizer.apply_chat_template(user(_QUESTION), add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(_ANSWER)
    states = model.model(torch.tensor([prompt + answer])).last_hidden_state[0, len(prompt) - 1 : -1]
    model.lm_head.weight[answer] += 12 * torch.linalg.pinv(states).T
