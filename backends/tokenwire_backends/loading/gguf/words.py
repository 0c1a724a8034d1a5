"""How llama.cpp splits a text into words, for each value of `tokenizer.ggml.pre`."""

import re
from typing import NamedTuple


def _ranges(codes: str) -> str:
    """Return the inside of a character class, given its ranges in hexadecimal."""
    return re.sub(r"(\w+) ?", r"\\x{\1}", codes)


# llama.cpp has the tables of Unicode 15.1, where these characters of 16.0 have no category.
_TOO_NEW = _ranges(
    "897 1B4E-1B4F 1B7F 1C89-1C8A 2427-2429 31E4-31E5 A7CB-A7CD A7DA-A7DC 105C0-105F3 10D40-10D8F "
    "10EC2-10EFC 11380-113E2 116D0-116E3 11BC0-11BF9 11F5A 13460-143FA 16100-16139 16D40-16D79 "
    "18CFF 1CC00-1CEB3 1E5D0-1E5FF 1F8B2-1F8C1 1FA89-1FA8F 1FABE 1FAC6 1FADC-1FADF 1FAE9 "
    "1FBCB-1FBEF"
)
_DEEPSEEK_LETTERS = _ranges(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 "
    "388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA "
    "1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 "
    "1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB "
    "1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D "
    "212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A "
    "FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943"
)
_DEEPSEEK_PUNCTUATION = _ranges("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3001-3002")
# In llama.cpp, no range matches a space outside ASCII.
_DEEPSEEK_CJK = rf"[{_ranges('800-9FA5 AC00-D7FF')}&&\S]+"

_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT_2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_LLAMA_3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")
_QWEN_3_5 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
# llama.cpp knows the case of ASCII letters only, and counts any other letter as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_TEKKEN = rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT_4O = rf"{_CASED}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_DEEPSEEK_3 = (
    r"\p{N}{1,3}",
    f"[{_ranges('4E00-9FA5 3040-30FF')}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


class WordRules(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the parts that the one before it left.
    keeps_known_words: bool = False  # If true, a word that is a token needs no merges.
    adds_bos: bool = False  # A file may say otherwise.
    byte_level: bool = True  # If false, tokens are spelled as SentencePiece spells them.

    def expressions(self) -> list[str]:
        """Return the patterns in Oniguruma's syntax, with llama.cpp's categories."""
        category = re.compile(r"\\p\{\w\}")
        return [category.sub(lambda m: f"[{m[0]}&&[^{_TOO_NEW}]]", each) for each in self.patterns]


SENTENCEPIECE = WordRules((), adds_bos=True, byte_level=False)
# The runs of newlines that are tokens are taken out before its pattern applies.
GEMMA_4 = WordRules((r"\n+",), adds_bos=True, byte_level=False)

_RULES = {
    "default": WordRules((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}")),
    "falcon": WordRules((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling": WordRules((_GPT_2,)),
    "smollm starcoder refact command-r exaone": WordRules((r"\p{N}", _GPT_2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2": WordRules(
        (_LLAMA_3,), keeps_known_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": WordRules((_LLAMA_3,)),
    "qwen2 deepseek-r1-qwen stablelm2": WordRules((_QWEN_2,)),
    "qwen35": WordRules((_QWEN_3_5,)),
    "tekken pixtral": WordRules((_TEKKEN,), keeps_known_words=True, adds_bos=True),
    "gpt-4o llama4": WordRules((_GPT_4O,)),
    "deepseek-coder": WordRules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")),
    "deepseek-llm": WordRules(
        (
            r"[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            rf"\s?[{_DEEPSEEK_PUNCTUATION}]+",
            r"\s+\z",
            _DEEPSEEK_CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3": WordRules(_DEEPSEEK_3),
    "gemma4": GEMMA_4,
}
PRE_TOKENIZERS = {name: rules for names, rules in _RULES.items() for name in names.split()}
