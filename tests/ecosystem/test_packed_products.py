"""Products with quantised weights, against compressed-tensors' own rounding."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from tests.ecosystem.checkpoints import SCHEMES, quantise
from torchtpu._serving.quantised import Scheme, Stored, check_checkpoint

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", SCHEMES)
def test_a_product_is_that_of_the_rounded_operands(name):
    torch.manual_seed(0)
    x, described = 3 * torch.randn(1, 5, 128), SCHEMES[name]
    x[0, 0] = 0  # as padding may be
    parts, weight = quantise(torch.randn(64, 128), described)
    static, rounded = [parts.get("input_scale"), parts.get("input_zero_point")], x
    if described["input_activations"]:
        given = QuantizationArgs(**described["input_activations"])
        ends = compute_dynamic_scales_and_zp(x, given, None) if given.dynamic else static
        rounded = fake_quantize(x, *ends, given)
    scales = parts["weight_scale"]
    stored = [
        parts.get("weight_packed", parts.get("weight")),
        scales.expand(64, 1) if scales.dim() == 1 else scales,
        parts.get("weight_zero_point"),
        parts.get("weight_g_idx"),
    ]
    stored, static = ([t if t is None else t.to("tpu") for t in each] for each in (stored, static))
    scheme, expected = Scheme.of(described, ""), rounded[0] @ weight.T
    found = scheme.multiply(x[0].to("tpu"), Stored(*stored), *static)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-5)
    halved = scheme.multiply(x[0].bfloat16().to("tpu"), Stored(*stored), *static).cpu()
    assert halved.dtype == torch.bfloat16 and (halved - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("group", "others", "words"),
    [
        (preset_name_to_scheme("NVFP4", []).model_dump(), {}, "4-bit float weights"),
        (SCHEMES["w4a16"] | {"format": "marlin-24"}, {}, "the format marlin-24"),
        (SCHEMES["w8a8"], {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (SCHEMES["w8a8"], {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (
            SCHEMES["w8a8"]
            | {"input_activations": {"num_bits": 8, "strategy": "tensor", "dynamic": True}},
            {},
            "dynamic activation scales by tensor",
        ),
    ],
)
def test_other_schemes_are_refused_by_name(group, others, words):
    with pytest.raises(ValueError, match=words):
        check_checkpoint({"format": "float-quantized", "config_groups": {"": group}, **others})
