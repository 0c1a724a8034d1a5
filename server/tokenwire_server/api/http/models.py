"""Describe the model and its adapters, with the fields of both APIs in one object."""

import time
from datetime import UTC, datetime

from tokenwire_server.api.http.replies import Json
from tokenwire_server.core.model import ServedModel
from tokenwire_server.preprocess.validation import check_model_name

_CREATED = int(time.time())  # Both APIs require a date, and the server's start is the one we know.


def listed(model: ServedModel) -> Json:
    names = [model.name, *sorted(model.info.adapters)]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return {"object": "list", "data": [described(model, name) for name in names], **page}


def described(model: ServedModel, name: str) -> Json:
    if name not in model.info.adapters:
        check_model_name(name, model)
    name = name or model.name
    context = model.info.context_length - model.info.adapters.get(name, 0)
    for_openai = {"object": "model", "created": _CREATED, "owned_by": "tokenwire"}
    for_vllm = {"max_model_len": context, "parent": None if name == model.name else model.name}
    for_anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(_CREATED, UTC),
        "lifecycle": "active",
        "max_input_tokens": context - 1,
    }
    return {"id": name, **for_openai, **for_vllm, **for_anthropic}


def tokenizer_info(model: ServedModel) -> Json:
    """lm-eval reads the special tokens here."""
    return {**model.vocabulary.named_tokens, "model_max_length": model.info.context_length}
