"""When, and with what request, a client goes on with a stream that broke."""

import random
import time

import grpc

from tokenwire._errors import TokenwireError
from tokenwire.v1 import generation_pb2 as pb

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# With no reason of ours, these come from a broken connection, a proxy, or a server that is exiting.
_BROKEN = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.CANCELLED)


class Resumption:
    """The state of one stream across its calls. It does no I/O, so both clients can use it."""

    def __init__(self, request: pb.GenerateRequest, timeout: float | None, attempts: int) -> None:
        self.finished = False
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._attempts_left = attempts
        self._pause = _FIRST_PAUSE
        self._resume = pb.Resume()
        self._resume.CopyFrom(request.resume)
        self._begun = False
        self._has_content = False
        self._unfinished = 1

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def request(self) -> pb.GenerateRequest:
        """With no token in hand it is the first request again, which any model can answer."""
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
            self._pause = _FIRST_PAUSE
            self._resume.token_ids.extend(response.token_ids)
            self._unfinished -= bool(response.finish_reason)
            self.finished = not self._unfinished
        return response

    def pause_after(self, error: TokenwireError) -> float:
        """How long to wait before the next call. Raises `error` if there is to be none."""
        can_go_on = self._resume.resume_token and self._resume.token_ids
        if not (self._begun and self._attempts_left and (can_go_on or not self._has_content)):
            raise error
        if error.reason == "RESUME_INCOMPATIBLE":
            pause = _FIRST_PAUSE  # In a rollout, the next replica may still have the old model.
        elif _is_passing(error):
            pause = max(
                self._pause * random.uniform(0.8, 1.2),
                int(error.metadata.get("retry_ms", 0)) / 1000,
            )
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        else:
            raise error
        if (timeout := self.timeout) is not None and pause >= timeout:
            raise error
        self._attempts_left -= 1
        return pause


def _is_passing(error: TokenwireError) -> bool:
    return (
        error.code is grpc.StatusCode.UNAVAILABLE
        or error.reason == "QUEUE_FULL"
        or (error.code in _BROKEN and not error.reason)
    )
