"""Pretrained models on real text, a photograph and speech, through the libraries' own entry
points."""

import wave
from pathlib import Path

import numpy
import pytest
import torch
import transformers

from tests.ecosystem import sweep, vision

pytestmark = pytest.mark.long

SPEECH = Path("/usr/share/sounds/alsa/Front_Center.wav")
GREEDY = {"max_new_tokens": 12, "do_sample": False, "num_beams": 1}


def photograph():
    samples = pytest.importorskip("sklearn.datasets")
    return pytest.importorskip("PIL.Image").fromarray(samples.load_sample_image("flower.jpg"))


def speech():
    assert SPEECH.exists(), "the recording comes with the package alsa-utils: install that"
    with wave.open(str(SPEECH)) as file:
        samples = numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16)
        return samples[:: file.getframerate() // 16000].astype(numpy.float32) / 32768


def assert_alike(ours, expected):
    if isinstance(expected, dict):
        assert ours.keys() == expected.keys()
        ours, expected = list(ours.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(ours, expected, strict=True):
            assert_alike(*pair)
    else:
        assert ours == (pytest.approx(expected, abs=1e-4) if type(expected) is float else expected)


PIPELINES = {
    "openai-community/gpt2": ("text-generation", lambda: "The tide rises because", GREEDY),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "text-generation",
        lambda: [{"role": "user", "content": "Name a river."}],
        GREEDY,
    ),
    "google-bert/bert-base-uncased": ("fill-mask", lambda: "Bees make [MASK].", {}),
    "google/vit-base-patch16-224": ("image-classification", photograph, {}),
    "microsoft/resnet-50": ("image-classification", photograph, {}),
    "facebook/detr-resnet-50": ("object-detection", photograph, {"threshold": 0.1}),
    "openai/whisper-tiny": ("automatic-speech-recognition", speech, {}),
    "facebook/wav2vec2-base-960h": ("automatic-speech-recognition", speech, {}),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_give_the_cpus_answers(name):
    task, given, options = PIPELINES[name]
    on_cpu, on_device = (
        transformers.pipeline(task, name, device=x, dtype="float32") for x in ("cpu", "tpu")
    )
    assert on_device.model.device.type == "tpu"
    expected = on_cpu(given(), **options)
    assert expected
    assert_alike(on_device(given(), **options), expected)


def test_t5_translates_under_a_device_map():
    name = "google-t5/t5-small"
    given = transformers.AutoTokenizer.from_pretrained(name)(
        "translate English to German: The bridge is old.", return_tensors="pt"
    )
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    expected = load(name).generate(**given, **GREEDY)
    tokens = load(name, device_map="tpu").generate(**given.to("tpu"), **GREEDY)
    assert tokens.device.type == "tpu" and tokens.tolist() == expected.tolist()


def test_a_sentence_encoder_picks_the_device():
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Rain.", "The ferry leaves at nine."]
    model = load(name)
    assert model.device.type == "tpu"
    numpy.testing.assert_allclose(
        model.encode(texts), load(name, device="cpu").encode(texts), atol=1e-5
    )


def test_a_pretrained_timm_model_classifies_alike():
    timm = vision.timm()
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    image = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photograph())[
        None
    ]
    expected = model(image)
    assert sweep.distance([model.to("tpu")(image.to("tpu")).cpu()], [expected]) < 1e-4


def test_a_diffusion_pipeline_draws_the_cpus_image():
    """Its weights are random."""
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())

    def draw(device):
        generator = torch.Generator().manual_seed(0)
        return pipeline.to(device)(
            generator=generator, num_inference_steps=4, output_type="np"
        ).images

    expected = draw("cpu")
    numpy.testing.assert_allclose(draw("tpu"), expected, atol=2e-3)
    assert unet.device.type == "tpu"
