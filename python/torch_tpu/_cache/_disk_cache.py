"""Opens the core's disk cache as the settings say, and starts the process that serves a bucket."""

import atexit
import contextlib
import hashlib
import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from torch_tpu import _core
from torch_tpu._startup import _settings

_UPLOAD_SECONDS = 120  # how long an exit waits for uploads


def folder() -> Path | None:
    """Where the entries are on this machine. None if the cache is off."""
    place = _settings.cache_place()
    if not isinstance(place, str):
        return place
    # Apart from the rest, so that a run that does not trust the bucket never loads its entries.
    digest = hashlib.sha256(os.fsencode(place)).hexdigest()
    return _settings.user_cache_folder() / "buckets" / digest[:16]


def required_folder() -> Path:
    if path := folder():
        return path
    raise RuntimeError("the disk cache is off. Unset TORCH_TPU_CACHE_DIR, or name a folder in it")


def bucket() -> str | None:
    place = _settings.cache_place()
    return place if isinstance(place, str) else None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    """The folder alone, for the commands. Raises RuntimeError if it is refused."""
    cache = _open(path, 0)
    try:
        yield cache
    finally:
        _core.call("tt_cache_release", cache)


def open_for_device() -> int | None:
    """For the rest of the process. A cache that cannot be used costs one message."""
    try:
        path, url = folder(), bucket()
        return _open(path, _connect(url) if url else 0) if path else None
    except (RuntimeError, OSError) as error:
        _settings.say(f"running without the disk cache: {error}")
        return None


def describe() -> str:
    """One line on the cache. Creates no folder, and raises RuntimeError if it is refused."""
    path, url = folder(), bucket()
    if path is None:
        return "off"
    if url:
        check_bucket()
    usage = _core.CacheUsage(0, 0, True)
    if path.exists():
        with opened(path) as cache:
            usage = _core.cache_usage(cache)
    return (
        f"{path}: {contents(usage)}, at most {_size(_settings.cache_bytes())}"
        + ("" if usage.is_writable else ", read-only")
        + (f", in front of {url}" if url else "")
    )


def contents(usage: _core.CacheUsage) -> str:
    return f"{usage.entries} program{'' if usage.entries == 1 else 's'} ({_size(usage.size)})"


def _size(count: int) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} bytes"


def check_bucket() -> None:
    if not _settings.cache_is_shared():
        raise RuntimeError(
            "TORCH_TPU_CACHE_DIR is a URL, and a cache's entries run as machine code. If you trust "
            "all who can write there, set TORCH_TPU_CACHE_SHARED=1"
        )
    if importlib.util.find_spec("fsspec") is None:
        raise RuntimeError("TORCH_TPU_CACHE_DIR is a URL, which needs: pip install fsspec")


def _open(path: Path, bucket_socket: int) -> int:
    is_shared = _settings.cache_is_shared() and bucket() is None
    return _core.open_cache(path, _settings.cache_bytes(), is_shared, bucket_socket)


def _connect(url: str) -> int:
    check_bucket()
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever socket.setdefaulttimeout says
    with theirs:
        theirs.setblocking(True)
        # Run as a file it imports no PyTorch, and in its own session it outlives a Ctrl-C.
        server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("_bucket_server.py")],
            stdin=theirs.fileno(),
            env=os.environ | {"TORCH_TPU_CACHE_DIR": url},
            start_new_session=True,
        )
    atexit.register(_disconnect, ours, server, os.getpid())
    return ours.fileno()


def _disconnect(connection: socket.socket, server: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() != owner:
        return
    connection.shutdown(socket.SHUT_RDWR)
    try:
        server.wait(_UPLOAD_SECONDS)
    except subprocess.TimeoutExpired:
        _settings.say("gave up waiting for uploads to the cache's bucket")
    finally:
        server.kill()
