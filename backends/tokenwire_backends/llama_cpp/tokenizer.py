"""The tokenizer inside a GGUF file."""

from tokenwire_backends.interface import Vocabulary
from tokenwire_backends.llama_cpp.bindings import Model


class GgufTokenizer:
    """A tokenizer that adds SentencePiece's leading space only at the start of a text.

    llama.cpp would add it after every special token too, but chat templates are written for
    transformers, which does not.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        pieces, special_ids = model.pieces(), model.special_ids()
        roles = {role: model.token_id(role) for role in ("bos", "eos", "pad")}
        # Where a file names no such token, llama.cpp fills in an id that is ordinary text.
        named = {role: token for role, token in roles.items() if token in special_ids}
        self.vocabulary = Vocabulary(
            pieces=pieces,
            special_ids=special_ids,
            bos_id=named.get("bos"),
            adds_bos=model.adds_bos,
            adds_space=model.expects_leading_space,
            named_tokens={
                f"{role}_token": pieces[token].decode(errors="replace")
                for role, token in named.items()
                if token is not None
            },
        )
        self._special_texts = tuple(self.vocabulary.special_tokens())

    def encode(self, text: str) -> list[int]:
        if not text.startswith(self._special_texts):
            text = self._at_start(text)
        return self._model.tokenize(text, parse_special=True)

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        text = text if after_special else self._at_start(text)
        return self._model.tokenize(text, parse_special=False)

    def _at_start(self, text: str) -> str:
        return f" {text}" if text and self.vocabulary.adds_space else text
