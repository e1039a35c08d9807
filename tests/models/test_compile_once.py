"""Real models whose sizes vary stop compiling. Each test also runs on a tiny model."""

import collections

import pytest
import torch
import transformers

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def compiles():
    torch.tpu.synchronize()
    return torch.tpu.stats()["compiles"]


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 999, "hidden_size": 32, "intermediate_size": 48}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=4, initializer_range=0.5, pad_token_id=0
    )
    return transformers.LlamaForCausalLM(config).eval()


def smollm2():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


def generate(model, lengths, tokens, **options):
    """From prompts of these lengths, padded on the left."""
    generator = torch.Generator().manual_seed(sum(lengths))
    prompts = torch.randint(300, 999, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return model.generate(
        (prompts * mask).to(model.device),
        attention_mask=mask.to(model.device),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        **{"do_sample": False} | options,
    ).tolist()


@pytest.mark.long
def test_200_tokens_of_smollm2():
    model, prompts = smollm2(), [(11,), (14,), (9,)]
    expected = [generate(model, lengths, 200) for lengths in prompts]
    model.to("tpu")
    counts = [compiles()]
    for lengths, tokens in zip(prompts, expected, strict=True):
        assert generate(model, lengths, 200) == tokens
        counts.append(compiles())
    print("programs:", [count - counts[0] for count in counts[1:]])
    assert counts[2] - counts[0] <= 40
    assert counts[3] == counts[2]


WAYS = {
    "sampling": ({"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8}, [()]),
    "beams": ({"num_beams": 3}, [()]),
    "padded batches": ({}, [(5, 7), (8, 3), (4, 6), (7, 2)]),
}


@pytest.mark.parametrize("make", [tiny_llama, pytest.param(smollm2, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "way", ["sampling", "padded batches", pytest.param("beams", marks=pytest.mark.long)]
)
def test_other_ways_to_generate(way, make):
    options, others = WAYS[way]
    prompts = [(length, *others[i % len(others)]) for i, length in enumerate((17, 20, 18, 19))]
    model = make()
    expected = generate(model, prompts[-1], 8, **options)
    model.to("tpu")
    counts = [compiles()]
    for lengths in prompts:
        tokens = generate(model, lengths, 8, **options)
        counts.append(compiles())
    print("programs:", [count - counts[0] for count in counts[1:]])
    assert counts[-1] == counts[-2]
    assert way == "sampling" or tokens == expected


def bert():
    """The first two layers of a small pretrained BERT."""
    return transformers.BertForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=2, **NO_DROPOUT
    )


def finetune_bert(device, wrap):
    torch.manual_seed(0)
    model = bert().train().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    forward = wrap(model)
    lengths = (8 + torch.randperm(249)[:100]).tolist()
    for batch, length in zip([4] * 99 + [3], lengths, strict=True):
        ids, labels = torch.randint(1000, 9000, (batch, length)), torch.randint(2, (batch,))
        mask = torch.arange(length) < torch.tensor([length, 5, length - 1, 7])[:batch, None]
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
        loss = forward(**{name: value.to(device) for name, value in inputs.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.long
@pytest.mark.parametrize(
    "wrap",
    [lambda model: model, lambda model: torch.compile(model, dynamic=True)],
    ids=["eager", "dynamic"],
)
@pytest.mark.libtpu
def test_finetuning_bert_on_100_lengths(wrap, fresh_dynamo):
    expected = list(finetune_bert("cpu", lambda model: model))
    with torch.tpu.capture() as programs:
        assert list(finetune_bert("tpu", wrap)) == pytest.approx(expected, abs=1e-3)
    uses = collections.Counter(program.stablehlo() for program in programs)
    steps = [text for text in uses if "dot_general" in text]
    print("programs:", len(uses), "of which steps:", len(steps))
    assert len(steps) <= 12
    commonest = max(steps, key=uses.get)
    bounded = next(program for program in programs if program.stablehlo() == commonest)
    assert bounded.compile_for("v6e-1").peak_bytes > 0
