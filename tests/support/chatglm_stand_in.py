"""The remote code of a stand-in ChatGLM checkpoint. It has the real `stream_chat` signatures, and
answers with the arguments that it was given. Like the real code, it breaks on transformers 5."""

import json

import torch
import transformers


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

        answer = json.dumps([query, history, do_sample, kwargs])
        for end in range(0, len(answer) + 5, 5):
            yield answer[:end], [*history, (query, answer[:end])]


class Roles(Pairs):
    def stream_chat(self, tokenizer, query, history=None, role="user", **kwargs):
        yield from super().stream_chat(tokenizer, query, history, **kwargs)


class Tokenizer(transformers.PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {chr(code): code for code in range(256)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token[0]) % 256
