"""The requests of `/tokenize` and `/detokenize`, in vLLM's shapes."""

from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.api.http.openai.chat_completions import read_chat
from tokenwire_server.api.http.requests import RequestBuilder, Sources
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import DetokenizeRequest, Request


def read_tokenize(body: Fields, model: ServedModel) -> tuple[Request, Sources, bool]:
    """The last value tells whether each token's spelling is wanted too."""
    builder, spells = RequestBuilder(body, model), bool(body.take("return_token_strs", bool))
    builder.read_truncation()
    builder.read("stopping.max_tokens", "max_tokens", Int32)  # A cut prompt leaves room for it.
    if "messages" in body:
        return read_chat(builder).build(streams=False), builder.sources, spells
    body.rename("prompt", "content", "inputs")
    body.take("add_generation_prompt", bool)  # Clients send it with either kind of input.
    builder.read_bos(default=True)
    return builder.build(prompt=body.need("prompt", str)), builder.sources, spells


def read_detokenize(body: Fields, model: ServedModel) -> tuple[DetokenizeRequest, Sources]:
    RequestBuilder(body, model)  # It checks the model's name.
    body.rename("tokens", "ids")
    keeps = not body.take("skip_special_tokens", bool)
    request = DetokenizeRequest(
        token_ids=body.need("tokens", list[Int32]), keep_special_tokens=keeps
    )
    return request, Sources(token_ids="tokens")
