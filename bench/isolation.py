"""Keeps a serving engine off the network, in benchmarks and in tests."""

# Goes before a command.
LOOPBACK_ONLY = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && "$@"',
    "sh",
]

QUIET = {
    "TPU_SKIP_MDS_QUERY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
