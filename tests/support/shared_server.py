"""A scripted model on a server that has the tenants `a` and `b`."""

import zlib

from tests.support.scrape import Scrape
from tests.support.servers import eventually
from tests.support.tenants import bearer
from tokenwire.v1 import generation_pb2 as pb


def mixing(ids):
    """Pick a token that depends on every token so far, so that a lost or repeated one shows."""
    return 300 + zlib.crc32(repr(ids).encode()) % 500


def continuation(prompt, length):
    ids = list(prompt)
    for _ in range(length):
        ids.append(mixing(ids))
    return ids[len(prompt) :]


class Shared:
    def __init__(self, model, server, client, metrics_address):
        self.model, self.runner, self.server, self.client = model, model.runner, server, client
        self.metrics = lambda: Scrape(f"http://{metrics_address}/metrics")

    def start(self, tenant, prompt=(7,), max_tokens=1000, **fields):
        request = pb.GenerateRequest(
            tokens={"ids": prompt}, stopping={"max_tokens": max_tokens}, **fields
        )
        return self.server.stub.Generate(request, metadata=[*bearer(tenant).items()])

    def step_until(self, condition):
        """Run the paused engine one step at a time."""
        while eventually(lambda: self.runner.blocked.is_set() or condition()) and not condition():
            self.runner.allow_step()
