"""Who may call the server, and with how much."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal
from .metrics import Metrics

MOST_BODY_BYTES = 8 << 20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def response_to(refusal: Refusal) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return JSONResponse(refusal.body(), refusal.status, headers)


async def body_of(request: Request) -> bytes:
    body, too_large = bytearray(), Refusal(f"the body is larger than {MOST_BODY_BYTES} bytes", 413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    async for part in request.stream():
        body += part
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return bytes(body)


async def disconnected(request: Request) -> None:
    """Returns when the client has left. The body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


class Guard:
    """Middleware. It also counts the responses."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str], metrics: Metrics) -> None:
        self._app, self._api_key, self._origins, self._metrics = app, api_key, origins, metrics

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        if "origin" in headers and headers["origin"] not in self._origins:
            return Refusal("web pages may call this server only from an origin given by --allow-origin", 403)
        if self._api_key is None:
            # A page whose own name was pointed at this machine is of the same origin, but it sends that name.
            try:
                is_local = is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
            except ValueError:
                is_local = False
            return (
                None
                if is_local
                else Refusal("without --api-key, the host must be localhost or its address", 403)
            )
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = (
            hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()) and scheme.lower() == "bearer"
        )
        return (
            None
            if is_right or path == "/health"
            else Refusal("the API key is wrong or missing", 401, code="invalid_api_key")
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (response_to(refusal) if refusal else self._app)(scope, receive, counting)
