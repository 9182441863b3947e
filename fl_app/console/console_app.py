"""The console as a web application."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from fl_app.console import access, output_pages, server_pages, site_pages
from fl_app.errors import UserError

_PAGES = {"site": site_pages, "server": server_pages, None: output_pages}


def make_console(folder: Path, role: str | None, token: str) -> FastAPI:
    """For a site's or the server's kit, or with no `role` for a folder of results."""
    app = FastAPI(openapi_url=None, redirect_slashes=False, root_path=access.ROOT)
    layout = _PAGES[role].add_pages(app, folder)
    drawing = asyncio.Lock()  # neither Matplotlib's styles nor Hydra can be shared by threads

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = access.intercept(request, token)
        if response is None and request.method == "GET":
            async with drawing:
                response = await answer(request)
        elif response is None:
            response = await answer(request)
        response.headers.update(access.HEADERS)
        return response

    @app.get("/live.js")
    def script() -> Response:
        content = files("fl_app.console").joinpath("templates", "live.js").read_bytes()
        return Response(content, media_type="text/javascript")

    @app.exception_handler(UserError)
    def cannot(request: Request, error: UserError) -> Response:
        return layout.problem(409, "That did not work", str(error))

    @app.exception_handler(HTTPException)
    def missing(request: Request, error: HTTPException) -> Response:
        return layout.problem(error.status_code, "Not here", "There is no such page.")

    return app
