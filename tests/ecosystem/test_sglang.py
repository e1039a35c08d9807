import json
import sys

import pytest
import torch

from tests.ecosystem import servers
from tests.ecosystem.answers import (
    STORY,
    at_once,
    check_greedy_texts,
    check_steady,
    greedy_text,
    reference,
)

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
    "--schedule-conservativeness=0.1",
    "--served-model-name=model",
    "--port=8000",
    "--enable-cache-report",
    "--sleep-on-idle",  # or its scheduler takes a core from the CPU's reference run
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
    with server.create(STORY, 200, stream=True, ignore_eos=True) as stream:
        next(stream)
    assert server.complete(STORY) == greedy_text(path, STORY)


def test_malformed_requests_leave_another_running(server, path):
    malformed = [
        {"input_ids": [1, 10**6]},
        {"input_ids": [1, -3]},
        {"input_ids": []},
        {"text": "A", "sampling_params": {"temperature": -1}},
        {"text": "A", "sampling_params": {"logit_bias": {"1000000": 1}}},
        {"text": "A", "sampling_params": {"json_schema": "{"}},
        {"text": "A", "return_logprob": True, "token_ids_logprob": [10**6]},
        {"text": "A", "return_logprob": True, "top_logprobs_num": 10**6},
        {"text": "A", "return_logprob": True, "top_logprobs_num": -2},
        {"text": "A", "return_logprob": True, "logprob_start_len": 9},
        {"text": "A", "return_hidden_states": True},
        {"text": "A", "lora_path": "absent"},
    ]
    with server.create(STORY, 60, stream=True) as stream:
        assert server.http.post("/generate", content="{").status_code == 400
        for asked in malformed:
            assert server.http.post("/generate", json=asked).status_code == 400, asked
        assert "".join(part.choices[0].text for part in stream) == greedy_text(path, STORY, 60)


def generate(server, prompt, count, settings=None, **others):
    settings = {"max_new_tokens": count, "temperature": 0} | (settings or {})
    asked = {"text": prompt, "sampling_params": settings, **others}
    return server.http.post("/generate", json=asked).raise_for_status().json()


def test_a_full_cache_takes_requests_back_and_answers_rightly(server, path):
    prompts = [f"{n} " + STORY[: 20 + n] for n in range(5)]
    expected = [greedy_text(path, prompt, 100, min_new_tokens=100) for prompt in prompts]
    answers = at_once(
        lambda prompt: generate(server, prompt, 100, {"min_new_tokens": 100}), prompts
    )
    assert [answer["text"] for answer in answers] == expected
    assert any(answer["meta_info"]["num_retractions"] for answer in answers)


@torch.no_grad()
def logits_of(path, prompt):
    tokenizer, model = reference(path)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    return tokens[0], model(tokens).logits[0]


def check_rows(found, values, tokens):
    assert [[each[1] for each in row] for row in found] == tokens.tolist()
    found = torch.tensor([[each[0] for each in row] for row in found])
    torch.testing.assert_close(found, values, atol=1e-3, rtol=0)


def test_logprobs_of_prompts_are_transformers(server, path):
    """They span one step or several, beside each other. The last three need all the logits."""

    def check(case):
        prompt, start, count, likeliest, named = case
        tokens, logits = logits_of(path, prompt)
        asked = {"top_logprobs_num": likeliest, "token_ids_logprob": named}
        answer = generate(
            server, prompt, count, return_logprob=True, logprob_start_len=start, **asked
        )
        found, expected = answer["meta_info"], logits.log_softmax(1)[start:]
        following = tokens[start + 1 :, None]
        rows = [[each] for each in found["input_token_logprobs"][1:]]
        check_rows(rows, expected.gather(1, following), following)
        if likeliest:
            rows = found["input_top_logprobs"][1:] + found["output_top_logprobs"][:count]
            check_rows(rows, *expected[: len(rows)].topk(likeliest))
        if named:
            rows = found["input_token_ids_logprobs"][1:] + found["output_token_ids_logprobs"]
            check_rows(rows, expected[:, named], torch.tensor([named] * len(expected)))

    cases = [(STORY, 0, 1, 0, None), (STORY * 7, 0, 1, 2, None), (STORY * 7, 90, 1, 3, None)]
    at_once(check, cases)
    cases += [(STORY * 4, 3, 1, 0, [5, 7]), (STORY, 0, 0, 0, [9]), ("A cat", 0, 1, 21, None)]
    at_once(check, cases)


def test_draws_keep_to_the_filters_and_have_tempered_logprobs(server, path):
    """SGLang takes top_p as a share of all chances, and not of those that top_k keeps."""
    chances, tokens = (logits_of(path, STORY)[1][-1] / 3).softmax(0).topk(4)
    settings = {"temperature": 3, "top_k": 4, "top_p": (chances[:2].sum() + chances[2] / 2).item()}
    answers = at_once(
        lambda _: generate(server, STORY, 1, settings, return_logprob=True), range(80)
    )
    drawn = {x[1]: x[0] for each in answers for x in each["meta_info"]["output_token_logprobs"]}
    expected = dict(zip(tokens[:3].tolist(), chances.log().tolist(), strict=False))
    assert drawn == pytest.approx(expected, abs=1e-3)


def test_beam_search_finds_transformers_text(server, path):
    answer = generate(server, STORY, 4, {"beam_width": 3})
    assert answer["text"] == greedy_text(path, STORY, 4, num_beams=3)


def test_penalties_biases_and_grammars(server, path):
    tokenizer, _ = reference(path)
    (word,) = tokenizer.encode(" moon")
    assert server.complete("A", 2, logit_bias={word: 100}) == " moon moon"
    penalised = {"presence_penalty": 2, "logit_bias": {word: 40}}
    answer = generate(server, "A", 2, penalised, return_logprob=True, top_logprobs_num=2)
    first, second = answer["meta_info"]["output_top_logprobs"][1]
    logits = logits_of(path, "A moon")[1][-1].tolist()
    logits[word] += 40 - 2
    assert answer["output_ids"][0] == word and word in (first[1], second[1])
    assert first[0] - second[0] == pytest.approx(logits[first[1]] - logits[second[1]], abs=1e-3)
    early = {"logit_bias": {tokenizer.eos_token_id: 100}, "min_tokens": 2}
    assert server.complete("A", 9, **early) == greedy_text(path, "A", 2)
    truths = json.loads(server.complete("Two truths: ", 40, regex=r"\[(true|false), false\]"))
    assert list(map(type, truths)) == [bool, bool]


def test_mixed_requests_compile_nothing_and_memory_is_flat(server):
    check_steady(server, statistics)
    assert statistics(server)["python_runs"] == server.at_first["python_runs"]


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
