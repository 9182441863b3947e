"""Who may use the console: a browser on this machine that has opened the printed address."""

import hmac
import re
import secrets

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

# Any port, since an SSH tunnel may have another.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.ASCII)
# A browser sends a cookie to every port of its host, but only for the cookie's path. So all pages
# lie below a path that no other program on this machine knows.
ROOT = f"/{secrets.token_hex(8)}"
_COOKIE = "fl-app-console"

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, our own forms would name no origin
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def intercept(request: Request, token: str) -> Response | None:
    """A refusal, or the answer that turns the token into a cookie. None lets the request pass."""
    host = request.headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):  # another site can point its own name at this machine
        return _refusal("The console answers only as localhost; use an SSH tunnel.")
    is_reading = request.method == "GET"
    if is_reading and _matches(request.query_params.get("token", ""), token):
        response = RedirectResponse(f"{ROOT}/", 303)
        response.set_cookie(_COOKIE, token, path=ROOT, httponly=True, samesite="lax")
        return response
    if not _matches(request.cookies.get(_COOKIE, ""), token):
        return _refusal("Open the address that fl-app console has printed, with its token.")
    # SameSite is not enough: to a browser, a page on another port of localhost is the same site.
    if not is_reading and request.headers.get("origin") != f"http://{host}":
        return _refusal("Only the console's own pages can change anything.")
    return None


def _matches(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())


def _refusal(reason: str) -> Response:
    return PlainTextResponse(reason, 403)
