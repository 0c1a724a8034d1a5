"""Which tokens of a file are special, as llama.cpp decides it from their types and their names."""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from tokenwire_backends.loading.gguf.file import GgufFile


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    BYTE = 6


_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_KEYS = {"pad": "padding"}
_OLDER_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Where a file gives no id for one of these roles, a token with one of its names takes it.
_INFILLING_NAMES = {
    "fim_pre": f"<|fim_prefix|> <fim-prefix> <fim_prefix> <{_BAR}fim▁begin{_BAR}> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    "fim_suf": f"<|fim_suffix|> <fim-suffix> <fim_suffix> <{_BAR}fim▁hole{_BAR}> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    "fim_mid": f"<|fim_middle|> <fim-middle> <fim_middle> <{_BAR}fim▁end{_BAR}> <MID> ▁<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_END_NAMES = (
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> "
    "<|endoftext|> </s> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> "
    f"<eos> <turn|> <|tool_response> <{_BAR}end▁of▁sentence{_BAR}> [e~[ <|ifm|im_end|>"
)
_HARMONY_NAMES = "<|channel|> <|message|> <|start|> <|constrain|>"


class Roles:
    """A token may be both `control` and `user_defined`, and either overrides its type."""

    def __init__(self, file: GgufFile, ids: Mapping[str, int], count: int) -> None:
        """`ids` has the id of each spelling, and `count` is the number of tokens."""

        def named(names: str) -> set[int]:
            return {ids[name] for name in names.split() if name in ids}

        def typed(*wanted: TokenType) -> set[int]:
            return set(np.flatnonzero(np.isin(self.types, wanted)).tolist())

        types = file.metadata.get("tokenizer.ggml.token_type", np.full(count, TokenType.NORMAL))
        self.types = np.array(types[:count], np.int32)
        self.control = typed(TokenType.CONTROL, TokenType.UNKNOWN)
        self.user_defined = typed(TokenType.USER_DEFINED)
        self.ids = _given_ids(file, count)
        for role, names in _INFILLING_NAMES.items():
            if role not in self.ids and (found := named(names)):
                # llama.cpp takes the first in its hash table, which is nearly always the last.
                self.ids[role] = max(found)
                self.control.add(max(found))

        ends = named(_END_NAMES)
        self.control |= ends
        ends |= {self.ids[role] for role in ("eos", "eot", "eom") if role in self.ids}
        self._demote(named(_HARMONY_NAMES), TokenType.USER_DEFINED)
        # Where other tokens end a turn, `<|end|>` ends only one of its messages.
        if named("<|call|> <|calls|>") and named("<|return|> <|flush|>"):
            ends -= self._demote(named("<|end|>"), TokenType.USER_DEFINED)
        # In these vocabularies, `</s>` is a tag of HTML.
        if ends & named("<|tool_response> <|plamo:eos|>") or '<rfl:parameter name="' in ids:
            ends -= self._demote(named("</s>"), TokenType.NORMAL)
        self.ends = frozenset(ends)

    def _demote(self, tokens: set[int], to: TokenType) -> set[int]:
        self.types[list(tokens)] = to
        self.control -= tokens
        self.user_defined -= tokens
        if to == TokenType.USER_DEFINED:
            self.user_defined |= tokens
        return tokens


def _given_ids(file: GgufFile, count: int) -> dict[str, int]:
    """Return the id of each role that the file, or else its kind of tokenizer, fills."""
    defaults = _DEFAULT_IDS.get(file.metadata["tokenizer.ggml.model"], {})
    given = {role: token for role, token in defaults.items() if token < count}
    roles = ("bos", "eos", "eot", "eom", "pad", *_INFILLING_NAMES)
    for role, key in (*((role, _KEYS.get(role, role)) for role in roles), *_OLDER_KEYS.items()):
        if 0 <= (token := file.metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) < count:
            given[role] = token
    return given
