"""The tokenizer inside a GGUF file."""

from tokenwire_backends.interface import Vocabulary
from tokenwire_backends.llama_cpp.bindings import Model


class GgufTokenizer:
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
            adds_space=any(pieces[token].startswith(b" ") for token in self.encode("a")),
            named_tokens={
                f"{role}_token": pieces[token].decode(errors="replace")
                for role, token in named.items()
                if token is not None
            },
        )

    def encode(self, text: str) -> list[int]:
        return self._model.tokenize(text, parse_special=True)

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        # llama.cpp treats text after a special token just like text at the start.
        return self._model.tokenize(text, parse_special=False)
