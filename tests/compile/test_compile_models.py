"""Whole models under torch.compile: training, and generation with a static cache."""

import functools
import re

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from bench import workloads

compiled = functools.partial(torch.compile, backend="tpu", fullgraph=True)
pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.slow]


def check_training(prepare, steps=4):
    """`prepare` takes a device and a wrapper, and returns a step that gives its loss."""
    reference, step = prepare("cpu", lambda function: function), prepare("tpu", compiled)
    losses = [step() for _ in range(steps - 1)]
    torch.tpu.reset_stats()
    losses.append(step())
    stats = torch.tpu.stats()
    assert (stats["launches"], stats["compiles"], stats["fallbacks"]) == (1, 0, {})
    assert losses == pytest.approx([reference() for _ in range(steps)], rel=1e-3)


@pytest.mark.parametrize(
    "name", ["mlp", pytest.param("transformer", marks=pytest.mark.long), "cnn"]
)
def test_the_benchmarks_models_train(name):
    check_training(functools.partial(workloads.prepare, name))


def language_training(make_model, device, wrap):
    torch.manual_seed(0)
    model = make_model().to(device).train()
    model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks the graph
    ids = torch.randint(model.config.vocab_size, (2, 16)).to(device)
    optimizer, forward = torch.optim.AdamW(model.parameters(), lr=1e-4), wrap(model)

    def step():
        optimizer.zero_grad()
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def tiny_gpt2():
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **NO_DROPOUT))


def distilgpt2():
    return transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **NO_DROPOUT)


@pytest.mark.parametrize(
    "make_model", [tiny_gpt2, pytest.param(distilgpt2, marks=pytest.mark.long)]
)
def test_gpt2_trains(make_model):
    check_training(functools.partial(language_training, make_model))


def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
    )
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 64, (1, 5))


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, tokenizer("The capital of France is", return_tensors="pt").input_ids


@pytest.mark.parametrize("make", [tiny_llama, pytest.param(smollm2, marks=pytest.mark.long)])
def test_generation_with_a_static_cache(make):
    torch.manual_seed(0)
    model, prompt = make()
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    expected = model.generate(prompt, **options)

    with torch.tpu.capture() as programs:
        actual = model.tpu().generate(prompt.tpu(), cache_implementation="static", **options)
    assert actual.tolist() == expected.tolist()
    assert counters["stats"]["unique_graphs"] == 1

    texts = [program.stablehlo() for program in programs]
    _prefill, *decoding = [text for text in texts if "dot_general" in text]
    assert len(decoding) == 11
    assert len(set(decoding)) == 1
    donated = re.findall(r"tensor<1x\d+x\d+x\d+xf32> \{[^}]*(?:alias|donor)", decoding[-1])
    assert len(donated) == 2 * model.config.num_hidden_layers
