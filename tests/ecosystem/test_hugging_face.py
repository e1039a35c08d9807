"""transformers, accelerate, peft, TRL and safetensors."""

import functools
import inspect
import runpy

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers

from tests.ecosystem import examples

pytestmark = [pytest.mark.slow, pytest.mark.not_strict]


@functools.cache
def example():
    return runpy.run_path(str(examples.FOLDER / "hugging_face.py"))


class CountCompiles(transformers.TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_step_end(self, *_args, **_kwargs):
        self.counts.append(torch.tpu.stats()["compiles"])


@pytest.fixture
def train(tmp_path):
    def run(*words):
        options = example()["parser"].parse_args([*words, "--output", str(tmp_path)])
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        trainer = example()["make_trainer"](options)
        trainer.add_callback(counter := CountCompiles())
        trainer.train(options.resume)
        assert trainer.model.device.type == ("cpu" if options.cpu else "tpu")
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return trainer.model, losses, counter.counts

    yield run
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("words", ["", "--bf16", "--lora", "--lora --bf16"])
def test_training_follows_the_cpu_and_stops_compiling(words, train):
    _, expected, _ = train("--cpu", *words.split())
    _, losses, compiles = train(*words.split())
    assert losses == pytest.approx(expected, rel=1e-2 if "bf16" in words else 1e-4)
    assert losses[-1] < losses[0] - 0.05
    assert compiles[-1] == compiles[2]


@pytest.mark.parametrize("words", ["", "--lora"])
def test_training_with_dropout_resumes_and_reloads(words, train, tmp_path):
    words = ["--dropout", "0.5", *words.split()]
    model, losses, _ = train(*words)
    _, resumed, compiles = train(*words, "--resume", str(tmp_path / "checkpoint-4"))
    assert len(compiles) == 4 and resumed == pytest.approx(losses, rel=1e-5)

    ids = torch.arange(9, device="tpu")[None]
    expected = model.eval()(ids).logits
    if "--lora" in words:
        reloaded = peft.PeftModel.from_pretrained(model.unload(), tmp_path / "checkpoint-8")
    else:
        reloaded = type(model).from_pretrained(tmp_path / "checkpoint-8", device_map="auto")
    torch.testing.assert_close(reloaded(ids).logits, expected)


@pytest.mark.long
@pytest.mark.parametrize("words", ["", "--lora"])
def test_ranks_under_torchrun_train_one_model(words, tmp_path):
    def run(*more, **options):
        output = examples.output_of(
            tmp_path, "hugging_face.py", *words.split(), *more, ranks=2, **options
        )
        return examples.results_in(output)

    first, second = run()
    assert first["weights"] == second["weights"]
    assert first["losses"] == pytest.approx(run("--cpu", on_cpu=True)[0]["losses"], rel=1e-4)


@pytest.mark.parametrize("device", ["tpu", "tpu:0", torch.device("tpu"), 0])
def test_safetensors_saves_from_and_loads_to_the_device(device, tmp_path):
    saved = {
        "x": torch.arange(6.0, device="tpu").view(2, 3).bfloat16(),
        "y": torch.ones(1, device="tpu"),
    }
    safetensors.torch.save_file(saved, path := tmp_path / "x.safetensors", {"a": "b"})
    torch.testing.assert_close(safetensors.torch.load_file(path, device), saved)
    with safetensors.safe_open(path, framework="pt", device=device) as file:
        assert isinstance(file, safetensors.safe_open) and file.metadata() == {"a": "b"}
        torch.testing.assert_close(file.get_slice("x")[1:], saved["x"][1:])


def test_a_pipeline_takes_the_device():
    class Encoder(transformers.Pipeline):
        def _sanitize_parameters(self):
            return {}, {}, {}

        def preprocess(self, ids):
            return {"input_ids": torch.tensor([ids])}

        def _forward(self, inputs):
            return self.model(**inputs)

        def postprocess(self, outputs):
            return outputs.last_hidden_state

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2Model(config).eval()
    expected = Encoder(model, device=-1)([[1, 2]])
    assert model.device.type == "cpu"
    for settings in ({}, {"device": 0}):
        torch.testing.assert_close(Encoder(model.cpu(), **settings)([[1, 2]]), expected)
        assert model.device.type == "tpu"


def test_the_adapters_are_still_needed(tmp_path, monkeypatch):
    safetensors.torch.save_file({}, tmp_path / "x")
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open.original(tmp_path / "x", "pt", "tpu")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert accelerate.PartialState._prepare_backend.original(None)[1] == "NO"
    assert "tpu" not in transformers.Trainer._save_rng_state.__wrapped__.__code__.co_consts
    assert "is_torch_tpu" not in inspect.getsource(transformers.Pipeline.__init__.__wrapped__)
