"""The remote code of a stand-in ChatGLM checkpoint. It has the real `stream_chat` signatures, and
answers with the arguments that it was given. Like the real code, it breaks on transformers 5.

Each character is one token, and so is each control token."""

import json

import torch
import transformers

GMASK, SOP, ROLE = 1, 2, 3


class Config(transformers.PretrainedConfig):
    model_type = "chatglm"


class Pairs(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(1, 1)

    def stream_chat(
        self, tokenizer, query, history=None, max_length=2048, do_sample=True, **kwargs
    ):
        from transformers.generation.beam_search import BeamScorer  # noqa: F401 (gone in 5)

        ids, process = self.prompt_ids(tokenizer, query, history), kwargs.pop("logits_processor")
        answer = json.dumps([query, history, do_sample, kwargs])
        if query == "When?":
            answer = "It was in [[训练时间]], see [1] and ["
        for end in range(0, len(answer) + 5, 5):
            process(torch.tensor([ids + [0] * end]), torch.zeros(1, 256))
            text = answer[:end].replace("[[训练时间]]", "2023年")
            yield text, [*history, (query, text)]

    def prompt_ids(self, tokenizer, query, history):
        rounds = enumerate([*history, (query, "")], 1)
        return tokenizer.encode(
            "\n\n".join(f"[Round {n}]\n\n问：{q}\n\n答：{a}" for n, (q, a) in rounds)
        )


class Roles(Pairs):
    def stream_chat(self, tokenizer, query, history=None, role="user", **kwargs):
        yield from super().stream_chat(tokenizer, query, history, **kwargs)

    def prompt_ids(self, tokenizer, query, history):
        ids = tokenizer.encode("")
        for text in (*(message["content"] for message in history), query):
            ids += [ROLE, *tokenizer.encode(f"\n{text}", add_special_tokens=False)]
        return [*ids, ROLE]


class Tokenizer(transformers.PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {chr(code): code for code in range(256)}

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [GMASK, SOP, *token_ids_0]

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token[0]) % 256
