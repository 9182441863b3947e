"""The endpoint's routes, limits and token. Nothing of a row reaches the log."""

import asyncio
import hmac
import ipaddress
import json
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import lru_cache
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import prometheus_client as prometheus
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.utils import get_openapi
from starlette.requests import ClientDisconnect

from fl_app.errors import UserError
from fl_app.inference.endpoint.description import MOST_BYTES, MOST_ROWS, results_schema, rows_schema
from fl_app.inference.endpoint.service import Service, TooLarge
from fl_app.inference.reasons import reason_count
from fl_app.inference.scorer import BadRow
from fl_app.log import log

_WATCH_SECONDS = 1.0
_BODY_SECONDS = 30  # that a client has to send its rows
_QUICK_BYTES = 2**13  # a request up to this size is not worth the hand-over to a thread
_LATENCIES = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5)


@lru_cache(maxsize=16)
def is_loopback(host: str | None) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def make_app(service: Service, token: str | None) -> FastAPI:
    """With a `token`, every route but /health asks for it."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watcher = asyncio.create_task(_watch(service))
        yield
        watcher.cancel()

    # FastAPI's own description would need no token, and its pages load scripts from elsewhere.
    app = FastAPI(title="fl-app", version=version("fl-app"), lifespan=lifespan, openapi_url=None)
    metrics = _Metrics(service)

    async def answer(request: Request, handle: Callable[[], Awaitable[Any]]) -> Response:
        start = time.perf_counter()
        try:
            _check_caller(request, token)
            status, content = 200, await handle()
        except Exception as error:
            status, content = _failure(error)
        metrics.requests.labels(request.scope["path"], status).inc()
        metrics.seconds.observe(time.perf_counter() - start)
        return Response(json.dumps(content), status, media_type="application/json")

    async def predict(request: Request) -> Response:
        async def handle() -> Any:
            asked = request.query_params.get("explain", 0) if request.scope["query_string"] else 0
            explain = reason_count(asked)
            rows, size = await _rows(request)
            if size <= _QUICK_BYTES and not (explain or service.is_busy):
                results = service.predict(rows, explain)
            else:
                results = await run_in_threadpool(service.predict, rows, explain)
            metrics.rows.inc(len(results))
            return results

        return await answer(request, handle)

    # As a plain route, which spares each request a tenth of its time.
    app.add_route("/predict", predict, ["POST"])

    @app.post("/labels")
    async def labels(request: Request) -> Response:
        """Give or correct labels: payments that were scored before, now with their label."""

        async def handle() -> Any:
            rows, _ = await _rows(request)
            await run_in_threadpool(service.label, rows)
            return {"rows": len(rows)}

        return await answer(request, handle)

    @app.get("/health")
    async def health(request: Request) -> dict[str, Any]:
        """Whether it is up. A caller who may score also learns the model, and what has drifted."""
        try:
            _check_caller(request, token)
        except HTTPException:
            return {"status": "ok"}
        loaded = service.loaded
        checksum = loaded.predictor.model.spec.checksum
        return {"status": "ok", "model": checksum, "drift": loaded.drift.moved()}

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        """For Prometheus."""
        _check_caller(request, token)
        return Response(metrics.text(), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", include_in_schema=False)
    async def describe(request: Request) -> dict[str, Any]:
        _check_caller(request, token)
        return _description(app, service, token)

    return app


class _Metrics:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = prometheus.CollectorRegistry()
        own: dict[str, Any] = {"namespace": "fl_app", "registry": self._registry}
        prometheus.ProcessCollector(registry=self._registry)
        self.requests = prometheus.Counter("requests", "Requests", ["path", "status"], **own)
        self.rows = prometheus.Counter("rows", "Rows scored", **own)
        self.seconds = prometheus.Histogram("request_seconds", "Latency", buckets=_LATENCIES, **own)
        self._index = prometheus.Gauge("drift_index", "Population stability", ["column"], **own)
        self._moved = prometheus.Gauge("drifted_columns", "Columns that have moved", **own)

    def text(self) -> bytes:
        drift = self._service.loaded.drift
        self._index.clear()
        for name, index in drift.indices().items():
            self._index.labels(name).set(index)
        self._moved.set(len(drift.moved()))
        return prometheus.generate_latest(self._registry)


async def _watch(service: Service) -> None:
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        try:
            await run_in_threadpool(service.swap_if_changed)
        except Exception as error:  # the next model may be sound
            _log_fault(error)


def _check_caller(request: Request, token: str | None) -> None:
    if token:
        given = request.headers.get("authorization", "").encode()
        if not hmac.compare_digest(given, f"Bearer {token}".encode()):
            raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.")
        return
    # A web page in a browser on this machine can reach loopback too, and gives itself away here.
    places = [f"//{request.headers.get('host', 'localhost')}", request.headers.get("origin")]
    try:
        local = all(is_loopback(urlsplit(place).hostname) for place in places if place)
    except ValueError:
        local = False
    if not local:
        raise HTTPException(403, "Without a token, only requests for localhost are answered.")


async def _rows(request: Request) -> tuple[list[Any], int]:
    """The body's rows, and its size."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MOST_BYTES:
                    raise HTTPException(413, f"A request may have at most {MOST_BYTES:,} bytes.")
        rows = json.loads(body)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body must arrive within {_BODY_SECONDS} seconds.") from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from None
    if not isinstance(rows, list):
        raise HTTPException(422, "The body must be a JSON array of rows.")
    if len(rows) > MOST_ROWS:
        raise HTTPException(413, f"A request may have at most {MOST_ROWS:,} rows.")
    return rows, len(body)


def _failure(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, BadRow):
        status = 413 if isinstance(error, TooLarge) else 422
        return status, {"detail": str(error), "row": error.row, "column": error.column}
    if isinstance(error, UserError):
        return 422, {"detail": str(error)}
    if isinstance(error, HTTPException):
        return error.status_code, {"detail": error.detail}
    _log_fault(error)
    return 500, {"detail": "The request failed; the endpoint's log says where."}


def _log_fault(error: Exception) -> None:
    """Without the error's own text, which may quote a row."""
    log.error("%s in %s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))


def _description(app: FastAPI, service: Service, token: str | None) -> dict[str, Any]:
    """Made for each request, since the model may have been swapped."""
    scorer = service.loaded.scorer
    described = get_openapi(title=app.title, version=app.version, routes=app.routes)
    body = {"required": True, "content": {"application/json": {"schema": rows_schema(scorer)}}}
    described["paths"]["/labels"]["post"]["requestBody"] = body
    results = {"application/json": {"schema": results_schema(scorer)}}
    predict = {
        "summary": "Predict",
        "description": "Score an array of rows. `?explain=3` adds each row's strongest reasons.",
        "operationId": "predict_predict_post",
        "parameters": [{"name": "explain", "in": "query", "schema": {"type": "integer"}}],
        "requestBody": body,
        "responses": {
            "200": {"description": "A result for each row", "content": results},
            "413": {"description": f"Past a limit, such as {MOST_ROWS} rows"},
            "422": {"description": "A row cannot be scored: detail, row, column"},
        },
    }
    described["paths"]["/predict"] = {"post": predict}
    if token:
        described["components"] = {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}
        }
        described["security"] = [{"token": []}]
    return described
