"""Attention over a sequence that is split among the ranks gives one process's results."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, parallel
from torch.distributed.tensor.experimental import _context_parallel as cp
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from tests.distributed import training
from tests.distributed.ranks import CARRIERS
from tests.distributed.test_training import mean_losses
from torch_tpu.tpu.distributed import rehearse

LENGTH, WIDTH, WORDS = 16, 16, 20
LONG = pytest.mark.long


def whole_mesh():
    return init_device_mesh("tpu", (dist.get_world_size(),))


def draw(length=LENGTH, dtype=torch.float32):
    """A query, keys and values that two heads share, and the output's gradient."""
    torch.manual_seed(0)
    return [torch.randn(2, heads, length, 8).to(dtype) for heads in (4, 2, 2, 4)]


def attend(query, key, value, gradient, **options):
    inputs = [x.detach().requires_grad_() for x in (query, key, value)]
    output = functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    return output.detach(), *torch.autograd.grad(output, inputs, gradient)


@contextlib.contextmanager
def split_among_ranks(tensors, is_balanced=True, axis=2, mesh=None):
    buffers = [x.to("tpu") for x in tensors]
    cp._cp_options.enable_load_balance = is_balanced
    axes = [axis] * len(buffers)
    with context_parallel(mesh or whole_mesh(), buffers=buffers, buffer_seq_dims=axes):
        yield buffers


def compare_attention(is_causal, is_balanced, rotation, dtype=torch.float32, length=LENGTH):
    cp.set_rotate_method(rotation)
    tensors, options = draw(length, dtype), {"is_causal": is_causal, "scale": 0.5}
    expected = attend(*(x.float() for x in tensors), **options)
    with split_among_ranks([*tensors, *expected], is_balanced) as parts:
        with torch.no_grad():
            inferred = functional.scaled_dot_product_attention(
                *parts[:3], enable_gqa=True, **options
            )
        results = attend(*parts[:4], **options)
        for result, wanted in zip((*results, inferred), (*parts[4:], parts[4]), strict=True):
            # Roundings to bfloat16 are in proportion to a sum's terms, and not to the sum.
            room = 2**-6 * wanted.abs().max().item() if dtype == torch.bfloat16 else 1e-5
            assert result.dtype == dtype
            assert_close(result.cpu().float(), wanted.cpu(), atol=room, rtol=1e-5)


def attention_cases():
    quick = [(2, "gloo", True, True, "allgather"), (2, "gloo", True, False, "alltoall")]
    forms = [(True, True), (True, False), (False, False)]
    for size, carrier, form, rotation in itertools.product(
        (2, 4), CARRIERS, forms, ("allgather", "alltoall")
    ):
        case = size, carrier, *form, rotation
        yield pytest.param(*case, marks=[] if case in quick else [LONG])


@pytest.mark.parametrize(
    ("size", "carrier", "is_causal", "is_balanced", "rotation"), list(attention_cases())
)
def test_outputs_and_gradients(ranks, size, carrier, is_causal, is_balanced, rotation):
    ranks.check(size, compare_attention, is_causal, is_balanced, rotation, carrier=carrier)


@LONG
@pytest.mark.parametrize(("dtype", "length"), [(torch.bfloat16, LENGTH), (torch.float32, 4800)])
def test_half_precision_and_tiled_sequences(ranks, dtype, length):
    ranks.check(2, compare_attention, True, True, "allgather", dtype, length)


def check_dropout():
    """The output is linear in the values, so these agree only if both passes drop alike."""
    with split_among_ranks(draw()) as (query, key, value, gradient):
        output, *_, by_value = attend(query, key, value, gradient, is_causal=True, dropout_p=0.5)
        whole, *_ = attend(query, key, value, gradient, is_causal=True)
        sums = torch.stack([(output * gradient).sum(), (by_value * value).sum()]).cpu()
        assert not torch.allclose(output, whole, atol=0.1)
    dist.all_reduce(sums)
    assert_close(sums[0], sums[1], rtol=1e-4, atol=1e-4)


def test_backward_drops_the_weights_that_forward_did(ranks):
    ranks.check(2, check_dropout)


def test_a_mask_is_refused():
    mask = torch.zeros(2, 4, LENGTH, LENGTH)
    with (
        rehearse(2),
        split_among_ranks([*draw(), mask]) as (*parts, mask),
        pytest.raises(NotImplementedError, match="no attn_mask"),
    ):
        attend(*parts, attn_mask=mask[..., : LENGTH // 2])


@pytest.mark.parametrize("is_balanced", [True, pytest.param(False, marks=LONG)])
def test_all_ranks_have_one_program_which_gathers_again_for_backward(is_balanced):
    texts = set()
    for rank in (0, 2, 3):
        with rehearse(4, rank), split_among_ranks(draw(), is_balanced) as parts:
            parts = [x.cpu().to("tpu") for x in parts]
            with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
                _results = attend(*parts, is_causal=True)
            (program,) = programs
            texts.add(program.stablehlo("v6e-4"))
    (text,) = texts
    assert text.count("stablehlo.all_gather") == 4 and "optimization_barrier" in text


def compare_by_heads(dtype):
    mesh, tensors = whole_mesh(), draw(dtype=dtype)
    shards = (distribute_tensor(x.to("tpu"), mesh, [Shard(1)]) for x in tensors)
    results = attend(*shards, is_causal=True)
    assert all(result.placements == (Shard(1),) for result in results)
    expected = attend(*(x.float() for x in tensors), is_causal=True)
    for result, wanted in zip(results, expected, strict=True):
        room = 2**-6 * wanted.abs().max().item() if dtype == torch.bfloat16 else 1e-5
        assert_close(result.full_tensor().cpu().float(), wanted, atol=room, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=LONG)])
def test_attention_on_dtensors_that_are_split_by_heads(ranks, dtype):
    ranks.check(2, compare_by_heads, dtype)


class Attend(nn.Module):
    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(WIDTH), Attend()
        self.mix, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers, self.head = nn.Sequential(Layer(), Layer()), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, places, targets):
        logits = self.head(self.layers(self.words(tokens) + self.places(places)))
        return training.loss_of(logits, targets)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole = training.make_model("llama", 2)
        self.layers = self.whole.model.layers

    def forward(self, tokens, places, targets):
        # Its own forward would take the balanced order for packed texts, and make a mask.
        x = self.whole.model.embed_tokens(tokens)
        angles = self.whole.model.rotary_emb(x, places)
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return training.loss_of(self.whole.lm_head(self.whole.model.norm(x)), targets)


def batch_for(step):
    generator = torch.Generator().manual_seed(step % 2)
    tokens = torch.randint(WORDS, (2, LENGTH + 1), generator=generator)
    return [tokens[:, :-1].clone(), torch.arange(LENGTH).repeat(2, 1), tokens[:, 1:].clone()]


def train(model, split=contextlib.nullcontext):
    optimizer, losses = training.make_optimizer(model), []
    for step in range(training.STEPS):
        if step == training.WARM_STEPS:
            torch.tpu.reset_stats()
        with split(batch_for(step)) as batch:
            loss = model(*batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_in_parallel(kind, style, rotation, compiles):
    torch.compiler.reset()
    cp.set_rotate_method(rotation)
    model, mesh = kind().to("tpu"), whole_mesh()

    def by_function(batch):
        return split_among_ranks(batch, axis=1, mesh=mesh)

    def by_module(batch):
        balancer = cp._HeadTailLoadBalancer(LENGTH, mesh.size(), "tpu")
        buffers = [x.to("tpu") for x in batch]
        return contextlib.nullcontext(cp._context_parallel_shard(mesh, buffers, [1] * 3, balancer))

    for layer in model.layers:
        if style == "module":
            plan = cp._ContextParallel(2, cp._ContextParallel.AttentionType.SDPA)
            parallel.parallelize_module(layer.attend, mesh, plan)
            cp._enable_context_parallel_dispatcher()
        if compiles:
            layer.compile(fullgraph=True)
    try:
        with torch.tpu.full_compiles():
            sharded = fully_shard(model, mesh=mesh)
            return train(
                sharded, by_module if style == "module" else by_function
            ), torch.tpu.stats()
    finally:
        cp._disable_context_parallel_dispatcher()


@LONG
@pytest.mark.parametrize(
    ("size", "carrier", "kind", "style", "rotation", "compiles"),
    [
        (2, "gloo", Model, "function", "allgather", False),
        (2, "stablehlo", Model, "module", "alltoall", False),
        (4, "gloo", Model, "module", "allgather", False),
        (4, "stablehlo", Model, "function", "alltoall", False),
        (2, "stablehlo", Model, "module", "allgather", True),
        (2, "gloo", Llama, "function", "allgather", False),
    ],
)
def test_training_gives_one_processs_losses(ranks, size, carrier, kind, style, rotation, compiles):
    results = ranks.run(size, train_in_parallel, kind, style, rotation, compiles, carrier=carrier)
    assert mean_losses(losses for losses, _ in results) == pytest.approx(train(kind()), rel=1e-4)
    for _, stats in results:
        assert (stats["compiles"], stats["disk_hits"], stats["fallbacks"]) == (0, 0, {})
        if carrier == "stablehlo":  # ranks differ only in the work before their first collective
            assert stats["launches"] <= 3 * (training.STEPS - training.WARM_STEPS)


class FlexAttend(nn.Module):
    def forward(self, query, key, value, mask):
        return flex.flex_attention(query, key, value, block_mask=mask, enable_gqa=True)


def compare_flex_attention():
    mesh = whole_mesh()
    length = 256 * mesh.size()
    tensors = draw(length)
    buffers = [x.to("tpu") for x in (*tensors, *attend(*tensors, is_causal=True))]
    mask = flex.create_block_mask(lambda b, h, q, k: q >= k, 1, 1, length, length, "tpu")
    balancer = cp._HeadTailLoadBalancer(length, mesh.size(), "tpu")
    *parts, mask = cp._context_parallel_shard(mesh, [*buffers, mask], [2] * 9, balancer)
    plan = cp._ContextParallel(2, cp._ContextParallel.AttentionType.FLEX)
    inputs = [x.requires_grad_() for x in parts[:3]]
    output = parallel.parallelize_module(FlexAttend(), mesh, plan)(*inputs, mask)
    results = output, *torch.autograd.grad(output, inputs, parts[3])
    assert_close([x.cpu() for x in results], [x.cpu() for x in parts[4:]], atol=1e-5, rtol=1e-5)


@LONG
def test_flex_attention(ranks):
    ranks.check(2, compare_flex_attention)
