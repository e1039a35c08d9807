"""The demo: the real distilgpt2 against the CPU, and the files that users give it."""

import codecs
import contextlib
import json
import os
import subprocess
import sys
import unicodedata

import pytest
import torch
import transformers

from examples import finetune

TEXT = "The café opened at nine.\n\nZoë said “good morning”.\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "effort",
    [contextlib.nullcontext, pytest.param(torch.tpu.full_compiles, marks=pytest.mark.long)],
)
def test_distilgpt2_has_the_cpus_losses_on_a_fixed_set_of_programs(effort):
    steps, batch = 5, 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(finetune.MODEL)
    tokens = tokenizer(finetune.python_manual()[:2000]).input_ids
    training, held_out = finetune.split_tokens(tokens, batch, length=16)

    model = finetune.load_model(torch.device("cpu"), dropout=False)
    expected = list(finetune.train(model, training, steps, batch))
    expected.append(finetune.evaluate(model, held_out, batch))

    losses, counts = [], []
    with torch.tpu.set_eager_mode("fused"), effort():
        model = finetune.load_model(torch.device("tpu"), dropout=False)
        torch.tpu.reset_stats()
        for loss in finetune.train(model, training, steps, batch):
            losses.append(loss)
            counts.append(torch.tpu.stats())
            torch.tpu.reset_stats()
        losses.append(finetune.evaluate(model, held_out, batch))

    assert model.lm_head.weight is model.transformer.wte.weight
    assert losses == pytest.approx(expected, abs=1e-3)
    assert [step["compiles"] for step in counts[3:]] == [0, 0]
    assert not any(step["fallbacks"] for step in counts)
    if effort is torch.tpu.full_compiles:
        assert all(1 <= step["launches"] <= 3 for step in counts), counts

    prompt = held_out[0, :9]
    sample = finetune.sample(model, prompt)
    assert sample[:9] == prompt.tolist()
    assert len(sample) == 9 + finetune.SAMPLE_TOKENS


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-32", "cp1252")),
        *(TEXT.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be")),
        codecs.BOM_UTF16_BE + TEXT.replace("\n", "\r\n").encode("utf-16-be"),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r", " \r\r\n")),
        unicodedata.normalize("NFD", TEXT).rstrip().encode(),
    ],
    ids=lambda data: data[:6].hex(),
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert finetune.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no text"),
        (codecs.BOM_UTF8 + b" \r\n", "no text"),
        (b"PK\3\4\0\0binary", "not a plain text file"),
        (TEXT.encode() + b"caf\xe9\n", "line 4 .* is not utf-8"),
        ("Добрый день".encode("cp1251"), "--encoding"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(finetune.InputError, match=message):
        finetune.read_text(tmp_path / "text")


def test_a_named_encoding_and_a_missing_file(tmp_path):
    with pytest.raises(finetune.InputError, match="No such file"):
        finetune.read_text(tmp_path / "text")
    (tmp_path / "text").write_bytes("Добрый день\n".encode("cp1251"))
    assert finetune.read_text(tmp_path / "text", "cp1251") == "Добрый день\n"


def test_a_short_western_text_with_many_accents(tmp_path, capsys):
    text = "Où est l'été? Ça coûte 5 €, à côté.\n"
    (tmp_path / "text").write_bytes(text.encode("cp1252"))
    assert finetune.read_text(tmp_path / "text") == text
    assert "as cp1252" in capsys.readouterr().err


def run_without_a_hub(folder, *words):
    command = [sys.executable, finetune.__file__, "--steps", "2", "--batch", "1", "--length", "8"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder)}
    return subprocess.run([*command, *words], env=offline, capture_output=True, text=True)


@pytest.mark.slow
def test_with_no_hub_the_weights_are_random(tmp_path):
    ended = run_without_a_hub(tmp_path, "--device", "cpu", "--save", tmp_path / "losses.json")
    assert ended.returncode == 0, ended.stderr
    assert "distilgpt2 with random weights" in ended.stdout
    saved = json.loads((tmp_path / "losses.json").read_text())
    assert saved["weights"] == "random" and saved["held_out"][1] < saved["held_out"][0]
    assert [f"loss {loss:.4f}" in ended.stdout for loss in saved["losses"]] == [True, True]


@pytest.mark.slow
def test_pretrained_weights_can_be_insisted_on(tmp_path):
    ended = run_without_a_hub(tmp_path, "--weights", "pretrained")
    assert ended.returncode == 1 and "error: cannot fetch" in ended.stderr


@pytest.mark.slow
def test_random_weights_have_distilgpt2s_architecture():
    config = transformers.AutoConfig.from_pretrained(finetune.MODEL)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config)
        ours = finetune.load_model(torch.device("meta"), dropout=True, pretrained=False)
    assert str(ours) == str(real) and ours.config.n_head == config.n_head


def test_held_out_rows_are_never_trained_on():
    training, held_out = finetune.split_tokens(list(range(67)), batch=4, length=8)
    assert training.flatten().tolist() == list(range(32))
    assert held_out.flatten().tolist() == list(range(32, 64))
    with pytest.raises(finetune.InputError, match="too short: it has 63 tokens.* need 64"):
        finetune.split_tokens(list(range(63)), batch=4, length=8)
