"""A program that serves the bucket in TORCH_TPU_CACHE_DIR to the core, over standard input.

TtCacheOptions in include/torchtpu.h gives the protocol. The core checks every entry that it gets.
"""

import contextlib
import importlib
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

_REQUEST = struct.Struct("=68sQ")
_SIZE = struct.Struct("=Q")


class Bucket:
    """Goes on reading if it cannot write."""

    def __init__(self, url: str) -> None:
        self._files, self._root = importlib.import_module("fsspec").core.url_to_fs(url)
        self._is_writable = True

    def get(self, name: str) -> bytes:
        try:
            return bytes(self._files.cat_file(self._path(name)))
        except FileNotFoundError:
            return b""

    def put(self, name: str, entry: bytes) -> None:
        if not self._is_writable:
            return
        try:
            if self._files.protocol[0] == "file":  # an object store has no folders to make
                self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(self._path(name), entry)
        except Exception as error:
            self._is_writable = False
            _complain("write to", error)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"


def _complain(action: str, error: Exception) -> None:
    print(
        f"torchtpu: cannot {action} the cache's bucket, so programs are kept only on this machine: "
        f"{type(error).__name__}: {error}",
        file=sys.stderr,
    )


def serve(bucket: Bucket, connection: socket.socket) -> None:
    with ThreadPoolExecutor(1) as uploads, connection.makefile("rb") as requests:
        while len(request := requests.read(_REQUEST.size)) == _REQUEST.size:
            name, size = _REQUEST.unpack(request)
            if not size:
                entry = bucket.get(name.decode())
                with contextlib.suppress(ConnectionError):  # the core's process has ended
                    connection.sendall(_SIZE.pack(len(entry)) + entry)
            elif len(entry := requests.read(size)) == size:
                uploads.submit(bucket.put, name.decode(), entry)


if __name__ == "__main__":
    try:
        serve(Bucket(os.environ["TORCH_TPU_CACHE_DIR"]), socket.socket(fileno=os.dup(0)))
    except Exception as failure:
        _complain("read", failure)
