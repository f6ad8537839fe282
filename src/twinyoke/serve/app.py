"""The server: its routes, its socket, and its start and end."""

import inspect
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from twinyoke.models.loading import StoredModel

from .encoding import EncoderService, check_servable
from .errors import Refusal, failure
from .generating import Generator
from .guard import Guard, is_loopback, response_to
from .metrics import Metrics
from .opening import LanguageModel, planned_model

_SECONDS_TO_CLOSE = 5
_MOST_CONNECTIONS = 512


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    api_key: str | None
    origins: Sequence[str]

    def listen(self) -> socket.socket:
        if self.api_key == "":
            raise ValueError("the API key is empty")
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(f"other machines could reach {self.host!r}, so it needs --api-key")
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            listener = socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            raise ValueError(f"cannot listen on {self.host}, port {self.port}: {error.strerror}") from None
        # Connections inherit it. Without it, a response's body waits 40 ms for its header to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener


@dataclass(frozen=True)
class Ready:
    url: str
    model: str
    max_tokens: int
    numbers: str


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            f"{error.detail}: this model is not served at that path, or by that method", error.status_code
        )
    elif isinstance(error, ClientDisconnect):
        error = Refusal("the client has left", 499)
    return response_to(error if isinstance(error, Refusal) else failure(error))


def _app(
    access: Access, ready: Ready, metrics: Metrics, routes: dict[str, Callable[[Request], Any]]
) -> FastAPI:
    app = FastAPI(
        openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _error_response}
    )
    listed = {"id": ready.model, "object": "model", "created": int(time.time()), "owned_by": "twinyoke"}
    listed |= {"max_model_len": ready.max_tokens, "numbers": ready.numbers}

    def add(method: str, path: str, respond: Callable[[Request], Any]) -> None:
        async def endpoint(request: Request) -> Any:
            try:
                return await result if inspect.isawaitable(result := respond(request)) else result
            except Exception as error:  # Otherwise uvicorn would log its message.
                return await _error_response(request, error)

        app.add_api_route(path, endpoint, methods=[method], response_model=None)

    def one_model(request: Request) -> dict[str, Any]:
        if request.path_params["name"] != ready.model:
            raise Refusal(f"this server has only the model {ready.model!r}", 404, "model", "model_not_found")
        return listed

    add("GET", "/health", lambda _: {"status": "ok"})
    add(
        "GET",
        "/metrics",
        lambda _: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST),
    )
    add("GET", "/v1/models", lambda _: {"object": "list", "data": [listed]})
    add("GET", "/v1/models/{name:path}", one_model)
    for path, respond in routes.items():
        add("POST", path, respond)
    app.add_middleware(Guard, api_key=access.api_key, origins=access.origins, metrics=metrics)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return app


class _Server(uvicorn.Server):
    """At a signal, running requests get an error at once, and their connections are then closed."""

    def __init__(self, app: FastAPI, stop_work: Callable[[], None]) -> None:
        # The access log would hold each URL, and with it whatever a client has put there.
        limits: dict[str, Any] = {
            "timeout_graceful_shutdown": _SECONDS_TO_CLOSE,
            "limit_concurrency": _MOST_CONNECTIONS,
        }
        super().__init__(
            uvicorn.Config(app, ws="none", lifespan="off", access_log=False, log_level="error", **limits)
        )
        self._stop_work = stop_work

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stop_work()
        await super().shutdown(sockets)


def serve(
    stored: StoredModel,
    name: str,
    lossless: bool,
    memory: int,
    access: Access,
    announce: Callable[[Ready], None],
) -> None:
    """Until a signal ends it. Connections wait in the socket while the model is loaded."""
    check_servable(stored)
    with access.listen() as listener:
        host, port = listener.getsockname()[:2]
        url, metrics = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", Metrics()
        model = planned_model(stored, lossless)
        if stored.task:
            service = EncoderService(stored, model, name, metrics)
            routes = {"/v1/embeddings": service.embed} if service.embeds else {"/v1/rerank": service.rerank}
            announce(ready := Ready(url, name, service.limit, service.numbers))
            _Server(_app(access, ready, metrics, dict(routes)), service.stop).run([listener])
            return
        language = LanguageModel.of(model, stored.processor, memory)
        scheduler, generator = language.scheduler, Generator(language, name, metrics)
        routes = {"/v1/chat/completions": generator.chat, "/v1/completions": generator.complete}
        metrics.watch(scheduler)
        worker = threading.Thread(target=scheduler.run, name="scheduler")
        worker.start()
        try:
            announce(ready := Ready(url, name, language.limit, scheduler.prefixes.steps.numbers))
            _Server(_app(access, ready, metrics, dict(routes)), scheduler.stop).run([listener])
        finally:
            scheduler.stop()
            worker.join()
