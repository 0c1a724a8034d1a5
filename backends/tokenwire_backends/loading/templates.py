"""The chat templates that a transformers tokenizer carries: one, or several by name."""

from typing import Any


def named_template(tokenizer: Any, name: str) -> str | None:
    template = getattr(tokenizer, "chat_template", None)
    templates = template if isinstance(template, dict) else {"default": template}
    return templates.get(name)
