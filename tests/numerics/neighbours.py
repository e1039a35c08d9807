"""More programs like those of cases.py: the same kinds of fault, met by other routes."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

from tests.numerics.cases import INF, NAN, _error_name, _randn, _read, _saved, _seeded, _whole

# Views and aliasing


def case_set_shares_later_writes(dev):
    """After set_, two tensors are one storage under different geometry."""
    source = torch.arange(12.0, device=dev)
    other = torch.empty(0, device=dev).set_(source.untyped_storage(), 2, (2, 2), (1, 4))
    other.mul_(-1)
    source[3] = 50
    return source, other


def case_views_survive_storage_regrowth(dev):
    """A storage freed to zero bytes and grown again still serves its old views."""
    flat = torch.arange(8.0, device=dev)
    half, pending = flat[4:].view(2, 2), flat + 1
    flat.untyped_storage().resize_(0)
    flat.untyped_storage().resize_(32)
    flat.copy_(torch.arange(8.0, device=dev) * 10)
    return half, pending


def case_out_shrinks_in_its_storage(dev):
    """An out= tensor takes the result's shape also when its storage need not grow."""
    source = torch.arange(6.0, device=dev).view(2, 3)
    outs = [torch.zeros(12, device=dev).resize_(0) for _ in range(3)]
    torch.neg(source, out=outs[0])
    torch.narrow_copy(source, 1, 1, 2, out=outs[1])
    torch.narrow_copy(source, 1, 1, 0, out=outs[2])
    return outs


def case_write_through_dtype_view(dev):
    """Bits written as integers of another width show in the floats."""
    values = torch.tensor([1.5, -2.0, 3.0, -0.25]).to(dev)
    values.view(torch.int32)[:2].bitwise_xor_(-(2**31))
    values.view(torch.uint8)[15] = 0x40
    return values, values.view(torch.bfloat16)[1::2]


def case_write_through_conjugate(dev):
    """Writes through conjugate and negative views land with the sign undone."""
    values = torch.complex(_whole(1, 4), _whole(2, 4)).to(dev)
    values.conj()[:2].add_(1j)
    values.conj().imag[2:].fill_(5)
    return values, values.conj() * values


def case_overlapping_write_is_refused(dev):
    """Partial overlap with an input, and a write to an expanded tensor, are errors."""
    row = torch.arange(6.0, device=dev)
    shifted = _error_name(lambda: row[1:].add_(row[:-1]))
    return shifted, _error_name(lambda: row.expand(2, 6).add_(1)), row


def case_gradient_through_written_view(dev):
    """Autograd follows an in-place write to a view of an intermediate."""
    weight = _whole(3, 3, 4).to(dev).requires_grad_()
    hidden = weight * 2
    hidden.t()[1:3].mul_(weight.t()[:2])
    hidden.diagonal().zero_()
    hidden.square().sum().backward()
    return hidden.detach(), weight.grad


def case_channels_last_is_kept(dev):
    """Convolution, pooling and elementwise ops keep the channels-last strides."""
    conv = _seeded(nn.Conv2d(3, 4, 3), 4).to(dev, memory_format=torch.channels_last)
    pixels = _randn(40, 2, 3, 6, 6).to(dev, memory_format=torch.channels_last)
    out = F.max_pool2d(conv(pixels).relu(), 2).detach()
    return out, out.stride(), conv.weight.stride()


# Buffer reuse


def case_clone_outlives_update(dev):
    """A clone that shares a buffer keeps its value when the original is updated in place."""
    weight = _whole(5, 6).to(dev)
    snapshots = []
    for _ in range(3):
        snapshots.append(weight.clone())
        _read(weight.add_(1))
    return snapshots, weight


def case_storage_written_from_itself(dev):
    """A write of values from elsewhere in the same storage sees none of its own results."""
    turned, raised, shifted, scattered = (torch.arange(12.0).to(dev) for _ in range(4))
    turned[:9].view(3, 3).copy_(turned[:9].view(3, 3).t().clone())
    raised[:8].view(2, 4).add_(raised[:1] + 1)
    shifted.view(6, 2)[1:] = shifted[:10].view(5, 2).clone()
    shifted.view(2, 6).neg_()
    scattered.view(2, 6)[torch.tensor([1], device=dev)] = scattered[4:10].clone()
    scattered.view(3, 4)[::2].add_(1)
    return turned, raised, shifted, scattered


def case_arguments_that_the_cpu_refuses(dev):
    row, grid = torch.arange(8.0).to(dev), torch.arange(64).view(1, 4, 4, 4).to(dev)
    pools = torch.nn.functional
    outcomes = []
    for call in (
        lambda: row.put_(torch.tensor([5, 4]).to(dev), row[4:6]),
        lambda: pools.adaptive_avg_pool3d(grid, 2),
        lambda: pools.adaptive_max_pool2d(grid, 3),
        lambda: pools.fractional_max_pool3d(torch.ones(2, 0, 6, 6, 6).to(dev), 2, 2),
        lambda: pools.fractional_max_pool2d(torch.ones(0, 6, 6).to(dev), 2, 2),
    ):
        try:
            outcomes.append(str(call().shape))
        except RuntimeError as error:
            outcomes.append(type(error).__name__)
    return outcomes


def case_equal_results_stay_apart(dev):
    """Two results of the same computation are separate tensors."""
    source = _whole(6, 4).to(dev)
    first, second, zeros = source * 2, source * 2, [torch.zeros(4, device=dev) for _ in range(2)]
    _read(first)
    _read(first.add_(1) + zeros[0].sub_(1))
    return first, second, zeros, source


def case_host_tensor_changes_after_upload(dev):
    """Neither an upload nor a download stays tied to the host's memory."""
    host, scale = torch.ones(64), torch.tensor(2.0)
    moved = host.to(dev, copy=True)
    scaled = moved * scale
    host.zero_()
    scale.fill_(9)
    moved.to("cpu", copy=True).fill_(7)
    return moved, scaled


# Moving, copying and saving


def case_copies_keep_sharing(dev):
    """deepcopy and torch.save keep views on one storage, apart from the original."""
    base = torch.arange(6.0, device=dev) + 1
    pair = [base, base[2:].view(2, 2).t()]
    copies = [copy.deepcopy(pair), torch.load(io.BytesIO(_saved(pair)))]
    for whole, _ in copies:
        whole.neg_()
    return pair, copies, pickle.loads(pickle.dumps(pair[1]))


def case_ties_survive_cast_and_return(dev):
    """Tied weights stay tied through a cast, a deepcopy and the move back."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model = copy.deepcopy(_seeded(model, 7).to(dev).bfloat16()).cpu()
    return model[0].weight is model[1].weight, model[1].weight.detach()


def case_optimizer_state_round_trip(dev):
    """An optimizer that loads a saved state continues as the first one does."""
    weights = [nn.Parameter(_randn(8, 5).to(dev)) for _ in range(2)]
    optimizers = [torch.optim.AdamW([weight], lr=0.1) for weight in weights]
    weights[0].grad = weights[1].grad = _randn(80, 5).to(dev)
    optimizers[0].step()
    weights[1].data.copy_(weights[0])
    state = torch.load(io.BytesIO(_saved(optimizers[0].state_dict())), map_location="cpu")
    optimizers[1].load_state_dict(state)
    for optimizer in optimizers:
        optimizer.step()
    return [weight.detach() for weight in weights]


# Dtypes


def case_half_types_round_between_ops(dev):
    """Fusion keeps no more precision between two ops than the dtype has."""
    results = []
    for dtype, large in ((torch.bfloat16, 256.0), (torch.float16, 2048.0)):
        values = torch.tensor([large, 1.0], dtype=dtype).to(dev)
        results += [(values + 1) - values, (values.float() + 1).to(dtype).float()]
    return results


def case_wide_values_keep_their_bits(dev):
    """int64 and float64, as tensors and as scalars, are not narrowed on the way."""
    big = torch.tensor([2**53 + 1, -(2**62)]).to(dev)
    fine = torch.tensor([1 + 2**-40], dtype=torch.float64).to(dev)
    return big + (2**40 + 1), big // 3, big.sum().item(), (fine - (1 - 2**-41)).item()


def case_small_ints_wrap(dev):
    """Elementwise arithmetic on 8-bit integers wraps, and division rounds as Python's does."""
    signed = torch.tensor([127, -128, -7], dtype=torch.int8).to(dev)
    unsigned = torch.tensor([250, 0, 3], dtype=torch.uint8).to(dev)
    return signed + 1, unsigned - 4, signed * unsigned, signed // 2, signed % 3, signed / 2


# Edge values and indexing


def case_empty_reductions(dev):
    """Reductions with an identity give it for nothing, and so does a matmul."""
    empty = torch.zeros(3, 0, device=dev)
    error = _error_name(lambda: empty.argmax(1))
    return empty.sum(1), empty.prod(1), empty.mean(1), empty.all(1), empty @ empty.t(), error


def case_nan_in_order_and_pools(dev):
    """NaN sorts last, and wins in top-k, running maxima, pooling and maximum."""
    x = torch.tensor([[1.0, NAN, -INF, 3.0, INF, 0.5]]).to(dev)
    return *x.sort(), *x.topk(2), *x.cummax(1), F.max_pool1d(x, 2), torch.maximum(x, x.flip(1))


def case_zero_times_infinity(dev):
    """No identity of real numbers is applied where floats break it."""
    x = torch.tensor([INF, NAN, -1.0]).to(dev)
    return x * 0, x - x, x * torch.zeros(3, device=dev), x / x, x == x


def case_other_indices_out_of_range(dev):
    """Every kind of indexing raises for a bad index, and the device works afterwards."""
    table, bad = _randn(9, 4, 3).to(dev), torch.tensor([0, 4], device=dev)
    errors = [
        _error_name(lambda: table[bad]),
        _error_name(lambda: table.gather(0, bad[:, None])),
        _error_name(lambda: table.clone().index_put_((bad,), table[0])),
        _error_name(lambda: table.scatter(0, bad[:, None], 1.0)),
        _error_name(lambda: F.cross_entropy(table[:2], bad)),
    ]
    return errors, table[bad - 4]


def case_repeated_indices_accumulate(dev):
    """Repeated indices add up, in accumulating writes and in gradients."""
    ids = torch.tensor([2, 0, 2, 2], device=dev)
    table = _whole(10, 3, 2).to(dev).requires_grad_()
    (table[ids].sum() + F.embedding(ids, table, padding_idx=0).sum()).backward()
    return table.grad, torch.zeros(3, device=dev).index_put_((ids,), ids + 1.0, accumulate=True)


def case_attention_row_fully_masked(dev):
    """A query that may see no key gives zeros, not NaN."""
    q, k, v = (_randn(110 + i, 1, 2, 4, 8).to(dev) for i in range(3))
    allowed = torch.ones(4, 4, dtype=torch.bool).tril(-1).to(dev)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)


# Random numbers


def case_rng_state_round_trip(dev):
    """A generator's state repeats its draws, and it leaves the default generator alone."""
    generator = torch.Generator(dev).manual_seed(12)
    state = generator.get_state()
    torch.manual_seed(12)
    first, default = torch.rand(32, device=dev, generator=generator), torch.rand(32, device=dev)
    generator.set_state(state)
    torch.manual_seed(12)
    again = torch.rand(32, device=dev), torch.rand(32, device=dev, generator=generator)
    return torch.equal(default, again[0]), torch.equal(first, again[1])


def case_unread_draw_advances_the_stream(dev):
    """A draw that is thrown away moves the generator as one that is read does."""
    torch.manual_seed(13)
    _read(torch.randn(16, device=dev))
    after_read = torch.randn(16, device=dev)
    torch.manual_seed(13)
    torch.randn(16, device=dev)
    return torch.equal(after_read, torch.randn(16, device=dev))


# Loops that recompile or grow


def case_changing_scalars(dev):
    """Operands, fill values and bounds change each pass, through 0 and 1."""
    x = _whole(14, 6).to(dev)
    return [
        _read((x * step).add(x, alpha=step + 2).masked_fill(x > 1, step).clamp(max=step + 0.5))
        for step in range(-3, 9)
    ]


def case_moving_window(dev):
    """A position held in a tensor moves along a cache of fixed size."""
    cache, position = torch.zeros(12, 2, device=dev), torch.zeros(1, dtype=torch.long, device=dev)
    totals = []
    for step in range(12):
        cache.index_copy_(0, position, torch.full((1, 2), step + 1.0, device=dev))
        position += 1
        totals.append(cache.sum().item())
    return totals, cache


def case_average_without_reads(dev):
    """A running average with no backward, step or read to cut at."""
    average, sample = torch.zeros(4, device=dev), _whole(15, 4).to(dev)
    for step in range(3000):
        average.mul_(0.5).add_(sample * (step % 4))
    return average


# Sequences, threads and workers


def case_threads_train_apart(dev):
    """Threads that each run their own backward passes get their own gradients."""

    def work(seed):
        weight = _whole(seed, 4).to(dev).requires_grad_()
        for _ in range(5):
            (weight * weight).sum().backward()
        return _read(weight.grad)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(work, range(3)))


def case_pending_work_survives_an_error(dev):
    """An op that raises leaves the work recorded before it intact."""
    total = _whole(16, 2, 3).to(dev) * 2
    error = _error_name(lambda: total.add_(torch.ones(4, device=dev)))
    return error, total + 1
