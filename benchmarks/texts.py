"""The prompts. Each round has its own, so that no cache holds what it is not meant to."""

import inspect
import random
from collections.abc import Callable

from tokenizers import Tokenizer

from tokenwire_backends.loading import fingerprint, host
from tokenwire_backends.python_generator import deltas
from tools.artifacts import hub_model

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
_FUNCTIONS: list[tuple[Callable[..., object], str, str]] = [
    (fingerprint.fingerprint_files, "digest", "hasher"),
    (host.usable_threads, "cpus", "allowed"),
    (deltas.read_yield, "shapes", "forms"),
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
    """In the chat format of SmolLM2. Equal seeds give equal texts."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self._tokenizer, self._seed = tokenizer, seed
        self._random = random.Random(seed)

    @staticmethod
    def tokenizer(model: str) -> Tokenizer:
        return Tokenizer.from_file(str(hub_model(model) / "tokenizer.json"))

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text).ids
        return ids

    def story(self, tokens: int) -> list[int]:
        """It differs from any other from its first tokens on."""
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
        """A function of this project to change, and the tokens that writing it again takes."""
        function, old, new = _FUNCTIONS[self._seed % len(_FUNCTIONS)]
        source = inspect.getsource(function)
        task = f"Task {self._seed}: rename `{old}` to `{new}` and write the whole function again."
        request = self.encode(f"{task}\n\n```python\n{source}```")
        # A small model that is not given the first line writes some other program.
        first_line, rest = source.split("\n", 1)
        return self.question(request, f"```python\n{first_line}"), len(self.encode(rest))
