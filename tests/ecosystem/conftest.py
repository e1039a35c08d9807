"""The servers that the engines' tests share, and their models."""

import importlib.util

import pytest
import torch

if not importlib.util.find_spec("compressed_tensors"):  # it comes with each engine
    collect_ignore = ["test_packed_products.py", "test_served_layers.py"]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
    "qwen2_moe": EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 96},
    "glm4_moe": EXPERTS
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
    "gemma2": {
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window": 16,
        "attn_logit_softcapping": 2.0,
        "tie_word_embeddings": True,
    },
}


@pytest.fixture(scope="module")
def path():
    return pytest.importorskip("huggingface_hub").snapshot_download(
        NAME, allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )


@pytest.fixture(scope="module")
def start(request, path, tmp_path_factory):
    """Starts the test module's engine, each time on the same disk cache."""
    cache, serving = str(tmp_path_factory.mktemp("cache")), request.module.serving
    return lambda: serving(tmp_path_factory.mktemp("s"), path, TORCH_TPU_CACHE_DIR=cache)


@pytest.fixture(scope="module")
def server(request, start):
    with start() as running:
        running.at_first = request.module.statistics(running)
        yield running


@pytest.fixture(scope="module")
def make_small_model(path, tmp_path_factory):
    import transformers  # some groups' pins break it

    def make(family):
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        settings = SMALL | FAMILIES[family] | {"vocab_size": len(tokenizer)}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **settings)
        )
        for name, bias in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                bias.normal_(std=0.2)
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make


@pytest.fixture(scope="module")
def small_llama(make_small_model):
    """SmolLM2's three key heads do not divide by two."""
    return make_small_model("llama")
