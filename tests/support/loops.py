"""Yield loops, loaders and extensions for the server to import."""

import asyncio
import ctypes
import json
import threading
import time
from types import SimpleNamespace

from tools import artifacts

WORDS = ["red", " green", " blue"]
TEXTS = ["red", "red green", "red green blue"]
SENTENCE = "This loop yields one character at a time."


def load_tokenizer():
    from transformers import AutoTokenizer

    return object(), AutoTokenizer.from_pretrained(artifacts.hub_model())


def load_named_templates():
    model, tokenizer = load_tokenizer()
    tokenizer.chat_template = {"tool_use": "Tools", "default": "Q: {{ messages[0].content }}"}
    return model, tokenizer


def replay(prompt):
    """Yield what the prompt lists, as JSON; a list stands for a pair."""
    for item in json.loads(prompt):
        if item == "!":
            raise ValueError("secret detail")
        yield tuple(item) if isinstance(item, list) else item


async def replay_async(prompt):
    for item in replay(prompt):
        await asyncio.sleep(0)
        yield item


def spells(messages):
    yield from SENTENCE


def widespread(model, tokenizer, params, device, context_len, stream_interval=2, **others):
    seen = [type(model).__name__, tokenizer.eos_token, params, device, context_len, stream_interval]
    text = json.dumps(seen).replace("@", "\\u0040")  # A bare "@" would act as the stop sequence.
    yield {"text": text, "usage": {"completion_tokens": 1}, "finish_reason": None}


def by_keyword(messages, temperature=0.7, seed=None, max_new_tokens=None, greeting="unset"):
    yield json.dumps([messages, temperature, seed, max_new_tokens, greeting])


def truncating(tokenizer, prompt):
    tokenizer(prompt, truncation=True, max_length=2)
    yield prompt


def echo(prompt, temperature=1.0):
    yield prompt


def needs_temperature(prompt, temperature):
    yield prompt


def takes_anything(prompt, **options):
    yield json.dumps(options)


def load_small_model():
    return SimpleNamespace(config=SimpleNamespace(n_positions=512)), None


class LlamaEngine:
    """A common shape of engine. Its loop yields the prompt's count, and at last the whole count."""

    def __init__(self, threads):
        self.threads, self.model, self.tokenizer = threads, None, None

    def load_model(self, model_path, n_ctx=512):
        from llama_cpp import Llama

        self.model = self.tokenizer = Llama(
            model_path, n_ctx=n_ctx, n_threads=self.threads, verbose=False
        )

    def apply_chat_template(self, messages):
        turns = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        return "".join(turns) + "<|im_start|>assistant\n"

    def stream(self, prompt, temperature, max_new_tokens=64, **ignored):
        text, count = "", len(self.model.tokenize(prompt.encode(), special=True))
        options = {"temperature": temperature, "max_tokens": max_new_tokens, "stream": True}
        for chunk in self.model.create_completion(prompt, **options):
            text += chunk["choices"][0]["text"]
            yield text, count
        yield text, count + len(self.model.tokenize(text.encode(), add_bos=False))


class Parrot:
    """An engine with no model, whose parts come in their other forms."""

    def load_model(self):
        self.greeting = "Hello"

    def tokenizer(self):
        return SimpleNamespace(encode=str.split)

    @staticmethod
    def apply_chat_template(conversation, tokenize=True, add_generation_prompt=False):
        said = [m["content"] for m in conversation if m["role"] != "system"]
        return [0] if tokenize else " | ".join(said) + " >" * add_generation_prompt

    def speak(self, prompt, stop):
        yield f"{self.greeting} {prompt}"


parrot = Parrot()


class Endless:
    """An endless loop that tells a test how many calls are inside it."""

    def __init__(self):
        self.inside = self.most_inside = 0
        self.may_leave = threading.Event()

    def plain(self, prompt):
        self._enter()
        try:
            while True:
                yield "word "
                self.may_leave.wait(0.001)
        finally:
            self.may_leave.wait()
            self.inside -= 1

    async def waiting(self, prompt):
        self._enter()
        try:
            yield "word "
            await asyncio.Event().wait()
        finally:
            self.inside -= 1

    def _enter(self):
        self.inside += 1
        self.most_inside = max(self.most_inside, self.inside)


endless = Endless()


class Shout:
    """An extension with state for each request."""

    def __init__(self):
        self.characters = 0

    def on_input(self, text, role):
        if "input" in text:
            raise ValueError("secret detail")
        return text.replace("colour", "color") + ("!" if role == "user" else "")

    def on_tokens(self, ids):
        return [*ids, 99_999] if len(ids) == 5 else [7, *ids]

    def on_output(self, text, last):
        if "boom" in text:
            return None
        self.characters += len(text)
        return text.upper() + (f" ({self.characters})" if last else "")


class _Brackets:
    def on_output(self, text, last):
        return text.replace("(", "[").replace(")", "]")


brackets = _Brackets()


def freezes_the_interpreter(prompt):
    ctypes.PyDLL(None).sleep(3600)
    yield ""


def quotes_its_prompt(prompt):
    if prompt.startswith("raise"):
        raise KeyError(prompt)
    yield prompt


def slows_to_a_halt(prompt):
    for _ in range(30):
        time.sleep(0.1)
        yield "."
    time.sleep(10)
