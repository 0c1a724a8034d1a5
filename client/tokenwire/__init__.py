"""The Python client of Tokenwire.

from tokenwire import Client

with Client("localhost:50051") as client:
    for chunk in client.generate("Once upon a time", max_tokens=64):
        print(chunk.text, end="")
"""

from tokenwire._chats import Message, Tool
from tokenwire._client import AsyncClient, Client
from tokenwire._completion import Completion
from tokenwire._errors import IncompleteAnswer, TokenwireError
from tokenwire._requests import (
    EmbedOptions,
    GenerateOptions,
    PromptOptions,
    RerankOptions,
    ScoreOptions,
)
from tokenwire._transcript import messages_from_transcript
from tokenwire.v1.generation_pb2 import FinishReason

__all__ = [
    "AsyncClient",
    "Client",
    "Completion",
    "EmbedOptions",
    "FinishReason",
    "GenerateOptions",
    "IncompleteAnswer",
    "Message",
    "PromptOptions",
    "RerankOptions",
    "ScoreOptions",
    "TokenwireError",
    "Tool",
    "messages_from_transcript",
]
