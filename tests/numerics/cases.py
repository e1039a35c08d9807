"""Small programs on which PyTorch device back ends are known to go wrong.

Each case takes a device name, and its result for "cpu" is the right answer: values, dtypes
and shapes, with NaN equal to NaN and floats within the tolerance of their dtype. For the
loops, equal values are half the check: compiles and memory must also stop growing.
"""

import io
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

INF = float("inf")
NAN = float("nan")


def _randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _whole(seed, *shape):
    """Floats in -3..3 with no fraction, so short dot products are exact even in bf16."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float()


def _seeded(module, seed):
    with torch.no_grad():
        for i, param in enumerate(module.parameters()):
            param.copy_(0.3 * _randn(100 * seed + i, *param.shape))
    return module


def _read(tensor):
    """Force the value now and return a host snapshot that aliases nothing."""
    return tensor.detach().cpu().clone()


def _kind(dev):
    return torch.device(dev).type


def _error_name(compute):
    """The read is inside the try, because a deferred backend may only raise there."""
    try:
        _read(compute())
    except Exception as error:
        return type(error).__name__
    return "no error"


def _saved(obj):
    stream = io.BytesIO()
    torch.save(obj, stream)
    return stream.getvalue()


# Views and aliasing


def case_data_rebind_detaches_views(dev):
    """A view follows in-place writes to .data, but not a rebinding of .data."""
    base = torch.arange(6.0).to(dev)
    grid = base.view(3, 2)
    base.data.mul_(3)
    before = grid.clone()
    base.data = base.data - 50
    base.neg_()
    return before, grid, base


def case_data_takes_new_shape(dev):
    """A parameter can be swapped for a shard of itself through .data and still get a gradient."""
    weight = nn.Parameter(_randn(2, 4, 6).to(dev))
    weight.data = weight.data.flatten()[8:16].clone()
    weight.square().sum().backward()
    return list(weight.shape), weight.detach(), weight.grad


def case_as_strided_on_slice(dev):
    """as_strided starts at the slice's offset by default and may address the whole base."""
    tail = torch.arange(12.0).to(dev)[5:]
    return tail.storage_offset(), tail.as_strided((3,), (2,)), tail.as_strided((3, 4), (4, 1), 0)


def case_out_into_view(dev):
    """Writing with out= into a reshaped or strided view updates the base."""
    table = _randn(5, 6, 4).to(dev)
    flat = torch.zeros(12, device=dev)
    torch.index_select(table, 0, torch.tensor([5, 0, 3], device=dev), out=flat.view(3, 4))
    grid = torch.zeros(4, 3, device=dev)
    torch.neg(table[1], out=grid[:, 2])
    return flat, grid


def case_inplace_on_transposed(dev):
    """Three-operand in-place ops, and Adam built on them, work on transposed tensors."""
    base = _randn(60, 3, 5).to(dev)
    top = _randn(61, 3, 5).to(dev).t()
    bottom = (_randn(62, 3, 5).abs() + 1).to(dev).t()
    base.t().addcdiv_(top, bottom, value=0.5).addcmul_(top, bottom, value=-2)
    weight = nn.Parameter(_randn(63, 3, 5).to(dev).t())
    optimizer = torch.optim.Adam([weight], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (weight * bottom).sum().backward()
        optimizer.step()
    return base, weight.detach()


def case_batchnorm_channels_last(dev):
    """BatchNorm's output, gradients and statistics are right for channels-last input."""
    norm = _seeded(nn.BatchNorm2d(5), 8).to(dev)
    pixels = _randn(80, 2, 4, 3, 5).to(dev).requires_grad_()
    out = norm(pixels.permute(0, 3, 1, 2))
    (out * _randn(81, 2, 5, 4, 3).to(dev)).sum().backward()
    return out.detach(), pixels.grad, norm.weight.grad, norm.bias.grad, norm.running_var


# Buffer reuse


def case_scalar_constant_reuse(dev):
    """Changing a 0-d tensor in place leaves later tensors of the same value alone."""
    seen = []
    for _ in range(3):
        counter = torch.tensor(7, device=dev)
        seen.append(counter.item())
        counter.mul_(5)
        seen.append(counter.item())
    return seen


def case_save_with_pending_reader(dev):
    """Saving an updated tensor keeps its old value for a result not yet computed."""
    weight = _whole(110, 5).to(dev)
    _read(weight)
    pending = weight * 10
    weight.sub_(4)
    blob = _saved(weight)
    return pending, weight, torch.load(io.BytesIO(blob), map_location="cpu")


# Moving, copying and saving


def case_tied_weights_survive_move(dev):
    """Weights tied before .to() stay one parameter and collect both gradients."""
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    _seeded(model, 12).to(dev)
    ids = torch.tensor([1, 6, 2], device=dev)
    F.cross_entropy(model(ids), ids.flip(0)).backward()
    return model[0].weight is model[1].weight, len(list(model.parameters())), model[0].weight.grad


def case_optimizer_made_before_move(dev):
    """An optimizer built before .to() still trains the moved model."""
    model = _seeded(nn.Linear(3, 2), 13)
    held = model.weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    model.to(dev)
    model(_whole(130, 4, 3).to(dev)).sum().backward()
    optimizer.step()
    return held is model.weight, model.weight.detach(), model.bias.detach()


def case_checkpoint_is_portable(dev):
    """A plain torch.save loads onto the CPU when asked, and onto the device otherwise."""
    model = _seeded(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), 15).to(dev)
    model(_randn(150, 6, 3).to(dev))
    blob = _saved(model.state_dict())
    on_host = torch.load(io.BytesIO(blob), map_location="cpu")
    on_device = torch.load(io.BytesIO(blob))
    return (
        all(t.device.type == "cpu" for t in on_host.values()),
        all(t.device.type == _kind(dev) for t in on_device.values()),
        dict(on_host),
        dict(on_device),
    )


def case_storage_identity(dev):
    """Storage addresses tell shared tensors from separate ones, computed yet or not."""
    base = _randn(16, 4, 4).to(dev)
    tensors = [base, base[2:].t(), base + 1, base + 2]
    addresses = [t.untyped_storage().data_ptr() for t in tensors]
    return addresses[0] == addresses[1], len(set(addresses)), tensors[1].untyped_storage().nbytes()


# Dtypes


def case_scalars_do_not_widen(dev):
    """Python numbers and 0-d tensors leave bf16 as bf16, in forward and backward."""
    weight = _whole(180, 3, 4).bfloat16().to(dev).requires_grad_()
    hidden = F.linear(_whole(181, 2, 4).bfloat16().to(dev), weight)
    hidden *= 0.25
    hidden.sum().backward()
    hidden = hidden.detach()
    return (
        hidden,
        weight.grad,
        hidden * torch.tensor(2.0, device=dev),
        torch.arange(4, device=dev) * 1.5,
    )


def case_small_ints_widen(dev):
    """Sums and products of 8-bit integers are accumulated in int64."""
    signed = torch.tensor([[90, -70, 11], [127, 127, 2]], dtype=torch.int8).to(dev)
    unsigned = torch.tensor([250, 9, 40], dtype=torch.uint8).to(dev)
    return signed.prod(1), signed.sum(1), unsigned.cumprod(0), unsigned.cumsum(0)


def case_positions_from_bool_mask(dev):
    """cumsum and sum of a bool mask count in int64."""
    keep = torch.tensor([[False, False, True, True, True], [True, True, True, False, True]]).to(dev)
    return keep.cumsum(-1) - 1, keep.sum(-1)


def case_running_total_precision(dev):
    """A float32 total keeps counting past 256; a bf16 total rounds at each add and stalls."""
    wide = torch.tensor(250.0, device=dev)
    narrow = torch.tensor(250.0, dtype=torch.bfloat16, device=dev)
    one = torch.ones((), dtype=torch.bfloat16, device=dev)
    for _ in range(21):
        wide += one
        narrow += one
    return wide.item(), narrow.item()


def case_autocast_conv_norm_linear(dev):
    """Conv, BatchNorm and Linear run together under bf16 autocast with float32 gradients."""
    layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    model = _seeded(layers, 23).to(dev)
    images = _randn(230, 4, 2, 4, 4).to(dev)
    with torch.autocast(_kind(dev), dtype=torch.bfloat16):
        out = model(images)
    out.float().square().mean().backward()
    return out.detach(), [
        (str(p.grad.dtype), bool(p.grad.isfinite().all())) for p in model.parameters()
    ]


def case_gradscaler_skips_overflow(dev):
    """An overflowing step leaves weights alone and halves the scale, fused Adam included."""
    history = []
    for fused in (False, True):
        weight = nn.Parameter(torch.tensor([1.0, -2.0, 3.0]).to(dev))
        optimizer = torch.optim.Adam([weight], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(_kind(dev), init_scale=256.0, growth_interval=2)
        for factor in (1.0, INF, 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append(
                (_read(weight), _read(optimizer.state[weight]["exp_avg"]), scaler.get_scale())
            )
    return history


# Edge values and indexing


def case_max_of_nothing_raises(dev):
    """The maximum of an empty tensor is an error, not a sentinel value."""
    return _error_name(lambda: torch.zeros(3, 0, device=dev).max())


def case_nan_propagates(dev):
    """NaN wins in max, min and their indices, and survives clamp and relu."""
    x = torch.tensor([[4.0, -7.0, NAN, 2.0], [0.5, 9.0, -3.0, 1.0]]).to(dev)
    return x.max(), x.amin(1), x.argmax(1), x.argmin(1), x.clamp(-1, 1), x.relu()


def case_tie_breaking(dev):
    """On ties cummax and cummin report the latest index, argmax and argmin the first."""
    x = torch.tensor([2, 5, 5, 0, 5, 0]).to(dev)
    return (
        x.cummax(0).indices,
        x.cummin(0).indices,
        x.argmax(),
        x.argmin(),
        x.sort(stable=True).indices,
    )


def case_embedding_id_out_of_range(dev):
    """An id one past the end of the table raises by the time the result is read."""
    table = _randn(31, 6, 2).to(dev)
    return _error_name(lambda: F.embedding(torch.tensor([5, 6], device=dev), table))


def case_attention_mask_kinds(dev):
    """Attention honours a causal padding mask given as bools or as an additive bias."""
    q, k, v = (_randn(330 + i, 1, 2, 6, 8).to(dev) for i in range(3))
    allowed = torch.ones(6, 6, dtype=torch.bool).tril() & (torch.arange(6) < 4)
    bias = torch.where(allowed, 0.0, -INF)
    return [
        F.scaled_dot_product_attention(q, k, v, attn_mask=mask.to(dev)) for mask in (allowed, bias)
    ]


# Random numbers


def case_manual_seed_reaches_device(dev):
    """The same seed repeats a stream, whatever order its draws are read in."""
    torch.manual_seed(35)
    first, second = _read(torch.rand(64, device=dev)), _read(torch.rand(64, device=dev))
    torch.manual_seed(35)
    third, fourth = torch.rand(64, device=dev), torch.rand(64, device=dev)
    fourth, third = _read(fourth), _read(third)
    return (
        torch.equal(first, third) and torch.equal(second, fourth) and not torch.equal(first, second)
    )


def case_checkpoint_replays_dropout(dev):
    """Both checkpoint flavours use the forward pass's dropout mask in backward."""
    torch.manual_seed(36)
    verdicts = []
    for reentrant in (True, False):
        ones = torch.ones(256, device=dev, requires_grad=True)
        out = checkpoint(lambda t: F.dropout(t, 0.5) * t, ones, use_reentrant=reentrant)
        out.sum().backward()
        kept = _read(out)
        verdicts.append(
            torch.equal(_read(ones.grad), 2 * kept) and 0 < int(kept.count_nonzero()) < 256
        )
    return all(verdicts)


def case_compiled_dropout_varies(dev):
    """A compiled function draws a new mask on each call (backend named like the device, if any)."""
    backend = _kind(dev) if _kind(dev) in torch.compiler.list_backends() else "aot_eager"
    drop = torch.compile(lambda t: F.dropout(t, 0.5), backend=backend)
    torch.manual_seed(37)
    ones = torch.ones(256, device=dev)
    return len({tuple(drop(ones).tolist()) for _ in range(4)}) == 4


# Loops that recompile or grow


def case_random_loop(dev):
    """A fixed-shape random loop gives fresh values each pass; compiles should stop early."""
    torch.manual_seed(39)
    seen = set()
    for _ in range(12):
        noise = torch.randn(8, 8, device=dev)
        seen.add(tuple((noise @ noise).sum(0).tolist()))
    return len(seen) == 12


def case_lr_schedule(dev):
    """The rate changes each step and once equals the momentum; compiles should stop early."""
    model = _seeded(nn.Linear(4, 2), 40).to(dev)
    x, y = _randn(400, 16, 4).to(dev), _randn(401, 16, 2).to(dev)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64, momentum=1 / 8)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step + 1)
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(_read(loss))
    return torch.stack(losses), model.weight.detach()


def case_greedy_decoding(dev):
    """Decode with a growing cache, a moving write position and a host read per token."""
    table, head = _whole(410, 11, 6).to(dev), _whole(411, 6, 11).to(dev)
    tiebreak = (torch.arange(11.0) / 16).to(dev)
    tokens = torch.zeros(16, dtype=torch.long, device=dev)
    cache = table[:1]
    streamed = []
    for position in range(16):
        state = cache.sum(0, keepdim=True).remainder(5)
        choice = (state @ head + tiebreak).argmax(-1)
        tokens[position] = choice[0]
        cache = torch.cat([cache, table[choice]])
        streamed.append(choice.item())
    return streamed, tokens, cache


def case_accumulation_without_reads(dev):
    """Two hundred micro-batches run with no read or step marker; the graph must stay bounded."""
    model = _seeded(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), 42).to(dev)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    running = torch.zeros((), device=dev)
    for i in range(200):
        batch = _randn(4200 + i, 4, 4).to(dev)
        loss = F.mse_loss(model(batch), batch[:, :1]) / 8
        loss.backward()
        running += loss.detach()
        if i % 8 == 7:
            optimizer.step()
            optimizer.zero_grad()
    return running, [p.detach() for p in model.parameters()]


def case_many_input_shapes(dev):
    """Every call has a new length; the compile cache must stay bounded."""
    layer = _seeded(nn.Linear(5, 3), 43).to(dev)
    with torch.no_grad():
        return torch.stack(
            [_read(layer(_randn(430 + n, n, 5).to(dev)).mean(0)) for n in range(1, 49)]
        )


# Sequences, threads and workers


def case_threads_share_a_tensor(dev):
    """Four threads compute from one not-yet-read tensor and each gets its own answer."""
    shared = torch.arange(16, device=dev) * 3

    def work(offset):
        totals = []
        for step in range(20):
            mine = shared + torch.arange(16, device=dev) * offset + step
            totals.append(mine.sum().item())
        return totals

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(4)))


def case_forked_loader_workers(dev):
    """Workers forked with the device in use and a collate holding the model deliver all batches."""
    model = _seeded(nn.Linear(3, 2), 47).to(dev)
    _read(model.weight * 2)
    pending = model.bias.detach() + 1

    def collate(rows):
        return torch.stack(rows)[:, : model.in_features].contiguous()

    loader = DataLoader(
        list(_randn(470, 8, 5)),
        batch_size=2,
        num_workers=2,
        collate_fn=collate,
        multiprocessing_context="fork",
        timeout=60,
    )
    with torch.no_grad():
        return pending, [model(batch.to(dev)) for _ in range(2) for batch in loader]
