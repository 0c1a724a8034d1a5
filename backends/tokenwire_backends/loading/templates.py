"""A model's chat templates: one, or several by name, in any of the files that have held them."""

import json
import logging
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


def named_template(tokenizer: Any, name: str) -> str | None:
    return _by_name(getattr(tokenizer, "chat_template", None)).get(name)


def folder_templates(folder: Path, tokenizer: Any) -> dict[str, str]:
    """Return the templates by name. A newer kind of file overrides an older one.

    The tokenizer alone will not do. It ignores `chat_template.json`, keeps a file's BOM, and drops
    the default template of its configuration if `additional_chat_templates/` holds any other.
    """
    if (default := folder / "chat_template.jinja").exists():
        templates = {"default": default.read_text("utf-8-sig")}
    else:
        templates = _in_json(folder / "tokenizer_config.json")
        templates = templates or _by_name(getattr(tokenizer, "chat_template", None))
        for_processor = _in_json(path := folder / "chat_template.json")
        if path.exists() and not for_processor:
            log.warning("%s has no chat_template in it, and is not used", path.name)
        # A processor's template is written for images, and may leave tools to the tokenizer's.
        own = templates.get("default", "")
        if "tools" in own and "tools" not in for_processor.get("default", own):
            templates.setdefault("tool_use", own)
        templates |= for_processor
    for path in folder.glob("additional_chat_templates/[!.]*.jinja"):
        templates[path.stem] = path.read_text("utf-8-sig")
    if len(templates) == 1:
        [templates["default"]] = templates.values()
    elif templates and "default" not in templates:
        names = ", ".join(sorted(templates))
        log.warning("none of the chat templates %s is the default; set --chat-template", names)
    return templates


def _in_json(path: Path) -> dict[str, str]:
    return _by_name(json.loads(path.read_bytes()).get("chat_template")) if path.exists() else {}


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    if isinstance(templates, dict):
        return dict(templates)
    return {"default": templates} if templates else {}
