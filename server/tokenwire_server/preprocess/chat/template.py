"""Render a conversation with a Jinja chat template, as transformers would, in the sandbox."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from tokenwire.text_files import decode
from tokenwire_server.core.errors import CallError, Reason, StartupError, invalid
from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.preprocess.chat.conversation import IMAGE_STAND_IN, Entry

_BUILT_IN = resources.files(__package__) / "templates"
# This marks where the final message ends. No request can hold it, since it is a lone surrogate.
_END_OF_CONTENT = "\udfff"
# `ensure_ascii` must spare the lone surrogates, which stand in for other characters and for images.
_ESCAPED = re.compile("[^\x00-\x7e\ud800-\udfff]+")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_TYPES_WITHOUT_INTERNALS = frozenset({str, list, dict, LoopContext, Namespace})


class _Style(NamedTuple):
    takes_parts: bool = False  # A template for images may drop a content that is not a list.
    needs_tools: bool = False  # A template for tools may fail unless they are a list.


_STYLES = (_Style(), _Style(takes_parts=True), _Style(needs_tools=True))


class ChatTemplate:
    def __init__(self, source: str, functions: Mapping[str, object] | None = None) -> None:
        """It raises `jinja2.TemplateSyntaxError`."""
        self.hash = hashlib.sha256(source.encode()).hexdigest()
        self.source = source
        environment = _environment()
        environment.globals |= functions or {}
        self._template = environment.from_string(source)
        tree = environment.parse(source)
        constants = (node.value for node in tree.find_all(nodes.Const))
        texts = [*constants, *(node.data for node in tree.find_all(nodes.TemplateData))]
        self.literals = frozenset(text for text in texts if isinstance(text, str))
        self.variables = frozenset(meta.find_undeclared_variables(tree))
        self._image_text = ""
        self._style = next(filter(self._shows_content, _STYLES), _STYLES[0])
        self._image_text = self._written_for_an_image()

    def render(
        self,
        messages: Sequence[Entry],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool = False,
        image_marker: str = "",
    ) -> str:
        """Return the prompt, with each image's stand-in where the template has put that image."""
        contents = (message["content"] or "" for message in messages)
        images = [image for content in contents for image in IMAGE_STAND_IN.findall(content)]
        if continue_final_message:
            text = self._render_open(messages, variables, add_generation_prompt)
        else:
            text = self._render(messages, variables, add_generation_prompt, self._style)
        if images and self._image_text:
            text = self._with_stand_ins(text, images, image_marker)
        if images and sorted(IMAGE_STAND_IN.findall(text)) != sorted(images):
            message = "the chat template would drop or repeat an image; put it in a user's message"
            raise CallError(Reason.TEMPLATE_REJECTED, message, field="chat.messages")
        return text

    def _render_open(
        self, messages: Sequence[Entry], variables: Mapping[str, Any], add_generation_prompt: bool
    ) -> str:
        *earlier, final = messages
        marked = {**final, "content": f"{final['content']}{_END_OF_CONTENT} "}
        rendered = self._render([*earlier, marked], variables, add_generation_prompt, self._style)
        text, found, rest = rendered.rpartition(_END_OF_CONTENT)
        if not found:
            raise invalid("chat.continue_final_message", "the template drops the final message")
        text = text.replace(_END_OF_CONTENT, "")
        # If the space after the mark is gone, the template trims messages.
        return text if rest.startswith(" ") else text.rstrip()

    def _with_stand_ins(self, text: str, images: list[str], marker: str) -> str:
        if len(runs := text.split(self._image_text)) > len(images) + 1:
            message = f"a text holds {self._image_text}, which marks an image; remove it"
            raise CallError(Reason.TEMPLATE_REJECTED, message, field="chat.messages")
        if len(runs) <= len(images):
            return text
        marker = marker if marker and marker in self._image_text else self._image_text
        written = [self._image_text.replace(marker, image, 1) for image in images]
        return "".join(map("".join, zip(runs, [*written, ""], strict=True)))

    def _shows_content(self, style: _Style) -> bool:
        return "Is it here?" in self._render_question("Is it here?", style)

    def _written_for_an_image(self) -> str:
        """Return the text of an image part. If there is none, stand-ins pass through as text."""
        first, second = ({"type": "text", "text": text} for text in ("Zebra", "Quail"))
        without = self._render_question([first, second], self._style)
        shown = self._render_question([first, {"type": "image"}, second], self._style)
        # A template that knows nothing of parts prints the list itself.
        if not (without and shown) or "'type'" in shown or '"type"' in shown:
            return ""
        start = len(os.path.commonprefix([without, shown]))  # noqa: RUF071
        return shown[start : start + len(shown) - len(without)].strip()

    def _render_question(self, content: object, style: _Style) -> str:
        tokens = dict.fromkeys(("bos_token", "eos_token"), "")
        with suppress(CallError):
            return self._render([{"role": "user", "content": content}], tokens, True, style)
        return ""

    def _render(
        self,
        messages: Sequence[Entry],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        style: _Style,
    ) -> str:
        # Some templates change their messages in place.
        copies = [dict(message) for message in messages]
        for message in copies:
            if isinstance(content := message["content"] or "", list):
                continue
            if self._image_text and IMAGE_STAND_IN.search(content):
                message["content"] = list(map(_part, filter(None, IMAGE_STAND_IN.split(content))))
            elif style.takes_parts:
                message["content"] = [{"type": "text", "text": content}]
        pieces = self._pieces(
            {"documents": None, **variables},
            tools=variables.get("tools") or ([] if style.needs_tools else None),
            messages=copies,
            add_generation_prompt=add_generation_prompt,
        )
        rendered = []
        for piece in pieces:
            # Some templates take time in the square of the number of messages.
            raise_if_cancelled()
            rendered.append(piece)
        return "".join(rendered)

    def _pieces(self, variables: Mapping[str, Any], **ours: object) -> Iterator[str]:
        try:
            yield from self._template.generate(variables, **ours)
        except Exception as error:
            message = f"the chat template refused the conversation: {error}"
            raise CallError(Reason.TEMPLATE_REJECTED, message, field="chat.messages") from error


def _part(run: str) -> Entry:
    return {"type": "image"} if IMAGE_STAND_IN.match(run) else {"type": "text", "text": run}


def built_in_names() -> list[str]:
    return sorted(file.name.removesuffix(".jinja") for file in _BUILT_IN.iterdir())


def built_in(name: str) -> ChatTemplate | None:
    if name not in built_in_names():
        return None
    return ChatTemplate((_BUILT_IN / f"{name}.jinja").read_text("utf-8"))


def load_template(name_or_path: str) -> ChatTemplate:
    """Load the operator's template, which is a built-in one or a file."""
    if template := built_in(name_or_path):
        return template
    where = f"--chat-template {name_or_path}"
    try:
        # Replicas must agree on the hash, however the file was saved.
        source = _unwrapped(decode(Path(name_or_path).expanduser().read_bytes()))
        template = ChatTemplate(source)
    except OSError as error:
        choices = ", ".join(built_in_names())
        raise StartupError(f"{where}: {error.strerror}; give a file or one of {choices}") from error
    except ValueError as error:
        raise StartupError(f"{where}: {error}") from error
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"{where}, line {error.lineno}: {error.message}") from error
    if "messages" not in source:
        raise StartupError(f"{where}: it never uses `messages`; give a Jinja chat template")
    return template


def _unwrapped(text: str) -> str:
    """Take the template out of a `chat_template.json` or a `tokenizer_config.json`."""
    if not re.match(r'\s*\{\s*"', text):
        return text
    source = json.loads(text).get("chat_template")
    if isinstance(source, list):
        named = (each for each in source if isinstance(each, dict))
        source = next(
            (each.get("template") for each in named if each.get("name") == "default"), None
        )
    if not isinstance(source, str):
        raise ValueError("it is JSON, but holds no default `chat_template`")
    return source


class _GenerationTag(Extension):
    """`{% generation %}` marks the text that training should score. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it per instance)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(SandboxedEnvironment):
    """Jinja's sandbox, but quick on what a template reads for each message."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in _TYPES_WITHOUT_INTERNALS:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _environment() -> jinja2.Environment:
    # Unlike in transformers, a template may change a list, as Kimi's does.
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    # Jinja's own filter would have each text that is added to its result escaped for HTML.
    environment.filters["safe"] = str
    environment.globals["raise_exception"] = _refuse
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys; models were trained on neither."""
    text = json.dumps(value, ensure_ascii=False, default=_items, **layout)
    return _ESCAPED.sub(lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


def _items(value: object) -> list[Any]:
    """Filters such as `map` give an iterator."""
    if not isinstance(value, Iterator):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return list(value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
