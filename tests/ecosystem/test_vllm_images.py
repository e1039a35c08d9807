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
    """The image is cut into five tiles in place of seventeen, and takes several steps."""
    name, path = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "model"
    snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"], local_dir=path)
    processor = transformers.AutoProcessor.from_pretrained(path)
    processor.image_processor.size = {"longest_edge": 1024}
    processor.save_pretrained(path)
    (path / "preprocessor_config.json").unlink()
    words = ["--max-model-len=400", "--num-gpu-blocks-override=40", "--max-num-seqs=2"]
    with serving(tmp_path, path, *words) as server, steady(server):
        check_answers(server, path, [[picture(0), "Which colours?"], [STORY]])


@pytest.fixture
def small_qwen(path, tmp_path):
    """Its positions have three axes, and its images any size."""
    marks = [f"<|{x}|>" for x in ("vision_start", "image_pad", "vision_end", "video_pad")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.chat_template = (
        "{% for part in messages[0]['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}"
        "{% else %}" + "".join(marks[:3]) + "{% endif %}{% endfor %}"
    )
    start, image, end, video = tokenizer.convert_tokens_to_ids(marks)
    rotation = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 100}
    config = transformers.Qwen2VLConfig(
        text_config=SMALL | {"vocab_size": len(tokenizer), "rope_parameters": rotation},
        vision_config={"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 128},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    size = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=tokenizer.chat_template,
    ).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_several_images_of_several_sizes_compile_only_the_encoder(small_qwen, tmp_path):
    def chats(seed):
        wide, large = picture(seed, 140, 56), picture(seed + 1, 224, 224)
        return [[wide, "What?"], [STORY, large, "and", wide, STORY], [large, "Why?"], [STORY]]

    words = ["--limit-mm-per-prompt.video=0", "--chat-template-content-format=openai"]
    with serving(tmp_path, small_qwen, *words) as server:
        check_answers(server, small_qwen, chats(0))
        with steady(server):
            check_answers(server, small_qwen, chats(2) + chats(0))
