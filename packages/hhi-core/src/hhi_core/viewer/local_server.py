"""The HTTP server of the served pages: routing, the Host and Origin checks, request limits and file downloads."""

import io
import ipaddress
import json
import threading
import webbrowser
import zipfile
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from hhi_core.errors import InputError
from hhi_core.settings import parse_settings, require

TIMEOUT_SECONDS = 10
MAX_JSON_BYTES = 100_000


@dataclass(frozen=True)
class Request:
    """An HTTP request that passed the Host and Origin checks. Its body is read on demand."""

    method: str
    path_segments: tuple[str, ...]
    query: dict[str, str]
    content_length: str
    body_stream: io.BufferedIOBase

    def read_body(self, max_bytes: int, remedy: str) -> bytes:
        """Return the body. If it declares more than `max_bytes`, raise `InputError` with `remedy` and read nothing."""
        require(self.content_length.isdecimal(), "the request has no valid Content-Length header; send one")
        require(float(self.content_length) <= max_bytes, f"the request is over {max_bytes:,} bytes; {remedy}")
        body = self.body_stream.read(int(self.content_length))
        require(len(body) == int(self.content_length), "the request is truncated; send it again")
        return body

    def read_json[Settings](self, settings_type: type[Settings]) -> Settings:
        """Return the JSON body, validated as a `settings_type`."""
        body = self.read_body(MAX_JSON_BYTES, "shorten it")
        try:
            json_value = json.loads(body)
        except ValueError, RecursionError:
            raise InputError("the request is not valid JSON") from None
        return parse_settings(settings_type, json_value)


@dataclass(frozen=True)
class Response:
    """An HTTP response. With `file_name`, which must be ASCII without quotes, the browser saves it as that file."""

    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    file_name: str | None = None

    @classmethod
    def from_text(cls, text: str, status: HTTPStatus = HTTPStatus.OK) -> Self:
        """Return a plain text response."""
        return cls(text.encode(errors="replace"), status=status)

    @classmethod
    def from_json(cls, json_value: Any) -> Self:
        """Return a response with `json_value` as JSON."""
        return cls(json.dumps(json_value, separators=(",", ":")).encode(), "application/json")

    @classmethod
    def from_files(cls, paths: Sequence[Path], archive_stem: str) -> Self:
        """Return a download of the single file in `paths`, or of a ZIP archive of several."""
        if len(paths) == 1:
            return cls(paths[0].read_bytes(), "application/octet-stream", file_name=paths[0].name)
        with io.BytesIO() as buffer:
            with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
                for path in paths:
                    archive.write(path, path.name)
            return cls(buffer.getvalue(), "application/zip", file_name=f"{archive_stem}.zip")


class _RequestHandler(BaseHTTPRequestHandler):
    server: Any
    timeout = TIMEOUT_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        """Suppress the access log, because the page makes several requests per second."""

    def handle(self) -> None:
        """Handle the connection, ignoring a client disconnect."""
        with suppress(ConnectionError):
            super().handle()

    def _is_same_origin(self) -> bool:
        """Return whether the Host and Origin headers are this server's.

        Any site that is open in the browser can send requests here, including under its own name by DNS rebinding.
        """
        host = self.headers.get("Host", "")
        is_allowed_host = False
        with suppress(ValueError):
            hostname = urlsplit(f"//{host}").hostname or ""
            is_allowed_host = hostname in ("localhost", self.server.host.lower()) or bool(
                ipaddress.ip_address(hostname)
            )
        return is_allowed_host and self.headers.get("Origin", f"http://{host}") == f"http://{host}"

    def _build_response(self) -> Response:
        if not self._is_same_origin():
            return Response.from_text("open the page by the address that the command printed", HTTPStatus.FORBIDDEN)
        path, _, query = self.path.partition("?")
        if (self.command, path) == ("GET", "/"):
            return Response(self.server.page_html, "text/html; charset=utf-8")
        content_length = self.headers.get("Content-Length", "")
        request = Request(self.command, tuple(path.split("/")[1:]), dict(parse_qsl(query)), content_length, self.rfile)
        try:
            return self.server.route_request(request) or Response.from_text("no such page", HTTPStatus.NOT_FOUND)
        except InputError as error:
            return Response.from_text(str(error), HTTPStatus.BAD_REQUEST)
        except OSError as error:
            return Response.from_text(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)

    def do_GET(self) -> None:
        """Send the server's response to the request."""
        response = self._build_response()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        if response.file_name:
            self.send_header("Content-Disposition", f'attachment; filename="{response.file_name}"')
        self.send_header("Cache-Control", "no-store")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("X-Frame-Options", "DENY")
        self.end_headers()
        self.wfile.write(response.body)

    do_POST = do_GET


class LocalServer(ThreadingHTTPServer):
    """The base class of a server of one page, `page_html` at `/`. A subclass adds routes in `route_request`."""

    page_html: bytes

    def __init__(self, host: str, port: int) -> None:
        try:
            super().__init__((host, port), _RequestHandler)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {host} port {port} ({error}); choose another port or address") from None
        self.host = host
        self.url = f"http://{host}:{self.server_port}/"

    def route_request(self, request: Request) -> Response | None:
        """Return the response to `request`, or None if no route matches. An `InputError` becomes status 400."""
        raise NotImplementedError

    @contextmanager
    def start_background_server(self) -> Generator[Self]:
        """Serve requests on a daemon thread for the duration of the context, then close the server."""
        with self:
            threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()

    def open_browser(self) -> None:
        """Open the page in the user's browser, without blocking."""
        # `webbrowser.open` blocks if the browser runs in the terminal.
        threading.Thread(target=webbrowser.open, args=(self.url,), daemon=True).start()
