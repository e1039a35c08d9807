"""The ops that models use, each at about ten times a usual size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Indices:
    """An integer input, with values below `bound`."""

    bound: int
    shape: Shape


@dataclass(frozen=True)
class Case:
    function: Callable[..., Tensor]
    inputs: tuple[Shape | Indices, ...]


def case(function: Callable[..., Tensor], *inputs: Shape | Indices) -> Case:
    return Case(function, inputs)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, p: float = 0) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, p, is_causal=mask is None, enable_gqa=True)


def recur(cell: Callable[..., tuple[Tensor, ...]], states: int) -> Callable[..., Tensor]:
    def run(x: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
        start = (state,) * states if states > 1 else state
        return cell(x, start, weights, False, 1, 0.0, True, False, False)[0]

    return run


def align(scores: Tensor, targets: Tensor) -> Tensor:
    steps, batch, _ = scores.shape
    heard, spoken = torch.full((batch,), steps), torch.full((batch,), targets.shape[1])
    return F.ctc_loss(scores.log_softmax(2), targets + 1, heard, spoken)


def bag(mode: str) -> Case:
    return case(
        lambda table, ids: F.embedding_bag(ids, table, mode=mode),
        (50_000, 128),
        Indices(50_000, (8192, 200)),
    )


def resize(shape: Shape, factor: float, mode: str, antialias: bool = False) -> Case:
    return case(lambda x: F.interpolate(x, None, factor, mode, antialias=antialias), shape)


def sample(mode: str, image: Shape, grid: Shape) -> Case:
    return case(lambda x, at: F.grid_sample(x, at.tanh(), mode, align_corners=False), image, grid)


ROWS, LINE = (8192, 1024), (8_000_000,)
SOUND, IMAGES, VOLUMES = (16, 32, 16_000), (16, 32, 128, 128), (4, 16, 32, 64, 64)
HEADS, LONG_HEADS = (10, 16, 1024, 32), (1, 4, 10_240, 32)
PICKS = Indices(8192, (20_000,))

CASES = {
    "linear": case(F.linear, ROWS, (256, 1024)),
    "matmul, shared matrix": case(torch.matmul, (512, 512), (512, 512, 16)),
    "matmul, broadcast batch": case(torch.matmul, (64, 1, 128, 64), (1, 16, 64, 128)),
    "addbmm": case(torch.addbmm, (512, 512), (400, 512, 16), (400, 16, 512)),
    "bilinear": case(F.bilinear, (4096, 128), (4096, 128), (64, 128, 128)),
    "mv": case(torch.mv, ROWS, (1024,)),
    "kron": case(torch.kron, (64, 64), (48, 48)),
    "conv1d": case(F.conv1d, SOUND, (32, 32, 9)),
    "conv1d, long kernel": case(F.conv1d, (16, 1, 160_000), (4, 1, 251)),
    "conv1d, depthwise": case(lambda x, w: F.conv1d(x, w, groups=32), SOUND, (32, 1, 31)),
    "conv2d": case(F.conv2d, IMAGES, (32, 32, 3, 3)),
    "conv2d, stem": case(lambda x, w: F.conv2d(x, w, stride=2), (40, 3, 224, 224), (32, 3, 7, 7)),
    "conv2d, small images": case(F.conv2d, (1024, 128, 8, 8), (128, 128, 3, 3)),
    "conv2d, patches": case(
        lambda x, w: F.conv2d(x, w, stride=16), (64, 3, 224, 224), (192, 3, 16, 16)
    ),
    "conv2d, dilated": case(lambda x, w: F.conv2d(x, w, dilation=6), IMAGES, (16, 32, 3, 3)),
    "conv2d, grouped": case(lambda x, w: F.conv2d(x, w, groups=8), IMAGES, (32, 4, 3, 3)),
    "conv2d, depthwise 3": case(lambda x, w: F.conv2d(x, w, groups=32), IMAGES, (32, 1, 3, 3)),
    "conv2d, depthwise 7": case(lambda x, w: F.conv2d(x, w, groups=32), IMAGES, (32, 1, 7, 7)),
    "conv3d": case(F.conv3d, VOLUMES, (8, 16, 3, 3, 3)),
    "conv_transpose1d": case(
        lambda x, w: F.conv_transpose1d(x, w, stride=8), (16, 64, 2000), (64, 32, 16)
    ),
    "conv_transpose2d": case(
        lambda x, w: F.conv_transpose2d(x, w, stride=2), (16, 32, 64, 64), (32, 32, 4, 4)
    ),
    "unfold": case(lambda x: F.unfold(x, 3), (4, 16, 128, 128)),
    "fold": case(lambda x: F.fold(x, 130, 3), (4, 144, 128 * 128)),
    "windows": case(lambda x: x.unfold(2, 64, 4).mean(3), SOUND),
    "max_pool1d": case(lambda x: F.max_pool1d(x, 31, 1), SOUND),
    "max_pool2d": case(lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "max_pool2d, wide": case(lambda x: F.max_pool2d(x, 9, 1, 4), IMAGES),
    "max_pool3d": case(lambda x: F.max_pool3d(x, 3, 2, 1), VOLUMES),
    "avg_pool2d": case(lambda x: F.avg_pool2d(x, 7, 1, 3), IMAGES),
    "avg_pool3d": case(lambda x: F.avg_pool3d(x, 3, 2), VOLUMES),
    "adaptive_avg_pool1d": case(lambda x: F.adaptive_avg_pool1d(x, 6001), SOUND),
    "adaptive_avg_pool2d": case(lambda x: F.adaptive_avg_pool2d(x, 7), IMAGES),
    "adaptive_max_pool2d": case(lambda x: F.adaptive_max_pool2d(x, 7), IMAGES),
    "nearest": resize((16, 32, 64, 64), 2, "nearest"),
    "nearest, 1-D": resize(SOUND, 1.5, "nearest"),
    "linear resize": resize(SOUND, 1.5, "linear"),
    "bilinear resize": resize((16, 32, 64, 64), 2, "bilinear"),
    "bicubic resize": resize((16, 32, 64, 64), 2, "bicubic"),
    "trilinear resize": resize((4, 16, 16, 32, 32), 2, "trilinear"),
    "antialiased resize": resize((1, 3, 1500, 2000), 0.15, "bicubic", antialias=True),
    "grid_sample": sample("bilinear", IMAGES, (16, 128, 128, 2)),
    "grid_sample, bicubic": sample("bicubic", IMAGES, (16, 128, 128, 2)),
    "grid_sample, 3-D": sample("bilinear", VOLUMES, (4, 32, 64, 64, 3)),
    "affine_grid": case(lambda x: F.affine_grid(x, [64, 3, 256, 256], False), (64, 2, 3)),
    "pixel_shuffle": case(lambda x: F.pixel_shuffle(x, 2), IMAGES),
    "pad, reflect": case(lambda x: F.pad(x, (3,) * 4, "reflect"), IMAGES),
    "pad, replicate": case(lambda x: F.pad(x, (3,) * 4, "replicate"), IMAGES),
    "batch_norm": case(lambda x, w: F.batch_norm(x, None, None, w, w, True), IMAGES, (32,)),
    "group_norm": case(lambda x, w: F.group_norm(x, 8, w, w), IMAGES, (32,)),
    "instance_norm": case(F.instance_norm, IMAGES),
    "layer_norm": case(lambda x, w: F.layer_norm(x, (1024,), w, w), ROWS, (1024,)),
    "rms_norm": case(lambda x, w: F.rms_norm(x, (1024,), w), ROWS, (1024,)),
    "local_response_norm": case(lambda x: F.local_response_norm(x, 5), IMAGES),
    "gelu": case(F.gelu, ROWS),
    "prelu": case(F.prelu, IMAGES, (32,)),
    "softmax": case(lambda x: x.softmax(1), ROWS),
    "dropout": case(F.dropout, ROWS),
    "attention": case(attend, HEADS, HEADS, HEADS),
    "attention, long": case(attend, LONG_HEADS, LONG_HEADS, LONG_HEADS),
    "attention, short": case(attend, *[(60, 16, 256, 16)] * 3),
    "attention, masked": case(
        lambda q, k, v, keep: attend(q, k, v, keep > 0), *[HEADS] * 3, Indices(9, (10, 1, 1, 1024))
    ),
    "attention, few queries": case(attend, (8, 32, 16, 64), *[(8, 2, 8192, 64)] * 2),
    "lstm": case(recur(torch.lstm, 2), (500, 64, 128), (1, 64, 128), (512, 128), (512, 128)),
    "gru": case(recur(torch.gru, 1), (500, 64, 128), (1, 64, 128), (384, 128), (384, 128)),
    "cross_entropy": case(F.cross_entropy, (512, 32_000), Indices(32_000, (512,))),
    "cross_entropy, pixels": case(F.cross_entropy, IMAGES, Indices(32, (16, 128, 128))),
    "nll_loss": case(F.nll_loss, (512, 32_000), Indices(32_000, (512,))),
    "binary_cross_entropy": case(F.binary_cross_entropy_with_logits, ROWS, ROWS),
    "multi_margin_loss": case(F.multi_margin_loss, ROWS, Indices(1024, (8192,))),
    "multilabel_margin_loss": case(
        F.multilabel_margin_loss, (512, 1000), Indices(1000, (512, 1000))
    ),
    "ctc_loss": case(align, (1000, 16, 500), Indices(499, (16, 150))),
    "cosine_similarity": case(F.cosine_similarity, ROWS, ROWS),
    "cdist": case(torch.cdist, (3000, 64), (3000, 64)),
    "cdist, p=1": case(lambda x, y: torch.cdist(x, y, 1), (2500, 64), (2500, 64)),
    "pdist": case(F.pdist, (3000, 64)),
    "embedding": case(
        lambda w, ids: F.embedding(ids, w), (50_000, 256), Indices(50_000, (40_000,))
    ),
    "embedding_bag, sum": bag("sum"),
    "embedding_bag, mean": bag("mean"),
    "embedding_bag, max": bag("max"),
    "one_hot": case(lambda ids: F.one_hot(ids, 1000), Indices(1000, (8192,))),
    "index": case(lambda x, ids: x[ids], ROWS, PICKS),
    "index_select": case(lambda x, ids: x.index_select(0, ids), ROWS, PICKS),
    "index_add": case(lambda x, ids, y: x.index_add(0, ids, y), ROWS, PICKS, (20_000, 1024)),
    "index_put": case(lambda x, ids, y: x.index_put((ids,), y, True), ROWS, PICKS, (20_000, 1024)),
    "gather": case(lambda x, ids: x.gather(1, ids), IMAGES, Indices(32, IMAGES)),
    "gather, whole rows": case(
        lambda x, ids: x.gather(0, ids[:, None].expand(-1, 1024)), ROWS, PICKS
    ),
    "scatter_add, whole rows": case(
        lambda x, ids, y: x.scatter_add(0, ids[:, None].expand_as(y), y),
        ROWS,
        PICKS,
        (20_000, 1024),
    ),
    "scatter_reduce": case(
        lambda x, ids: x.scatter_reduce(1, ids, x, "amax"), ROWS, Indices(1024, ROWS)
    ),
    "masked_select": case(lambda x: x[x > 0], ROWS),
    "masked_scatter": case(lambda x, y: x.masked_scatter(x > 0, y), ROWS, ROWS),
    "nonzero": case(lambda x: (x > 2).nonzero(), IMAGES),
    "repeat_interleave": case(
        lambda x, counts: x.repeat_interleave(counts, 0), (100_000, 64), Indices(4, (100_000,))
    ),
    "roll": case(lambda x: x.roll((3, 3), (2, 3)), IMAGES),
    "tril": case(torch.tril, (3000, 3000)),
    "diagonal": case(torch.diagonal, (3000, 3000)),
    "var": case(lambda x: x.var(0), ROWS),
    "max": case(lambda x: x.max(1).values, ROWS),
    "argmax": case(lambda x: x.argmax(1), ROWS),
    "prod": case(lambda x: x.prod(1), ROWS),
    "logsumexp": case(lambda x: x.logsumexp(1), ROWS),
    "cumsum": case(lambda x: x.cumsum(0), LINE),
    "cumprod": case(lambda x: x.cumprod(1), ROWS),
    "cummax": case(lambda x: x.cummax(1).values, ROWS),
    "logcumsumexp": case(lambda x: x.logcumsumexp(1), ROWS),
    "sort": case(lambda x: x.sort().values, (128, 32_000)),
    "topk": case(lambda x: x.topk(50).values, (256, 32_000)),
    "median": case(lambda x: x.median(1).values, ROWS),
    "unique": case(lambda ids: ids.unique(return_inverse=True)[1], Indices(9999, (4_000_000,))),
    "bincount": case(torch.bincount, Indices(10_000, LINE)),
    "histc": case(lambda x: x.detach().histc(1000), LINE),
    "bucketize": case(lambda x, y: torch.bucketize(x, y.sort().values), LINE, (256,)),
    "isin": case(torch.isin, Indices(99_999, (1_000_000,)), Indices(99_999, (2000,))),
    "multinomial": case(lambda x: x.abs().multinomial(1), (256, 32_000)),
    "multinomial, many": case(lambda x: x.abs().multinomial(20_000, True), (16, 32_000)),
    "randn_like": case(torch.randn_like, ROWS),
    "rfft2": case(lambda x: torch.fft.rfft2(x).real, IMAGES),
    "stft": case(
        lambda x, w: torch.stft(x, 400, 160, window=w, return_complex=True).abs(),
        (16, 160_000),
        (400,),
    ),
    "solve": case(torch.linalg.solve, (4000, 32, 32), (4000, 32, 8)),
}
