"""Turn text that holds no special token into ids, on the `tokenizers` library's BPE."""

from collections.abc import Sequence

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from tokenwire_backends.loading.gguf.merges import Merges
from tokenwire_backends.loading.gguf.words import WordRules

SPACE = "▁"


class Merger:
    def __init__(
        self, texts: Sequence[str], ids: dict[str, int], merges: Merges, rules: WordRules
    ) -> None:
        """`ids` has the id of each of `texts`. This adds the spares to it, to save a copy."""
        self._count, self._byte_level = len(texts), rules.byte_level
        spares = {text: token for token, text in enumerate(merges.spares, self._count)}
        self._spelled = {token: self._spell(text, ids) for text, token in spares.items()}
        ids |= spares
        lefts, rights = np.array([*texts, *spares], object)[merges.pairs.T]
        model = tokenizers.models.BPE(
            ids,
            list(zip(lefts, rights, strict=True)),
            byte_fallback=not rules.byte_level,
            ignore_merges=rules.keeps_known_words,
        )
        steps: list[pre_tokenizers.PreTokenizer] = [
            pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in rules.expressions()
        ]
        if rules.byte_level:
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        self._tokenizer = tokenizers.Tokenizer(model)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)

    def encode(self, texts: list[str]) -> list[list[int]]:
        if not self._byte_level:
            texts = [text.replace(" ", SPACE) for text in texts]
        # Unlike `encode`, the batch call releases the GIL.
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [self._without_spares(encoding.ids) for encoding in encodings]

    def _spell(self, text: str, ids: dict[str, int]) -> list[int]:
        if self._byte_level:
            names = [character for character in text if character.isascii()]
        else:
            names = [f"<0x{byte:02X}>" for byte in text.encode()]
        return [ids[name] for name in names if name in ids]

    def _without_spares(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) < self._count:
            return ids
        return [each for token in ids for each in self._spelled.get(token, (token,))]
