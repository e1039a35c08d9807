"""bitsandbytes and torchao, alone and under transformers, peft and TRL."""

import copy
import gc
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.ecosystem import examples
from tests.ops.test_low_precision import operand_types

bnb = pytest.importorskip("bitsandbytes")
quantization = pytest.importorskip("torchao.quantization")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.long

Bnb, Ao = transformers.BitsAndBytesConfig, transformers.TorchAoConfig
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
TRAINABLE = {
    "nf4": lambda: Bnb(**NF4),
    "nf4 twice": lambda: Bnb(**NF4, bnb_4bit_use_double_quant=True),
    "fp4 in floats": lambda: Bnb(load_in_4bit=True, bnb_4bit_quant_storage=torch.float32),
    "int8": lambda: Bnb(load_in_8bit=True),
    "torchao int8": lambda: Ao(quantization.Int8WeightOnlyConfig()),
    "torchao float8": lambda: Ao(quantization.Float8WeightOnlyConfig()),
    "torchao intx": lambda: Ao(quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.1
    )
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def load(path, config, device, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, quantization_config=config, device_map=device, dtype=dtype
    )


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).train()


def tokens(seed, device):
    return torch.randint(512, (2, 32), generator=torch.Generator().manual_seed(seed)).to(device)


def counts():
    stats = torch.tpu.stats()
    return torch.tensor([stats["compiles"], stats["launches"]])


def train(loss_of, optimizer, steps=6):
    """Gives the losses, and the compiles and launches of the last three steps."""
    losses = []
    with torch.tpu.full_compiles():
        for step in range(steps):
            if step == steps - 3:
                before = counts()
            loss = loss_of(step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, (counts() - before).tolist()


def fine_tune(model):
    def loss_of(step):
        batch = tokens(step % 2, model.device)
        return model(batch, labels=batch).loss

    return train(loss_of, torch.optim.AdamW([x for x in model.parameters() if x.requires_grad]))


def allocated():
    gc.collect()
    torch.tpu.synchronize()
    return torch.tpu.memory_allocated()


# QLoRA


@pytest.mark.parametrize("scheme", TRAINABLE)
def test_lora_follows_the_cpu_in_one_launch_a_step(small, scheme):
    expected, _ = fine_tune(with_lora(load(small, TRAINABLE[scheme](), "cpu")))
    model = with_lora(load(small, TRAINABLE[scheme](), "tpu"))
    before = allocated()
    losses, steady = fine_tune(model)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert steady == [0, 3]
    assert allocated() - before < 128 * 128 * 2  # no layer's weight stays unpacked


@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        ("--scheme nf4 --dtype float32", 5e-4),
        ("--scheme nf4", 5e-3),
        ("--scheme int8 --dtype float32", 5e-4),
        ("--scheme torchao-int8 --dtype float32", 5e-4),
    ],
)
def test_qlora_on_smollm2_follows_the_cpu(words, tolerance, path, tmp_path):
    ours, expected = examples.on_both(tmp_path, "qlora.py", "--model", path, *words.split())
    assert ours["device"] == "tpu" and ours["losses"][-1] < 0.95 * ours["losses"][0]
    assert ours["losses"] == pytest.approx(expected["losses"], rel=tolerance)


def test_smollm2s_quantised_layers_stay_small_on_the_device(path):
    before = allocated()
    model = load(path, TRAINABLE["nf4 twice"](), "tpu", torch.bfloat16)
    layers = [x for x in model.modules() if isinstance(x, bnb.nn.Linear4bit)]
    in_bfloat16 = sum(2 * x.in_features * x.out_features for x in layers)
    model = with_lora(model)
    batch = tokens(0, "tpu")
    model(batch, labels=batch).loss.backward()
    model.zero_grad()
    others = [x for x in model.parameters() if not isinstance(x, bnb.nn.Params4bit)]
    held = allocated() - before - sum(x.nbytes for x in others)
    print(f"{held:,} of {in_bfloat16:,} bytes")
    assert len(layers) == 7 * 30 and 0.25 < held / in_bfloat16 < 0.27


def test_the_usual_recipe_names_no_device(small, tmp_path):
    """Trainer with checkpointing and a paged optimizer, and then merging, saving and loading."""

    def run(device_map):
        model = peft.prepare_model_for_kbit_training(load(small, Bnb(**NF4), device_map))
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            optim="paged_adamw_8bit",
            logging_steps=1,
            use_cpu=device_map == "cpu",
        )
        rows = [{"input_ids": row, "labels": row} for row in tokens(0, "cpu")]
        trainer = transformers.Trainer(with_lora(model), arguments, train_dataset=rows)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
        return losses, trainer.model.merge_and_unload().eval()

    (losses, merged), (expected, _) = run(None), run("cpu")
    assert merged.device.type == "tpu" and losses == pytest.approx(expected, rel=1e-3)
    merged.save_pretrained(tmp_path / "merged")
    with torch.no_grad():
        logits = merged(tokens(0, "tpu")).logits.cpu()
        for device in ("cpu", "tpu"):
            again = transformers.AutoModelForCausalLM.from_pretrained(
                tmp_path / "merged", device_map=device
            )
            assert_close(again(tokens(0, device)).logits.cpu(), logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scheme", ["nf4 twice", "int8", "torchao int8"])
def test_a_compiled_model_gives_the_same_logits(small, scheme, fresh_dynamo):
    model, batch = load(small, TRAINABLE[scheme](), "tpu"), tokens(0, "tpu")
    with torch.no_grad():
        expected = model(batch).logits
        assert_close(torch.compile(model)(batch).logits, expected, rtol=1e-4, atol=1e-4)


# bitsandbytes' ops


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(64, 128), (3, 43), (5, 26)], ids=str)
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_four_bit_codes_are_the_cpus(quant_type, shape, storage):
    x = torch.randn(shape)
    x.view(-1)[:64] = 0
    options = {"blocksize": 64, "quant_type": quant_type, "quant_storage": storage}
    packed, state = bnb.functional.quantize_4bit(x.to("tpu"), **options)
    expected, cpu_state = bnb.functional.quantize_4bit(x, **options)
    assert torch.equal(packed.cpu().view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(state.absmax.cpu(), cpu_state.absmax)
    flat = expected.view(torch.uint8).flatten()
    places = torch.stack([flat >> 4, flat & 15], 1).flatten().long()
    values = (
        cpu_state.code[places[: x.numel()]] * cpu_state.absmax.repeat_interleave(64)[: x.numel()]
    )
    for out in (None, torch.empty(shape, device="tpu")):
        result = bnb.functional.dequantize_4bit(packed, state, out=out)
        assert torch.equal(result.cpu(), values.view(shape))


def test_a_block_of_zeros_stays_zero_when_its_scale_is_quantised():
    x = torch.randn(256, 64)
    x[::3] = 0
    packed = bnb.functional.quantize_4bit(x.to("tpu"), quant_type="nf4", compress_statistics=True)
    assert not bnb.functional.dequantize_4bit(*packed)[::3].any()


def test_eight_bit_codes_are_the_nearest():
    """The CPU's own kernel rounds its input first, and so is now and then one place off."""
    x = torch.randn(1000)
    x[256:512] = 0
    places, state = bnb.functional.quantize_blockwise(x.to("tpu"), blocksize=256)
    table, scales = state.code.cpu(), state.absmax.cpu().repeat_interleave(256)[:1000]
    nearest = ((x / scales).nan_to_num()[:, None] - table).abs().argmin(1)
    assert torch.equal(places.cpu().long(), nearest)
    assert torch.equal(
        bnb.functional.dequantize_blockwise(places, state).cpu(), table[nearest] * scales
    )


@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("rows", [(1,), (2, 8)], ids=str)
def test_outliers_cost_no_read_and_no_compile(threshold, rows):
    def make(device):
        torch.manual_seed(0)
        layer = bnb.nn.Linear8bitLt(64, 48, has_fp16_weights=False, threshold=threshold)
        return layer.to(device).eval()

    layers, seen = {device: make(device) for device in ("cpu", "tpu")}, []
    for outliers in (1, 0, 3, 7):
        x, results = torch.randn(*rows, 64), []
        x.view(-1, 64)[0, torch.randperm(64)[:outliers]] = 20
        before = counts()
        with torch.tpu.capture() as programs:
            for device, layer in layers.items():
                leaf = x.to(device, copy=True).requires_grad_()
                y = layer(leaf)
                y.sum().backward()
                results.append(torch.cat([y.flatten(), leaf.grad.flatten()]).detach().cpu())
        assert_close(*results, rtol=1e-4, atol=1e-4)
        seen.append((counts() - before).tolist())
    assert seen[2:] == [[0, 1]] * 2 and ("i8", "i8") in operand_types(programs)


@pytest.mark.parametrize(
    "name",
    ["AdamW8bit", "PagedAdamW8bit", "AdamW32bit", "Lion8bit", "RMSprop8bit", "AdEMAMix8bit"],
)
def test_optimizers_follow_the_cpu(name):
    network, x = (
        nn.Sequential(nn.Linear(100, 90), nn.Tanh(), nn.Linear(90, 100)),
        torch.randn(64, 100),
    )

    def run(device):
        own, batch = copy.deepcopy(network).to(device), x.to(device)
        optimizer = getattr(bnb.optim, name)(own.parameters(), 1e-3)

        def loss_of(step):
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            return (own(batch) - batch).square().mean()

        return *train(loss_of, optimizer), optimizer.state[own[0].weight]["state1"].dtype

    (losses, steady, dtype), (expected, _, cpu_dtype) = run("tpu"), run("cpu")
    assert losses == pytest.approx(expected, rel=1e-4) and losses[-1] < losses[0]
    assert steady == [0, 3] and dtype == cpu_dtype


def test_a_tpu_unpacks_four_bits_without_a_gather():
    layer = bnb.nn.Linear4bit(1024, 512, quant_type="nf4").to("tpu")
    x = torch.randn(8, 1024).to("tpu")
    torch.tpu.synchronize()
    with torch.tpu.capture() as programs:
        layer(x).cpu()
    assert programs and not any("gather" in each.stablehlo("v6e-1") for each in programs)


# torchao


def two_layers(dtype=torch.bfloat16, width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, width)).to(dtype)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_float8_training(recipe, is_compiled, fresh_dynamo):
    from torchao import float8

    def run(device):
        network = two_layers().to(device)
        config = float8.Float8LinearConfig.from_recipe_name(recipe)
        float8.convert_to_float8_training(network, config=config)
        forward = torch.compile(network) if is_compiled and device == "tpu" else network
        x = torch.randn(32, 64).to(device, torch.bfloat16)
        optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
        return train(lambda _: (forward(x) - x).float().square().mean(), optimizer)

    with torch.tpu.capture() as programs:
        losses, steady = run("tpu")
    assert losses == pytest.approx(run("cpu")[0], rel=2e-3) and steady == [0, 3]
    dots = operand_types(programs[-1:], "tpu7x-2")
    assert len(dots) == 5 and all(name.startswith("f8") for dot in dots for name in dot)


@pytest.mark.parametrize(
    ("config", "dtype", "name"),
    [
        (quantization.Int8DynamicActivationInt8WeightConfig(), torch.float32, "i8"),
        (quantization.Float8DynamicActivationFloat8WeightConfig(), torch.float32, "f8E4M3FN"),
        (
            quantization.Float8DynamicActivationFloat8WeightConfig(
                granularity=quantization.PerRow()
            ),
            torch.bfloat16,
            "f8E4M3FN",
        ),
    ],
    ids=["int8", "float8", "float8 by rows"],
)
@torch.no_grad()
def test_quantised_activations(config, dtype, name):
    on_cpu, on_device = two_layers(dtype), two_layers(dtype).to("tpu")
    x = torch.randn(5, 64).to(dtype)
    for network in (on_cpu, on_device):
        quantization.quantize_(network, config)
    torch.tpu.synchronize()
    with torch.tpu.capture() as programs:
        result = on_device(x.to("tpu")).cpu()
    assert_close(result, on_cpu(x))
    assert len(programs) == 1 and operand_types(programs) == [(name, name)] * 2


@torch.no_grad()
def test_int4_weights():
    """The CPU has no such packing, so its layer gets the weight that the same formulas give."""
    layer, x = nn.Linear(1024, 64, dtype=torch.bfloat16), torch.randn(5, 1024).bfloat16()
    before = allocated()
    packed = copy.deepcopy(layer).to("tpu")
    config = quantization.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d")
    quantization.quantize_(packed, config)
    count = layer.weight.numel()
    assert allocated() - before == count // 2 + count // 32 * 4 + layer.bias.nbytes

    formulas, settings = quantization.quant_primitives, ((1, 32), torch.int32, 0, 15)
    kinds = {"scale_dtype": torch.bfloat16, "zero_point_dtype": torch.bfloat16}
    scale, zero = formulas._choose_qparams_affine_tinygemm(
        layer.weight, quantization.MappingType.ASYMMETRIC, *settings, **kinds
    )
    codes = formulas._quantize_affine_tinygemm(layer.weight, (1, 32), scale, zero, *settings[1:])
    weight = (codes.view(64, -1, 32) - 8.0) * scale[..., None] + zero[..., None]
    expected = nn.functional.linear(x, weight.view(64, -1).bfloat16(), layer.bias)
    assert_close(packed(x.to("tpu")).cpu(), expected, rtol=1.6e-2, atol=4e-3)


def test_torchaos_nf4_follows_the_cpu():
    from torchao.quantization.quantize_.workflows.nf4 import nf4_tensor

    weight, x = torch.randn(128, 128) / 11, torch.randn(8, 128)

    def run(device):
        packed, batch = nf4_tensor.to_nf4(weight.to(device)), x.to(device)
        gain = torch.ones(128, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([gain], 1.0)
        return train(
            lambda _: nf4_tensor.linear_nf4(batch * gain, packed).square().mean(), optimizer
        )

    losses, steady = run("tpu")
    assert losses == pytest.approx(run("cpu")[0], rel=1e-4) and steady == [0, 3]


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_optimizers_follow_the_cpu(name, fresh_dynamo):
    from torchao import optim

    def run(device):
        network = two_layers(torch.float32).to(device)
        x = torch.randn(32, 64).to(device)
        optimizer = getattr(optim, name)(network.parameters(), 1e-3)
        return train(lambda _: (network(x) - x).square().mean(), optimizer)

    losses, (compiles, _) = run("tpu")
    with torch.compiler.set_stance("force_eager"):  # or it would need a C++ compiler
        assert losses == pytest.approx(run("cpu")[0], rel=1e-4) and not compiles


# Each of these fails once an adapter can go.


def test_bitsandbytes_still_has_no_8bit_optimizer_for_other_devices():
    name = "bitsandbytes::optimizer_update_8bit_blockwise"
    assert not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeExplicitAutograd")


def test_transformers_still_lists_the_devices_for_bitsandbytes():
    from transformers.quantizers import quantizer_bnb_4bit

    choose = inspect.unwrap(quantizer_bnb_4bit.Bnb4BitHfQuantizer.update_device_map)
    assert choose(None, None) == {"": "cpu"}


def test_torchao_still_counts_on_cuda():
    from torchao.kernel import intmm

    assert "__repr__" in inspect.getsource(intmm.safe_int_mm)
    packing = quantization.Int4TilePackedTo4dTensor.from_hp
    assert "torch.cuda.get_device_capability" in inspect.getsource(packing)
    with pytest.raises(AssertionError, match="requires CUDA"):
        inspect.unwrap(quantization.quant_api._check_hardware_support)([quantization.PerRow()] * 2)
