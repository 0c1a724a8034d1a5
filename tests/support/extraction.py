"""Extractions that SmolLM2-135M gets right only if its grammar lets it write a space."""

import json

from tests.support.http_client import CHAT, Call
from tests.support.reference import user
from tests.support.schemas import record

RIGHT = [{"customer": "Maria Lopez", "order": 5179}, {"customer": "Tom Baker", "order": 20846}]
_SCHEMA = record(customer={"type": "string"}, order={"type": "integer"})
_QUESTION = 'Extract JSON with customer, order: "This is {customer}, order {order} never came."'


def over_grpc_and_http(client, server):
    chats, options = [user(_QUESTION.format(**each)) for each in RIGHT], {"temperature": 0}
    values = [client.complete(messages=c, json_schema=_SCHEMA, **options).parsed for c in chats]
    options["response_format"] = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
    replies = (Call(server, CHAT, {"messages": chat, **options}).json for chat in chats)
    return values + [json.loads(reply["choices"][0]["message"]["content"]) for reply in replies]
