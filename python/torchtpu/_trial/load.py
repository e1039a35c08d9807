"""Starts a server by its command, and measures it under load."""

import concurrent.futures
import dataclasses
import http.client
import ipaddress
import json
import shlex
import statistics
import tempfile
import time
import urllib.parse
from pathlib import Path

from torchtpu._trial import Report, TrialError, jobs, words

CLIENTS, REQUESTS, WARM_UP = 8, 64, 4


@dataclasses.dataclass(frozen=True)
class Server:
    command: str
    url: urllib.parse.SplitResult
    body: bytes | None
    timeout: float

    @staticmethod
    def described(command: str, url: str | None, request: Path | None, timeout: float) -> "Server":
        parts = urllib.parse.urlsplit((url or "").strip())
        if parts.scheme != "http" or not _is_loopback(parts.hostname or ""):
            raise TrialError(
                "--server needs a --url on this machine, such as http://127.0.0.1:8000/"
            )
        try:
            body = json.dumps(json.loads(request.read_bytes())).encode() if request else None
        except ValueError as error:
            raise TrialError(f"the request {request} is not JSON: {error}") from None
        return Server(command, parts, body, timeout)

    def ask(self) -> tuple[float, int]:
        """Gives the seconds until the whole answer has come, and its status."""
        start = time.perf_counter()
        connection = http.client.HTTPConnection(self.url.netloc, timeout=self.timeout)
        try:
            path = urllib.parse.urlunsplit(("", "", self.url.path or "/", self.url.query, ""))
            connection.request(
                "POST" if self.body else "GET",
                path,
                self.body,
                {"Content-Type": "application/json"},
            )
            response = connection.getresponse()
            response.read()
            return time.perf_counter() - start, response.status
        except (OSError, http.client.HTTPException):
            return time.perf_counter() - start, 0
        finally:
            connection.close()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def measure(server: Server) -> Report:
    if server.ask()[1]:
        raise TrialError(
            f"something answers at {server.url.geturl()} before the server has started"
        )
    with tempfile.TemporaryDirectory(prefix="torchtpu-") as folder:
        log, start = Path(folder, "output"), time.monotonic()
        with jobs.started(shlex.split(server.command), log, {}) as process:
            while (status := server.ask()[1]) in (0, http.HTTPStatus.SERVICE_UNAVAILABLE):
                if process.poll() is not None or time.monotonic() - start > server.timeout:
                    what = "ended" if process.poll() is not None else "reached the timeout"
                    raise TrialError(f"the server {what} before it answered{jobs.last_output(log)}")
                time.sleep(0.2)
            if status >= http.HTTPStatus.BAD_REQUEST:
                raise TrialError(f"the server answered with status {status}{jobs.last_output(log)}")
            ready = time.monotonic()
            with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(lambda _: server.ask(), range(WARM_UP * CLIENTS)))
                warm = time.monotonic()
                answers = list(pool.map(lambda _: server.ask(), range(REQUESTS)))
            elapsed = time.monotonic() - warm
    seconds = [each for each, _ in answers]
    return {
        "init_seconds": ready - start,
        "compile_seconds": None,
        "steady_seconds": statistics.median(seconds),
        "p95_seconds": words.p95(seconds),
        "examples_per_second": REQUESTS / elapsed,
        "peak_bytes": None,
        "failed_requests": sum(
            not 0 < status < http.HTTPStatus.BAD_REQUEST for _, status in answers
        ),
    }
