"""The process from which grammar workers are forked, and the loop of a worker.

It builds llguidance's token trie once, so that a new worker is ready in a few milliseconds.
"""

import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import NoReturn

from llguidance import LLTokenizer, TokenizerWrapper

from tokenwire_backends.errors import ConstraintFailed
from tokenwire_server.constraints.guesses import Guesser
from tokenwire_server.constraints.matcher import Matchers
from tokenwire_server.schemas.validator import Validators

# vLLM compiles the grammar again on a stack of 8 MiB, which what passes here cannot overflow.
_STACK_BYTES = 6 * 2**20
_CACHED_TEXTS = 1024


class _RemoteTokenizer:
    """A tokenizer as llguidance wants it. A worker asks the server to encode each text."""

    server: Connection | None = None
    bos_token_id = None

    def __init__(
        self, pieces: Sequence[bytes], special_ids: Sequence[int], end_ids: Sequence[int]
    ) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = pieces, special_ids, min(end_ids)
        self._encode = lru_cache(_CACHED_TEXTS)(self._ask)

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text) if self.server else []

    def _ask(self, text: bytes) -> list[int]:
        assert self.server
        self.server.send(text)
        ids: list[int] = self.server.recv()
        return ids


def main() -> None:
    """Fork a worker for each socket that the server sends, and end with the server."""
    control = socket.socket(fileno=int(sys.argv[1]))
    pieces, special_ids, end_ids, byte_tokens = Connection(os.dup(control.fileno())).recv()
    remote = _RemoteTokenizer(pieces, special_ids, end_ids)
    tokenizer = LLTokenizer(TokenizerWrapper(remote), eos_token=end_ids)
    matchers = Matchers(tokenizer, end_ids, Guesser(byte_tokens), remote)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The hard limit is lower already.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    # A panic may quote the grammar, which does not belong in the server's log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with Connection(descriptors[0]) as server:
                if not os.fork():
                    control.close()
                    remote.server = server
                    _work(server, matchers)
    finally:
        os.killpg(0, signal.SIGKILL)  # A worker that is busy or paused cannot notice the end.


def _work(server: Connection, matchers: Matchers) -> NoReturn:
    """Answer each call with its result and the CPU time so far, until the server hangs up."""
    try:
        validators = Validators()
        server.send(os.getpid())
        while True:
            method, arguments = server.recv()
            owner = validators if method in ("load", "validate") else matchers
            try:
                result = getattr(owner, method)(*arguments)
            except ConstraintFailed as failure:
                result = failure
            server.send((result, time.thread_time()))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
