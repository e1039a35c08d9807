"""Experts, quantised weights and LoRA adapters, in whichever engine is installed."""

import contextlib
import importlib.util
import statistics

import peft
import pytest
import torch
import transformers

from tests.ecosystem import checkpoints, test_sglang, test_vllm
from tests.ecosystem.answers import PROMPTS, at_once, reference

pytestmark = pytest.mark.long

IS_VLLM = importlib.util.find_spec("vllm") is not None
ENGINE = test_vllm if IS_VLLM else test_sglang
# Steps have 1, 4 or 16 tokens, which give both fewer and more rows than there are experts.
SIZES = (
    ["--max-num-seqs=4", "--max-num-batched-tokens=16"]
    if IS_VLLM
    else ["--max-running-requests=4", "--chunked-prefill-size=16"]
)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
WEIGHTS_ONLY = {
    r".*0\.self_attn\.(q|k|v|qkv)_proj": "w4a16 with zero points",
    r".*0\.self_attn\.o_proj": "w4a16 reordered",
    r".*0\.mlp\..*(gate|up)_proj": "w8a16",
    r".*0\.mlp\..*down_proj": "w4a16",
    r".*1\.self_attn\.(q|k|v|qkv)_proj": "float8 weights",
    r".*1\.self_attn\.o_proj": "w4a16 with zero points by channel",
    r".*1\.mlp\..*_proj": "float8 weights by block",
}


@contextlib.contextmanager
def serving(folder, model, *words, ranks=1):
    """What is asked of it must compile nothing, and run none of the model's Python."""
    words = [*SIZES, f"--tensor-parallel-size={ranks}", *words]
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with ENGINE.serving(folder, model, *words, **variables) as server:
        server.at_first = ENGINE.statistics(server)
        yield server
        for temperature in (0, 1):
            server.create("A", 2, temperature, logprobs=1, presence_penalty=1)
        at_last = ENGINE.statistics(server)
        for name in ("compiles", "python_runs"):
            assert at_last[name] == server.at_first[name] > 0


@torch.no_grad()
def expected_of(tokenizer, model, prompt, count):
    given = tokenizer(prompt, return_tensors="pt")
    made = model.generate(
        **given, max_new_tokens=count, output_logits=True, return_dict_in_generate=True
    )
    text = tokenizer.decode(made.sequences[0, given.input_ids.size(1) :], skip_special_tokens=True)
    return text, torch.cat(made.logits).log_softmax(1).amax(1).tolist()


def check_answers(server, tokenizer, cases):
    """Each case is a prompt, the model that gives its answer, and what else to ask."""
    expected = [expected_of(tokenizer, model, prompt, 6) for prompt, model, _ in cases]
    answers = at_once(lambda case: server.create(case[0], 6, logprobs=1, **case[2]), cases)
    for answer, (text, logprobs) in zip(answers, expected, strict=True):
        assert answer.choices[0].text == text
        assert answer.choices[0].logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-3)


def check_model(server, path):
    tokenizer, model = reference(path)
    check_answers(server, tokenizer, [(prompt, model, {}) for prompt in PROMPTS[:10]])
    check_answers(server, tokenizer, [(PROMPTS[1], model, {})])


@pytest.mark.parametrize(("family", "ranks"), [("mixtral", 1), ("qwen2_moe", 2)])
def test_experts_give_transformers_answers(family, ranks, make_small_model, tmp_path):
    with serving(tmp_path, path := make_small_model(family), ranks=ranks) as server:
        check_model(server, path)


@pytest.mark.skipif(not IS_VLLM, reason="SGLang refuses both")
def test_grouped_routing_and_expert_parallelism(make_small_model, tmp_path):
    path = make_small_model("glm4_moe")
    with serving(tmp_path, path, "--enable-expert-parallel", ranks=2) as server:
        check_model(server, path)


def test_quantised_experts_give_the_answers_of_their_rounded_weights(make_small_model, tmp_path):
    schemes = {
        r".*0\.mlp\.experts.*_proj": "w4a16 with zero points",
        r".*1\.mlp\.experts.*_proj": "float8 weights",
    }
    packed, plain = checkpoints.write(make_small_model("qwen3_moe"), tmp_path, schemes)
    with serving(tmp_path, packed, ranks=2) as server:
        check_model(server, plain)


def test_quantised_activations_give_transformers_answers(small_llama, tmp_path):
    """A last digit can move an activation to the next code, so a few answers differ by more."""
    schemes = {
        r".*0\.self_attn\.(q|k|v|qkv)_proj": "w8a8 static",
        r".*0\.self_attn\.o_proj": "w8a8 with zero points",
        r".*0\.mlp\..*_proj": "w8a8",
        r".*1\.self_attn\.(q|k|v|qkv)_proj": "float8 static",
        r".*1\.self_attn\.o_proj": "float8",
        r".*1\.mlp\..*(gate|up)_proj": "float8 by block",
        r".*1\.mlp\.down_proj": "w4a8",
    }
    packed, _ = checkpoints.write(small_llama, tmp_path, schemes)
    expected = [expected_of(*reference(packed), prompt, 1)[1][0] for prompt in PROMPTS[:10]]
    with serving(tmp_path, packed) as server:
        answers = at_once(lambda prompt: server.create(prompt, 1, logprobs=1), PROMPTS[:10])
    found = [answer.choices[0].logprobs.token_logprobs[0] for answer in answers]
    errors = [abs(a - b) for a, b in zip(found, expected, strict=True)]
    assert statistics.median(errors) < 1e-4 and max(errors) < 0.2


def adapted(path, folder, seed, **settings):
    torch.manual_seed(seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(path)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings)).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_on_quantised_weights_give_pefts_answers(ranks, small_llama, tmp_path):
    """There are more adapters than slots, and one name is given to other weights."""
    packed, plain = checkpoints.write(small_llama, tmp_path, WEIGHTS_ONLY)
    settings = {
        "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
        "some": {"r": 3, "lora_alpha": 9, "target_modules": ["q_proj", "v_proj"]},
        "third": {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION},
        "newer": {"r": 2, "lora_alpha": 8, "target_modules": ["down_proj"]},
        "head": {"r": 2, "target_modules": ["q_proj", "lm_head"]},
    }
    models = {x: adapted(plain, tmp_path / x, n, **settings[x]) for n, x in enumerate(settings)}
    tokenizer, base = reference(packed)
    words = ["--enable-lora", "--max-lora-rank=8"]
    if IS_VLLM:
        words += ["--max-loras=2", f"--lora-modules=all={tmp_path}/all"]
    else:
        words += ["--max-loras-per-batch=3", f"--lora-paths=all={tmp_path}/all"]

    def change(verb, name, folder=""):
        asked = {"lora_name": name, "lora_path": str(tmp_path / folder)}
        return server.http.post(f"{'/v1' * IS_VLLM}/{verb}_lora_adapter", json=asked)

    def check(**named):
        ways = [(base, {})]
        ways += [(models[x], {"model" if IS_VLLM else "lora_path": n}) for n, x in named.items()]
        check_answers(server, tokenizer, [(x, *way) for x in PROMPTS[2:7:2] for way in ways])

    with serving(tmp_path, packed, *words, ranks=ranks) as server:
        for name in ("some", "third"):
            change("load", name, name).raise_for_status()
        check(all="all", some="some", third="third")
        change("unload", "some").raise_for_status()
        change("load", "some", "newer").raise_for_status()
        if IS_VLLM:  # it knows an adapter's prefixes by its name
            server.http.post("/reset_prefix_cache").raise_for_status()
        if ranks == 1:
            refusal = change("load", "head", "head")
            assert refusal.is_error and ("lm_head" if IS_VLLM else "target") in refusal.text
        check(all="all", some="newer")
