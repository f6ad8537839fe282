"""An error that a client is told of."""

import logging
import traceback
from typing import Any


class Refusal(ValueError):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_long(what: str, limit: int, param: str) -> Refusal:
    return Refusal(f"{what}, and the limit is {limit} tokens", 400, param, "context_length_exceeded")


def queue_is_full(limit: int) -> Refusal:
    return Refusal(f"the queue is full, with {limit} requests: try again later", 429, code="queue_full")


def failure(error: Exception) -> Refusal:
    """For a fault of ours. Its message is not logged, because it could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("twinyoke").error(
        "twinyoke: a request failed with %s\n%s", type(error).__name__, frames
    )
    return Refusal(f"the request failed with {type(error).__name__}", 500)
