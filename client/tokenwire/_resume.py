"""Keep what a stream has received, so that another call can go on with it."""

from tokenwire._errors import TokenwireError
from tokenwire._retries import Attempts
from tokenwire.v1 import generation_pb2 as pb


class Resumption:
    """The state of one stream across its calls."""

    def __init__(self, request: pb.GenerateRequest, attempts: Attempts) -> None:
        self.finished = False
        self._request, self._attempts = request, attempts
        self._resume = pb.Resume()
        self._resume.CopyFrom(request.resume)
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
        self._attempts.answered()
        if response.HasField("start"):
            if self._has_content:
                response.ClearField("start")  # The caller sees one stream, with one start.
            else:
                self._resume.resume_token = response.start.resume_token
                self._request.request_id = response.start.request_id
        if not response.HasField("progress"):
            self._has_content = True
            self._resume.token_ids.extend(response.token_ids)
            self._unfinished -= bool(response.finish_reason)
            self.finished = not self._unfinished
        return response

    def pause_after(self, error: TokenwireError) -> float:
        """Return how long to wait before the next call, or raise if there is to be none."""
        if self._has_content and not (self._resume.resume_token and self._resume.token_ids):
            raise error
        return self._attempts.pause_after(error)
