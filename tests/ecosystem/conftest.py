"""The models that the serving engines are tested on."""

import pytest
import torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def path():
    return pytest.importorskip("huggingface_hub").snapshot_download(
        NAME, allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )


@pytest.fixture(scope="module")
def small_llama(path, tmp_path_factory):
    """SmolLM2's three key heads do not divide by two."""
    import transformers  # some groups' pins break it

    torch.manual_seed(0)
    tokenizer, folder = (
        transformers.AutoTokenizer.from_pretrained(path),
        tmp_path_factory.mktemp("llama"),
    )
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
