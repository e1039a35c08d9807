"""Models that read images."""

import base64
import io

import numpy
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from tests.ecosystem.answers import STORY, at_once
from tests.ecosystem.conftest import SMALL
from tests.ecosystem.test_vllm import serving, steady

pytestmark = pytest.mark.long


def picture(seed, width=56, height=56):
    blocks = numpy.random.default_rng(seed).integers(0, 256, (2, 2, 3), numpy.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def check_answers(server, path, chats):
    """Each chat is a list of texts and images."""
    processor = transformers.AutoProcessor.from_pretrained(path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype="float32")

    def part_for_server(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        part.save(file := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def ask(chat):
        messages = [{"role": "user", "content": list(map(part_for_server, chat))}]
        settings = {"max_tokens": 6, "temperature": 0, "logprobs": True}
        (answer,) = server.client.chat.completions.create(
            model="model", messages=messages, **settings
        ).choices
        return [token.logprob for token in answer.logprobs.content]

    for chat, found in zip(chats, at_once(ask, chats), strict=True):
        kinds = ["text" if isinstance(part, str) else "image" for part in chat]
        parts = [{"type": kind, kind: part} for kind, part in zip(kinds, chat, strict=True)]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        expected = model.generate(
            **inputs,
            max_new_tokens=6,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        assert found == pytest.approx([x.log_softmax(1).max().item() for x in expected], abs=2e-3)


def test_smolvlm_gives_transformers_answers(tmp_path):
    """Each image is one tile, and takes two steps."""
    name, path = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "model"
    snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"], local_dir=path)
    processor = transformers.AutoProcessor.from_pretrained(path)
    processor.image_processor.size = {"longest_edge": 512}
    processor.save_pretrained(path)
    (path / "preprocessor_config.json").unlink()
    chats = [[picture(0), "Which colours?"], [picture(0), picture(1), "Compare."], [STORY]]
    with serving(tmp_path, path, "--max-num-batched-tokens=128") as server, steady(server):
        check_answers(server, path, chats)
