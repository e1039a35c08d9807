"""Starts a serving engine where it has no network, and talks to it through a socket file."""

import contextlib
import sys
import time

import pytest

from bench.isolation import LOOPBACK_ONLY, QUIET
from torchtpu._trial import jobs

httpx = pytest.importorskip("httpx")  # it comes with each engine


def process(log, words, before=LOOPBACK_ONLY, **variables):
    command = [*before, sys.executable, *map(str, words)]
    return jobs.started(command, log, QUIET | {"VLLM_SERVER_DEV_MODE": "1"} | variables)


class Server:
    def __init__(self, socket):
        openai = pytest.importorskip("openai")
        transport = httpx.HTTPTransport(uds=str(socket))
        self.http = httpx.Client(transport=transport, base_url="http://server", timeout=300)
        self.client = openai.OpenAI(
            base_url="http://server/v1", api_key="-", http_client=self.http, max_retries=0
        )

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def create(self, prompt, max_tokens=8, temperature=0, stream=False, **others):
        named = {"max_tokens": max_tokens, "temperature": temperature, "stream": stream}
        return self.client.completions.create(
            model="model", prompt=prompt, **named, extra_body=others
        )

    def complete(self, prompt, max_tokens=8, stream=False, **others):
        answer = self.create(prompt, max_tokens, stream=stream, **others)
        return "".join(part.choices[0].text for part in (answer if stream else [answer]))

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        (line,) = (x for x in lines if x.startswith(f"{name}{{"))
        return float(line.split()[-1])


@contextlib.contextmanager
def serving(folder, words, **options):
    """The command is to listen at `folder / "socket"`."""
    socket, log = folder / "socket", folder / "server.log"
    with process(log, words, **options) as started:
        server, deadline = Server(socket), time.monotonic() + 900
        while not (socket.exists() and server.is_up()):
            assert started.poll() is None and time.monotonic() < deadline, log.read_text()[-12000:]
            time.sleep(0.5)
        yield server
