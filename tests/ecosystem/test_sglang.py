import sys

import pytest

from tests.ecosystem import servers
from tests.ecosystem.answers import STORY, check_greedy_texts, check_steady, greedy_text

pytestmark = pytest.mark.long

# The cache holds less than 16 requests need.
SERVE = [
    "-m",
    "sglang.launch_server",
    "--dtype=float32",
    "--context-length=256",
    "--max-running-requests=16",
    "--chunked-prefill-size=64",
    "--max-total-tokens=384",
    "--served-model-name=model",
    "--port=8000",
    "--enable-cache-report",
]
# SGLang takes processes that share memory to share a loopback too.
APART = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]


def serving(folder, model, *words, **options):
    relay = ["-m", "tests.ecosystem.relay", folder / "socket", 8000, sys.executable]
    words = [*relay, *SERVE, f"--model-path={model}", *words]
    return servers.serving(folder, words, TORCH_TPU_FALLBACK="error", **options)


def statistics(server):
    return server.http.get("/server_info").json()["internal_states"][0]["torchtpu"]


def test_concurrent_requests_give_transformers_text(server, path):
    check_greedy_texts(server, path)


def test_a_shared_prefix_is_read_from_the_radix_cache(server, path):
    server.complete(STORY * 4 + "Then")
    answer = server.create(STORY * 4 + "Yet")
    assert answer.choices[0].text == greedy_text(path, STORY * 4 + "Yet")
    assert answer.usage.prompt_tokens_details.cached_tokens >= 64


def test_refused_and_cancelled_requests_leave_it_answering(server, path):
    openai = pytest.importorskip("openai")
    with pytest.raises(openai.BadRequestError, match="256"):
        server.complete(STORY * 30)
    with pytest.raises(openai.BadRequestError, match="log-probabilities of a prompt"):
        server.complete(STORY, echo=True, logprobs=1)
    with server.create(STORY, 200, stream=True, ignore_eos=True) as stream:
        next(stream)
    assert server.complete(STORY) == greedy_text(path, STORY)


def test_mixed_requests_compile_nothing_and_memory_is_flat(server):
    check_steady(server, statistics)


def test_a_restart_compiles_nothing(server, start, path):
    with start() as again:
        assert again.complete(STORY) == greedy_text(path, STORY)
        assert statistics(again)["compiles"] == 0


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_other_families_give_transformers_text(family, make_small_model, tmp_path):
    with serving(tmp_path, model := make_small_model(family)) as server:
        check_greedy_texts(server, model)


def test_tensor_parallelism_gives_transformers_text(small_llama, tmp_path):
    with serving(tmp_path, small_llama, "--tp-size=2") as server:
        check_greedy_texts(server, small_llama)


def test_tensor_parallelism_spans_two_hosts(small_llama, two_hosts, tmp_path):
    words = ["--tp-size=2", "--nnodes=2", "--dist-init-addr=10.0.0.1:5000"]
    first, second = (
        {"before": [*host, *APART], "SGLANG_HOST_IP": f"10.0.0.{n}", "GLOO_SOCKET_IFNAME": "wire"}
        for n, host in enumerate(two_hosts, 1)
    )
    other = [*SERVE, f"--model-path={small_llama}", *words, "--node-rank=1"]
    with (
        servers.process(tmp_path / "second.log", other, **second),
        serving(tmp_path, small_llama, *words, **first) as server,
    ):
        check_greedy_texts(server, small_llama)
