"""Networks that reach nothing outside a test."""

import os
import shutil
import subprocess

import pytest


@pytest.fixture
def two_hosts():
    """Network namespaces that can reach only each other, as 10.0.0.1 and 10.0.0.2."""
    names = [f"torchtpu-{os.getpid()}-{index}" for index in range(2)]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True).returncode == 0

    if not shutil.which("ip") or not ip("netns", "add", names[0]):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        assert ip("netns", "add", names[1])
        assert ip(*f"-n {names[0]} link add wire type veth peer wire netns {names[1]}".split())
        for index, name in enumerate(names, 1):
            assert ip("-n", name, "address", "add", f"10.0.0.{index}/24", "dev", "wire")
            assert all(ip("-n", name, "link", "set", link, "up") for link in ("lo", "wire"))
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip("netns", "delete", name)
