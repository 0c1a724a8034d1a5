"""The prompts. Each round has its own, so that no cache holds what it is not meant to."""

import ast
import random
from pathlib import Path

from tokenizers import Tokenizer

_PEOPLE = (
    "A sailor",
    "Two sisters",
    "The old judge",
    "My neighbour",
    "One young fox",
    "Her cousin",
)
_DEEDS = (
    "found a locked box",
    "lost a bet",
    "heard a strange bell",
    "met a stranger",
    "got a letter",
)
_PLACES = ("the harbour", "a night train", "the last orchard", "a frozen lake", "the city archive")
# Each round rewrites another function, because an n-gram index may remember an earlier answer.
_RENAMES = [
    ("import_reference", "module", "package"),
    ("usable_threads", "cpus", "allowed"),
    ("read_yield", "shapes", "forms"),
    ("fingerprint_files", "digest", "hasher"),
    ("ending_tokens", "endings", "stops"),
    ("log_failure", "chain", "causes"),
]

PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string", "maxLength": 40},
        "age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
        "home_city": {"type": "string", "maxLength": 40},
        "occupation": {"type": "string", "maxLength": 40},
    },
    "required": ["full_name", "age_in_years", "home_city", "occupation"],
    "additionalProperties": False,
}


class Texts:
    """A writer of prompts in SmolLM2's chat format. Equal arguments give equal texts."""

    def __init__(self, tokenizer: Tokenizer, workload: str, round_number: int) -> None:
        self._tokenizer, self._round = tokenizer, round_number
        self._random = random.Random(f"{workload} {round_number}")

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text).ids
        return ids

    def story(self, tokens: int) -> list[int]:
        """Write a text that differs from any other from its first tokens on."""
        pick = self._random.choice
        sentences = (f"{pick(_PEOPLE)} {pick(_DEEDS)} near {pick(_PLACES)}." for _ in range(tokens))
        opening = self._random.randrange(10**4, 10**5)
        return self.encode(f"{opening}. {' '.join(sentences)}")[:tokens]

    def turn(self, role: str, content: list[int]) -> list[int]:
        return [*self.encode(f"<|im_start|>{role}\n"), *content, *self.encode("<|im_end|>\n")]

    def question(self, content: list[int], answer_start: str = "") -> list[int]:
        return self.turn("user", content) + self.encode(f"<|im_start|>assistant\n{answer_start}")

    def extraction(self) -> list[int]:
        pick = self._random.choice
        name = f"{pick(('Ann', 'Omar', 'Mei', 'Lars'))} {pick(('Berg', 'Khan', 'Silva', 'Young'))}"
        job, city = pick(("nurse", "pilot", "baker")), pick(("Oslo", "Lima", "Cairo", "Perth"))
        text = f"{name}, a {self._random.randint(20, 70)}-year-old {job}, lives in {city}."
        task = "Extract full_name, age_in_years, home_city and occupation as JSON."
        return self.question(self.encode(f"{text}\n{task}"))

    def rewrite(self) -> tuple[list[int], int]:
        """Ask for a change to a function, and count the tokens that writing it again takes."""
        function, old, new = _RENAMES[self._round % len(_RENAMES)]
        source = _function_source(function)
        task = f"Task {self._round}: rename `{old}` to `{new}` and write the whole function again."
        request = self.encode(f"{task}\n\n```python\n{source}```")
        # A small model that is not given the first line writes some other program.
        first_line, rest = source.split("\n", 1)
        return self.question(request, f"```python\n{first_line}"), len(self.encode(rest))


def _function_source(name: str) -> str:
    module = Path(__file__).with_name("functions.txt").read_text(encoding="utf-8")
    functions = (node for node in ast.parse(module).body if isinstance(node, ast.FunctionDef))
    function = next(node for node in functions if node.name == name)
    return f"{ast.get_source_segment(module, function)}\n"
