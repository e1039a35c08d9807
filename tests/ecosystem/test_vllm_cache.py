"""A KV cache in float8, against transformers with its keys and values rounded likewise."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.ecosystem.answers import STORY, reference
from tests.ecosystem.test_vllm import serving, steady

pytestmark = pytest.mark.long

SCALES = 0.3, 0.07


class Scaling:
    """Gives a worker's layers the scales that a calibrated checkpoint would."""

    def set_scales(self):
        for layer in self.get_model().modules():
            if hasattr(layer, "_k_scale"):
                layer._k_scale.fill_(SCALES[0])
                layer._v_scale.fill_(SCALES[1])
        torch.tpu.synchronize()


def with_rounded_cache(path, dtype):
    def attend(module, query, key, value, *others, **options):
        rounded = (
            (x / scale).to(dtype).float() * scale
            for x, scale in zip((key, value), SCALES, strict=True)
        )
        return sdpa_attention_forward(module, query, *rounded, *others, **options)

    transformers.AttentionInterface.register("rounded", attend)
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="rounded")


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_keys_and_values_are_scaled_and_rounded(small_llama, tmp_path, name, dtype):
    tokenizer, exact = reference(small_llama)
    prompt = tokenizer.encode(STORY * 4)
    words = f"--kv-cache-dtype={name}", f"--worker-extension-cls={__name__}.Scaling"
    with serving(tmp_path, small_llama, *words) as server:
        server.http.post("/collective_rpc", json={"method": "set_scales"}).raise_for_status()
        with steady(server):
            (answer,) = server.create(prompt, 10, logprobs=0, return_token_ids=True).choices

    def logprobs_by(model):
        logits = model(torch.tensor([prompt + answer.token_ids])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1).amax(1).tolist()

    ours = answer.logprobs.token_logprobs
    assert ours == pytest.approx(logprobs_by(with_rounded_cache(small_llama, dtype)), abs=1e-3)
    assert ours != pytest.approx(logprobs_by(exact), abs=1e-2)
