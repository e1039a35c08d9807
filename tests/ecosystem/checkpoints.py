"""Writes compressed-tensors checkpoints with that library's own routines."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file


def _scheme(preset, weights=None, inputs=None):
    """Groups and blocks are small enough for a tiny model on two ranks."""
    scheme = preset_name_to_scheme(preset, []).model_dump()
    for part, changes in ("weights", weights), ("input_activations", inputs):
        if scheme[part] and scheme[part]["group_size"]:
            scheme[part]["group_size"] = 32
        if scheme[part] and scheme[part]["block_structure"]:
            scheme[part]["block_structure"] = [32, 32]
        if changes:
            scheme[part] |= changes
    if inputs is False:
        scheme["input_activations"] = None
    is_float = scheme["weights"]["type"] == "float"
    stored_as = "int" if scheme["input_activations"] else "pack"
    return scheme | {"format": f"{'float' if is_float else stored_as}-quantized"}


BY_CHANNEL = {"strategy": "channel", "group_size": None}
STATIC = {"strategy": "tensor", "dynamic": False}
SCHEMES = {
    "w8a16": _scheme("W8A16", BY_CHANNEL),
    "w4a16": _scheme("W4A16"),
    "w4a16 with zero points": _scheme("W4A16_ASYM"),
    "w4a16 with zero points by channel": _scheme("W4A16_ASYM", BY_CHANNEL),
    "w4a16 reordered": _scheme("W4A16", {"actorder": "group"}),
    "float8 weights": _scheme("FP8", inputs=False),
    "float8 weights by block": _scheme("FP8_BLOCK", inputs=False),
    "w8a8": _scheme("W8A8"),
    "w8a8 with zero points": _scheme("W8A8", inputs={"symmetric": False}),
    "w8a8 static": _scheme("W8A8", inputs=STATIC | {"symmetric": False}),
    "w4a8": _scheme("W4A8"),
    "float8": _scheme("FP8_DYNAMIC"),
    "float8 static": _scheme("FP8"),
    "float8 by block": _scheme("FP8_BLOCK"),
}


def quantise(weight, described):
    """Gives the tensors that a checkpoint has for it, and the weight that they stand for."""
    scheme = QuantizationScheme(**described)
    given, (rows, columns), state = scheme.weights, weight.shape, {}
    height, width = given.block_structure or (1, given.group_size or columns)
    ordered, order = weight, {}
    if given.actorder == "group":
        places = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
        state["weight_g_idx"] = order["g_idx"] = (places // width).int()
        ordered = weight[:, places.argsort()]
    blocks = ordered.view(rows // height, height, -1, width)
    ends = (
        weight.aminmax()
        if given.strategy == "tensor"
        else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    )
    scale, zero = calculate_qparams(*ends, given)
    state |= {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    if (inputs := scheme.input_activations) and not inputs.dynamic:
        ends = calculate_qparams(*torch.tensor([-6.0, 9.0]), inputs)
        state["input_scale"], state["input_zero_point"] = ends
    stored = BaseCompressor.get_value_from_registry(described["format"]).compress(state, scheme)
    return stored, fake_quantize(weight, scale, zero, given, **order)


def write(path, folder, schemes):
    """`schemes` names one for each pattern of layers. Gives the quantised checkpoint, and a plain
    one with the same rounded weights."""
    packed, plain = (shutil.copytree(path, folder / name) for name in ("packed", "plain"))
    tensors, stored, others = load_file(plain / "model.safetensors"), {}, []
    for name, weight in tensors.items():
        layer = name.removesuffix(".weight")
        found = [x for pattern, x in schemes.items() if re.fullmatch(pattern, layer)]
        if found:
            parts, tensors[name] = quantise(weight, SCHEMES[found[0]])
            stored |= {f"{layer}.{part}": x.contiguous() for part, x in parts.items()}
        else:
            stored[name] = weight
            others += [layer] * (weight.dim() == 2)
    for each, contents in (plain, tensors), (packed, stored):
        save_file(
            {k: v.contiguous() for k, v in contents.items()},
            each / "model.safetensors",
            {"format": "pt"},
        )
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "quantization_status": "compressed",
        "ignore": others,
        "config_groups": {
            f"group_{n}": SCHEMES[name] | {"targets": [f"re:{pattern}$"]}
            for n, (pattern, name) in enumerate(schemes.items())
        },
    }
    (packed / "config.json").write_text(json.dumps(config, default=str))
    return str(packed), str(plain)
