"""Decide when, and with what request, a client retries a call or resumes a broken stream."""

import random
import time

import grpc

from tokenwire._errors import TokenwireError
from tokenwire.v1 import generation_pb2 as pb

FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# Without a Tokenwire reason, these codes come from a broken connection, a proxy, or a server that
# is exiting.
_BROKEN = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.CANCELLED)
# The request was valid on the first replica, so these reasons are about the replica that refused
# it. The next one may accept it.
_UNFIT = ("RESUME_INCOMPATIBLE", "UNSUPPORTED", "UNKNOWN_FIELD", "UNKNOWN_MODEL", "UNKNOWN_ADAPTER")


class Attempts:
    """The tries of one call. It does no I/O, so both clients can use it."""

    def __init__(self, timeout: float | None, attempts: int, *, has_replicas: bool) -> None:
        self.left = attempts
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._has_replicas = has_replicas

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def after_refusal(self, error: TokenwireError) -> None:
        """Use up one attempt, or raise `error` unless another replica may take the call.

        gRPC has paused between its own three tries, but under load they can all land on the replica
        that is not ready.
        """
        if not (self._has_replicas and self.left and error.reason in ("LOADING", "SHUTTING_DOWN")):
            raise error
        self.left -= 1


class Resumption:
    """The state of one stream across its calls."""

    def __init__(self, request: pb.GenerateRequest, attempts: Attempts) -> None:
        self.finished = False
        self.attempts = attempts
        self._request = request
        self._pause = FIRST_PAUSE
        self._resume = pb.Resume()
        self._resume.CopyFrom(request.resume)
        self._deaths = 0
        self._begun = False
        self._has_content = False
        self._unfinished = request.n or 1

    def request(self) -> pb.GenerateRequest:
        """Return the request for the next call.

        Until a token has arrived, that is the first request again, which any model can answer.
        """
        if self._resume.token_ids:
            self._request.resume.CopyFrom(self._resume)
        return self._request

    def accept(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        if response.HasField("start"):
            if self._has_content:
                response.ClearField("start")  # The caller sees one stream, with one start.
            else:
                self._begun = True
                self._resume.resume_token = response.start.resume_token
                self._request.request_id = response.start.request_id
        if not response.HasField("progress"):
            self._has_content = True
            self._pause = FIRST_PAUSE
            self._resume.token_ids.extend(response.token_ids)
            self._unfinished -= bool(response.finish_reason)
            self.finished = not self._unfinished
        return response

    def pause_after(self, error: TokenwireError) -> float:
        """Return how long to wait before the next call, or raise `error` if there is to be none."""
        if not self._begun:
            self.attempts.after_refusal(error)
            return 0
        can_go_on = self._resume.resume_token and self._resume.token_ids
        if not (self.attempts.left and (can_go_on or not self._has_content)):
            raise error
        self._deaths += error.reason == "ENGINE_DEAD"
        if self._deaths > 1:
            raise error  # This request may be what kills the engines.
        if error.reason in _UNFIT:
            pause = FIRST_PAUSE
        elif _is_passing(error):
            pause = max(
                self._pause * random.uniform(0.8, 1.2),
                int(error.metadata.get("retry_ms", 0)) / 1000,
            )
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        else:
            raise error
        if (timeout := self.attempts.timeout) is not None and pause >= timeout:
            raise error
        self.attempts.left -= 1
        return pause


def _is_passing(error: TokenwireError) -> bool:
    return (
        error.code is grpc.StatusCode.UNAVAILABLE
        or error.reason == "QUEUE_FULL"
        or (error.code in _BROKEN and not error.reason)
    )
