"""HTTP as it is on the wire, with the standard library alone."""

import http.client
import json
import socket
from functools import cached_property
from urllib.parse import urlsplit

from tests.support.servers import TIMEOUT

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)


def body_for(path, text="Hi", max_tokens=3, **fields):
    """Return the least that an API needs, in its own names."""
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens, **fields}
    if path == COMPLETIONS:
        return {"prompt": text, "max_tokens": max_tokens, **fields}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, **fields}


class Call:
    """A request that has been sent. Its response is read only as a test asks for it."""

    def __init__(self, server, path, body=None, headers=None, *, verb=None, tls=None):
        self.connection = connect(server, tls)
        payload = json.dumps(body).encode() if isinstance(body, dict | list) else body
        verb = verb or ("GET" if body is None else "POST")
        self.connection.request(verb, path, payload, headers or {})
        self.socket = self.connection.sock

    @cached_property
    def response(self):
        return self.connection.getresponse()

    @property
    def status(self):
        return self.response.status

    @property
    def headers(self):
        return self.response.headers

    @cached_property
    def text(self):
        try:
            return self.response.read().decode()
        finally:
            self.connection.close()

    @cached_property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        """Give the data of each event. The end marker of OpenAI's streams stays a string."""
        data = [line[6:] for line in self.text.splitlines() if line.startswith("data: ")]
        return [each if each == "[DONE]" else json.loads(each) for each in data]

    def close(self):
        if "response" in vars(self):
            self.response.close()
        self.connection.close()


def connect(server, tls=None):
    url = server if isinstance(server, str) else server.url
    if url.startswith("unix:"):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(TIMEOUT)
        connection.sock.connect(url.removeprefix("unix:"))
        return connection
    if tls:
        return http.client.HTTPSConnection(urlsplit(url).netloc, timeout=TIMEOUT, context=tls)
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT)


def answer_text(path, answer):
    if path == RESPONSES:
        messages = [item for item in answer["output"] if item["type"] == "message"]
        return "".join(part["text"] for item in messages for part in item["content"])
    if path == MESSAGES:
        return "".join(block.get("text", "") for block in answer["content"])
    [choice] = answer["choices"]
    return choice["text"] if path == COMPLETIONS else choice["message"]["content"]


def streamed_text(path, events):
    if path == RESPONSES:
        return "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    if path == MESSAGES:
        return "".join(e["delta"].get("text", "") for e in events if "delta" in e)
    choices = [choice for e in events if e != "[DONE]" for choice in e.get("choices", ())]
    if path == COMPLETIONS:
        return "".join(choice["text"] for choice in choices)
    return "".join(choice["delta"].get("content", "") for choice in choices)
