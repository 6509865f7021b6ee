"""Who may use the server: whoever has the token, or without one, programs on this machine. Never a web page."""

import base64
import hmac
import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from harness.errors import UsageError
from harness.service.capacity import Refusal


@dataclass(frozen=True)
class Access:
    host: str
    token: str

    def __post_init__(self) -> None:
        if not (self.token or _is_loopback(self.host) or _resolves_to_loopback(self.host)):
            raise UsageError(
                f"--host {self.host} would let other machines run code here. "
                "Set HARNESS_TOKEN to a secret that the clients send, or leave --host out."
            )

    def check(self, request: web.Request) -> None:
        """Raises Refusal."""
        if self.token and not hmac.compare_digest(_token_in(request), self.token.encode(errors="surrogateescape")):
            raise Refusal(
                401, "This server requires a token. Set HARNESS_TOKEN, or send that as a Bearer token or a password."
            )
        # A page's requests name its origin, and cannot be JSON without a preflight. One whose own name has been
        # pointed at this machine still sends that name as the host.
        if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
            raise Refusal(403, "Requests from web pages are refused. Send this from a program.")
        if not (self.token or self._is_own_host(request.headers.get("Host", "localhost"))):
            raise Refusal(403, "Without a token it answers only to localhost. Use that name, or set HARNESS_TOKEN.")
        if request.method == "POST" and request.content_type != "application/json":
            raise Refusal(415, "The body must be JSON. Send the header Content-Type: application/json.")

    def _is_own_host(self, host_header: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host_header}").hostname or ""
            return name == self.host.lower() or _is_loopback(name)
        return False


def _token_in(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def _resolves_to_loopback(name: str) -> bool:
    with suppress(OSError, UnicodeError):
        return all(_is_loopback(str(found[4][0])) for found in socket.getaddrinfo(name, None))
    return False
