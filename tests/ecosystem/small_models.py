"""Builds a small model and its inputs for a transformers architecture, from its default config."""

import contextlib
import importlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

BATCH, LENGTH, WIDTH, VOCABULARY = 2, 8, 32, 128
MAX_WEIGHTS = 30_000_000

# In order of preference.
HEADS = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "base": auto.MODEL_MAPPING_NAMES,
}

# A setting whose name matches gets this value, or keeps a smaller one.
SIZES = {
    r"(num_)?(hidden_|encoder_|decoder_|text_|vision_)?layers|n_layers?|depth|num_blocks": 2,
    r"(num_|n_)(\w*attention_|query_|key_value_|kv_)?heads?|(en|de)coder_(num_)?attention_heads": 2,
    r"(\w+_)?hidden_(size|dim)|d_model|n_embd|dim|"
    r"(emb|embed|embedding|projection)_(dim|size)": WIDTH,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|n_inner|d_inner|dff|mlp_dim|\w*lora_rank": 2 * WIDTH,
    r"(\w+_)?head_dim|d_kv|d_head|rotary_dim|kv_channels": WIDTH // 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_topk|top_k_experts|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace|n_groups|mamba_n_groups": 1,
    r"\w*vocab_size\w*": VOCABULARY,
    r"state_size|mamba_d_state|ssm_state_size|chunk_size|mamba_chunk_size": 8,
    r"max_position_embeddings|n_positions": 512,
    r"num_queries": 10,
    r"(attn|expert)_layer_period": 2,
    r"attn_layer_offset": 1,
}
PER_LAYER = (
    "layer_types",
    "mlp_layer_types",
    "layers_block_type",
    "no_rope_layers",
    "attention_layers",
)


def architectures():
    return sorted({name for mapping in HEADS.values() for name in mapping})


def _put(config, name, value):
    with contextlib.suppress(Exception):  # some are derived, and some validated
        setattr(config, name, value)


def _shrink(config, patterns):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, patterns)
        elif type(value) is int:
            size = next((SIZES[x] for x in patterns if re.fullmatch(x, name)), value)
            is_token = name.endswith(("token_id", "token_index")) and value >= VOCABULARY
            _put(config, name, VOCABULARY - 1 - value % 8 if is_token else min(size, value))
        elif name == "depths" and isinstance(value, list | tuple):
            _put(config, name, [min(each, 1 + (i == 0)) for i, each in enumerate(value)])
    for name in PER_LAYER:
        if isinstance(kinds := vars(config).get(name), list):
            count = getattr(config, "num_hidden_layers", len(kinds))
            _put(config, name, [*dict.fromkeys(kinds), *kinds][:count])
    if vars(config).get("kv_lora_rank"):  # latent attention
        for name in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "head_dim"):
            _put(config, name, WIDTH // 2)
        _put(config, "qk_head_dim", WIDTH)
    if "mamba_n_heads" in vars(config):
        inner = vars(config).get("mamba_d_ssm") and 2 * WIDTH
        _put(config, "mamba_d_ssm", inner)
        config.mamba_n_heads, config.mamba_d_head = 4, WIDTH // 2
    if config.model_type == "mamba2":
        config.num_heads = 4


def _image_size(config):
    config = getattr(config, "vision_config", None) or config
    size = getattr(config, "image_size", None) or 64
    return tuple(size) if isinstance(size, list | tuple) else (size, size)


def _inputs(model):
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    ids = torch.randint(3, VOCABULARY // 2, (BATCH, LENGTH))
    mask = (torch.arange(LENGTH) >= torch.tensor([[0], [2]])).long()
    pixels = torch.randn(BATCH, getattr(config, "num_channels", 3), *_image_size(config))
    if frames := getattr(config, "num_frames", None):
        pixels = pixels[:, None].repeat(1, frames, 1, 1, 1)
    bins, positions = (
        getattr(config, "num_mel_bins", 80),
        getattr(config, "max_source_positions", 32),
    )
    choices = {
        "input_ids": [
            {"input_ids": ids, "attention_mask": mask},
            {"input_ids": ids},
            {"input_ids": ids, "attention_mask": mask, "pixel_values": pixels},
        ],
        "pixel_values": [{"pixel_values": pixels}, {"pixel_values": pixels, "input_ids": ids}],
        "input_values": [{"input_values": torch.randn(BATCH, 2000)}],
        "input_features": [
            {"input_features": torch.randn(BATCH, bins, 2 * positions)},
            {
                "input_features": torch.randn(
                    BATCH, 32, getattr(config, "feature_projection_input_dim", bins)
                )
            },
        ],
    }
    for inputs in choices.get(main, ()):
        if "decoder_input_ids" in accepted:
            yield inputs | {"decoder_input_ids": ids[:, 2:6]}
        else:
            yield inputs


def candidates(architecture):
    """Gives a head's name, a model and its inputs. Not all of them run."""
    head = next(name for name, mapping in HEADS.items() if architecture in mapping)
    names = HEADS[head][architecture]
    kind = getattr(transformers, names if isinstance(names, str) else names[0])
    every = list(SIZES)
    for patterns in (every, [every[0], every[3], *every[5:]]):  # the second keeps the widths
        try:
            config = kind.config_class()
            _shrink(config, patterns)
            with torch.device("meta"):
                if kind(config).num_parameters() > MAX_WEIGHTS:
                    continue
            torch.manual_seed(0)
            model = kind(config).float().eval()
            yield from ((head, model, inputs) for inputs in list(_inputs(model)))
        except Exception:
            continue


def warm_up():
    """Imports what most models need, so that forks need not."""
    importlib.import_module("torch_tpu._ops._decompositions")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for architecture in ("llama", "vit"):
        _, model, inputs = next(candidates(architecture))
        model(**inputs)
