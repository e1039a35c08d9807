"""Speculation, logits processors and new weights."""

import json
import shutil

import pytest
import torch
import transformers

from tests.ecosystem.answers import (
    PROMPTS,
    STORY,
    at_once,
    check_greedy_texts,
    greedy_text,
    reference,
)
from tests.ecosystem.test_vllm import serving, steady

pytestmark = pytest.mark.long


def changed_copy(path, folder, noise):
    shutil.copytree(path, folder)
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def speculating(folder, path, *words, **settings):
    settings = json.dumps({"num_speculative_tokens": 3, **settings})
    return serving(folder, path, f"--speculative-config={settings}", *words)


def check_speculation(server, path):
    check_greedy_texts(server, path)
    prompts = [f"{n} {STORY * 3}" for n in range(6)]  # more than the cache holds
    expected = [greedy_text(path, prompt, 30) for prompt in prompts]
    assert at_once(lambda prompt: server.complete(prompt, 30), prompts) == expected
    assert server.metric("vllm:num_preemptions_total") > 0
    guessed = server.metric("vllm:spec_decode_num_draft_tokens_total")
    assert guessed / 10 < server.metric("vllm:spec_decode_num_accepted_tokens_total") < guessed
    penalised = server.complete(STORY * 2, 20, repetition_penalty=1.05)
    assert penalised == greedy_text(path, STORY * 2, 20, repetition_penalty=1.05)
    tokenizer, model = reference(path)
    prompt = tokenizer.encode(STORY * 20)[:246]  # up to the longest text
    (answer,) = server.create(prompt, 10, logprobs=0, return_token_ids=True).choices
    logprobs = model(torch.tensor([prompt + answer.token_ids])).logits[0, 245:-1].log_softmax(1)
    assert answer.token_ids == logprobs.argmax(1).tolist()
    assert answer.logprobs.token_logprobs == pytest.approx(logprobs.amax(1).tolist(), abs=1e-3)


def test_guesses_from_the_text_change_no_answer(path, tmp_path):
    settings = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 4}
    with speculating(tmp_path, path, **settings) as server, steady(server):
        check_speculation(server, path)
        schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 6, "maxItems": 6}
        prompt = "[true, true, true, 7, true, true, 7] "
        truths = json.loads(server.complete(prompt, 80, structured_outputs={"json": schema}))
        assert list(map(type, truths)) == [bool] * 6


def test_a_draft_model_changes_no_answer_and_no_seeded_draw(small_llama, tmp_path):
    def draws(server):
        return at_once(lambda n: server.complete(STORY, 20, temperature=0.3, seed=n), range(4))

    draft = changed_copy(small_llama, tmp_path / "draft", 0.003)
    settings = {"method": "draft_model", "model": draft}
    with speculating(tmp_path, small_llama, **settings) as server, steady(server):
        check_speculation(server, small_llama)
        guessing = draws(server)
    (plain := tmp_path / "plain").mkdir()
    with serving(plain, small_llama, "--no-async-scheduling") as server:
        assert draws(server) == guessing and len(set(guessing)) == 4


def test_logits_processors_follow_their_requests(small_llama, tmp_path):
    names = [f"tests.ecosystem.vllm_processors:{name}" for name in ("Counting", "OnlyLikeliest")]

    def ask(n):
        if n % 3 == 0:
            text = server.complete(PROMPTS[n], temperature=2, vllm_xargs={"likeliest": 1})
            assert text == greedy_text(small_llama, PROMPTS[n])
        else:
            given = {"vllm_xargs": {"first": 100 * n}, "return_token_ids": True}
            (answer,) = server.create(PROMPTS[n], 1 + 2 * n, temperature=1, **given).choices
            assert answer.token_ids == list(range(100 * n, 102 * n + 1))

    with serving(tmp_path, small_llama, "--logits-processors", *names) as server, steady(server):
        at_once(ask, range(16))


@pytest.mark.parametrize("ranks", [1, 2])
def test_new_weights_compile_nothing(ranks, small_llama, tmp_path):
    trained = changed_copy(small_llama, tmp_path / "trained", 0.1)
    assert greedy_text(trained, STORY) != greedy_text(small_llama, STORY)
    with serving(tmp_path, small_llama, f"-tp={ranks}") as server, steady(server):
        for path in (trained, small_llama):
            call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
            server.http.post("/collective_rpc", json=call).raise_for_status()
            server.http.post("/reset_prefix_cache").raise_for_status()
            check_greedy_texts(server, path)
