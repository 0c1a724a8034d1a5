"""`/v1/embeddings` in OpenAI's shapes, and `/v1/rerank` in those that Cohere and Jina share.

The options that those lack have the names of TEI or of vLLM. Other servers' names are synonyms.
"""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from tokenwire_backends import Capability
from tokenwire_backends.pooling import Vectors
from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.api.http.replies import new_id
from tokenwire_server.api.http.requests import Sources
from tokenwire_server.core import limits
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import EmbedRequest, Rank, RerankRequest, Result
from tokenwire_server.preprocess.validation import check_model_name

R = TypeVar("R")

_MOST_BYTES_OF_A_VALUE = {"float": 24, "base64": 6}
# LangChain sends the ids of OpenAI's own tokenizer, which would give vectors of nonsense.
_NO_IDS = "must be text, not token ids; in LangChain, set check_embedding_ctx_length=False"
# Models name their prompts for queries and for documents in any of these ways, and so do callers.
_QUERY = ("query", "search_query", "retrieval.query")
_DOCUMENT = ("document", "passage", "corpus", "search_document", "retrieval.passage")


class Reading(NamedTuple, Generic[R]):
    request: R
    sources: Sources
    encode: Callable[[Any], bytes]  # It turns the service's result into the response's body.


def read_embeddings(body: Fields, model: ServedModel) -> Reading[EmbedRequest]:
    shared = _shared_options(body, model, Capability.EMBED)
    body.rename("input", "inputs")
    body.rename("dimensions", "output_dimension")
    given = body.peek("input")
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise body.unsupported("input", _NO_IDS)
    inputs = [body.need("input", str)] if isinstance(given, str) else body.need("input", list[str])
    limits.check_size("input", inputs, limits.INPUTS)
    encoding = body.word("encoding_format", *_MOST_BYTES_OF_A_VALUE, default="float")
    dimensions, normalize = body.take("dimensions", Int32), _read_normalize(body)
    request = EmbedRequest(inputs=inputs, dimensions=dimensions, normalize=normalize, **shared)
    size = len(inputs) * model.embedding_size(dimensions) * _MOST_BYTES_OF_A_VALUE[encoding]
    limits.check_response(size, "send fewer inputs, or ask for base64", over_http=True)
    sources = Sources({f"inputs[{i}]": f"input[{i}]" for i in range(len(inputs))}, inputs="input")
    if isinstance(given, str):
        sources["inputs[0]"] = "input"
    return Reading(request, sources, partial(_encode_embeddings, model.name, encoding))


def read_rerank(body: Fields, model: ServedModel) -> Reading[RerankRequest]:
    shared = _shared_options(body, model, Capability.RERANK)
    body.rename("documents", "texts")
    body.rename("return_documents", "return_text")
    body.rename("top_n", "top_k")
    raw_scores = (body.take("raw_scores", bool), body.take("use_activation", bool) is False)
    if isinstance(given := body.peek("documents"), list) and given and isinstance(given[0], dict):
        texts = [each.need("text", str) for each in body.objects("documents", limits.INPUTS)]
    else:
        limits.check_size("documents", texts := body.need("documents", list[str]), limits.INPUTS)
    request = RerankRequest(
        query=body.need("query", str),
        texts=texts,
        raw_scores=any(raw_scores),
        top_n=body.take("top_n", Int32) or None,  # In vLLM, 0 stands for all.
        **shared,
    )
    sources = Sources({f"texts[{i}]": f"documents[{i}]" for i in range(len(texts))})
    sources["texts"] = "documents"
    returned = None if body.take("return_documents", bool) is False else texts
    return Reading(request, sources, partial(_encode_ranks, model.name, returned))


def _shared_options(body: Fields, model: ServedModel, task: Capability) -> dict[str, Any]:
    check_model_name(body.take("model", str) or "", model)
    model.require_task(task)
    body.rename("truncate", "truncation")
    to_fit, truncates = body.take("truncate_prompt_tokens", Int32), body.take("truncate", bool)
    if to_fit not in (None, -1, model.info.context_length):
        raise body.unsupported("truncate_prompt_tokens", "takes only -1, which cuts to the context")
    body.rename("truncation_side", "truncation_direction")
    side = "left" if model.pooling and model.pooling.cuts_start else "right"
    why = f"can only be {side}, which is where this model cuts a text"
    body.refuse("truncation_side", why, side, side.title())
    return {"truncate": bool(to_fit or truncates), "prompt_name": _read_prompt_name(body, model)}


def _read_prompt_name(body: Fields, model: ServedModel) -> str | None:
    """`input_type` and `task` say what the texts are for, which picks one of the prompts."""
    body.discard("task", "embed", "")
    body.rename("input_type", "task")
    name, use = body.take("prompt_name", str), body.take("input_type", str)
    if not use:
        return name
    prompts = model.pooling.prompts if model.pooling else {}
    synonyms = next((each for each in (_QUERY, _DOCUMENT) if use in each), ())
    if synonyms and not any(prompts.values()):
        return name  # A symmetric model takes queries and documents as they are.
    candidates = [each for each in (use, *synonyms) if each in prompts]
    if name in candidates:
        return name
    # sentence-transformers saves an empty `document` beside a model's own `passage`.
    found = next(iter([*filter(prompts.get, candidates), *candidates]), None)
    if found is None and use in _DOCUMENT and prompts.keys() & _QUERY:
        found = ""  # A model that marks only its queries takes documents as they are.
    if found is None:
        known = ", ".join(sorted(prompts)) or "none"
        raise body.unsupported(
            "input_type", f"there is no prompt for {use!r}; this model has {known}"
        )
    if name not in (None, found):
        raise invalid(
            body.path_of("input_type"), "disagrees with prompt_name; send only one of them"
        )
    return found


def _read_normalize(body: Fields) -> bool | None:
    body.rename("normalize", "normalized", "use_activation")
    normalize, norm = body.take("normalize", bool), body.take("embd_normalize", Int32)
    if norm not in (None, -1, 2):
        raise body.unsupported("embd_normalize", "can only be 2, or -1 for no normalising")
    return norm == 2 if norm else normalize


def _encode_embeddings(model_name: str, encoding: str, result: Result[Vectors]) -> bytes:
    def encoded(vector: Vectors) -> object:
        if encoding == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return msgspec.Raw(msgspec.json.encode(vector.tolist()))

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(result.value)
    ]
    answer = {"object": "list", "model": model_name, "data": data, "usage": _usage(result)}
    return msgspec.json.encode(answer)


def _encode_ranks(model_name: str, texts: list[str] | None, result: Result[list[Rank]]) -> bytes:
    results = [
        {"index": place, "relevance_score": score}
        | ({"document": {"text": texts[place]}} if texts else {})
        for place, score in result.value
    ]
    head = {"id": new_id("rerank-"), "model": model_name}
    return msgspec.json.encode({**head, "results": results, "usage": _usage(result)})


def _usage(result: Result[Any]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), result.usage.prompt_tokens)
