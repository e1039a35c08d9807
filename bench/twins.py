"""Each workload written by hand in JAX: one jit, donated state, JAX's own attention, weights laid
out as Flax has them, and channels last. A twin takes the model's weights, so the losses agree."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from bench import models, workloads

# Only `make accelerator` names another platform. Left to itself JAX would open a TPU, and where
# there is none ask the network for one.
os.environ["JAX_PLATFORMS"] = os.environ.get("BENCH_JAX_PLATFORM", "cpu")
if os.environ["JAX_PLATFORMS"] != "tpu":
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = dict[str, Any]
# From the weights, the state that it updates in the dict, and the batch.
Forward = Callable[..., Array]


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return jnp.asarray(tensor.detach().float().numpy(), jnp.bfloat16)
    return jnp.array(tensor.detach().numpy())


def weights_of(model: torch.nn.Module) -> Tree:
    def laid_out(name: str, weight: torch.Tensor) -> torch.Tensor:
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, torch.nn.ConvTranspose2d) and weight.dim() == 4:
            return weight.permute(2, 3, 0, 1).flip(0, 1)
        if weight.dim() == 4:
            return weight.permute(2, 3, 1, 0)
        if ".experts." in name:
            return weight.mT
        return weight.t() if isinstance(layer, torch.nn.Linear | torch.nn.LSTM) else weight

    return {name: to_array(laid_out(name, weight)) for name, weight in model.named_parameters()}


def state_of(model: torch.nn.Module) -> Tree:
    buffers = model.named_buffers()
    state = {name: to_array(x) for name, x in buffers if re.search(r"running_|^x$|^token$", name)}
    if isinstance(model, models.Decoder):
        config = model.llama.config
        shape = (len(model.token), models.CACHE_LENGTH, config.num_key_value_heads, config.head_dim)
        layers = range(config.num_hidden_layers)
        state |= {f"{kind}{i}": jnp.zeros(shape) for kind in ("keys", "values") for i in layers}
        state["position"] = jnp.int32(0)
    return state


# ---- Layers ----


def linear(weights: Tree, name: str, x: Array) -> Array:
    y: Array = x @ weights[f"{name}.weight"]
    return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y


def layer_norm(weights: Tree, name: str, x: Array, epsilon: float = 1e-5) -> Array:
    normal = jax.nn.standardize(x, epsilon=epsilon)
    y: Array = normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]
    return y


def rms_norm(weights: Tree, name: str, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    normal = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
    y: Array = normal.astype(x.dtype) * weights[f"{name}.weight"]
    return y


def group_norm(weights: Tree, name: str, x: Array) -> Array:
    groups = x.reshape(len(x), -1, models.UNet.GROUPS, x.shape[-1] // models.UNet.GROUPS)
    normal = jax.nn.standardize(groups, (1, 3), epsilon=1e-5).reshape(x.shape)
    y: Array = normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]
    return y


def convolution(weights: Tree, name: str, x: Array, stride: int = 1) -> Array:
    kernel = weights[f"{name}.weight"]
    y: Array = lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(len(kernel) // 2 if len(kernel) % 2 else 0,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )
    return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y


def normalized(weights: Tree, state: Tree, name: str, x: Array, stride: int = 1) -> Array:
    x = convolution(weights, f"{name}.0", x, stride)
    mean = x.mean((0, 1, 2))
    variance = jnp.square(x).mean((0, 1, 2)) - jnp.square(mean)
    for key, seen in ((f"{name}.1.running_mean", mean), (f"{name}.1.running_var", variance)):
        state[key] = 0.9 * state[key] + 0.1 * seen
    scale = lax.rsqrt(variance + 1e-5) * weights[f"{name}.1.weight"]
    y: Array = (x - mean) * scale + weights[f"{name}.1.bias"]
    return y


def max_pool(x: Array, size: int, padding: int) -> Array:
    edges = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    y: Array = lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), edges)
    return y


def split_heads(x: Array, depth: int) -> Array:
    return x.reshape(*x.shape[:2], -1, depth)


def attend(q: Array, k: Array, v: Array, **options: Any) -> Array:
    attended: Array = jax.nn.dot_product_attention(q, k, v, **options)
    return attended.reshape(*q.shape[:2], -1)


def cross_entropy(logits: Array, targets: Array) -> Array:
    logits = logits.astype(jnp.float32)
    chosen = (logits * jax.nn.one_hot(targets, logits.shape[-1])).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def rotate(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def layer_names(weights: Tree, prefix: str) -> list[str]:
    numbers = {name[len(prefix) :].split(".")[1] for name in weights if name.startswith(prefix)}
    return [f"{prefix}.{i}" for i in range(len(numbers))]


def blocks(weights: Tree, x: Array, is_causal: bool) -> Array:
    depth = x.shape[-1] // models.heads_for(x.shape[-1])
    for name in layer_names(weights, "network.blocks"):
        qkv = linear(weights, f"{name}.qkv", layer_norm(weights, f"{name}.attention_norm", x))
        q, k, v = (split_heads(part, depth) for part in jnp.split(qkv, 3, -1))
        x += linear(weights, f"{name}.projection", attend(q, k, v, is_causal=is_causal))
        hidden = linear(weights, f"{name}.mlp.1", layer_norm(weights, f"{name}.mlp.0", x))
        x += linear(weights, f"{name}.mlp.3", jax.nn.gelu(hidden, approximate=False))
    return x


def lstm_layer(weights: Tree, layer: int, inputs: Array) -> Array:
    """Time comes first. The inputs' product is taken out of the loop."""
    entering, recurring, first_bias, second_bias = (
        weights[f"network.lstm.{kind}_l{layer}"]
        for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )

    def advance(carried: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
        admit, keep, new, emit = jnp.split(gates + carried[0] @ recurring, 4, -1)
        cell = jax.nn.sigmoid(keep) * carried[1] + jax.nn.sigmoid(admit) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros((inputs.shape[1], len(recurring)))
    outputs: Array = lax.scan(
        advance, (zeros, zeros), inputs @ entering + (first_bias + second_bias)
    )[1]
    return outputs


def gated_mlp(weights: Tree, name: str, x: Array) -> Array:
    gate, up = (linear(weights, f"{name}.{part}_proj", x) for part in ("gate", "up"))
    return linear(weights, f"{name}.down_proj", jax.nn.silu(gate) * up)


def mixture(weights: Tree, name: str, x: Array) -> Array:
    """Tokens sorted by their experts, and ragged products."""
    rows, router = x.reshape(-1, x.shape[-1]), weights[f"{name}.gate.weight"]
    shares, chosen = lax.top_k(jax.nn.softmax(rows @ router.T), models.CHOSEN_EXPERTS)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(router))
    gathered = rows[order // models.CHOSEN_EXPERTS]
    both = lax.ragged_dot(gathered, weights[f"{name}.experts.gate_up_proj"], sizes)
    gate, up = jnp.split(both, 2, -1)
    outputs = lax.ragged_dot(jax.nn.silu(gate) * up, weights[f"{name}.experts.down_proj"], sizes)
    outputs = outputs[jnp.argsort(order)].reshape(*shares.shape, -1)
    shares /= shares.sum(-1, keepdims=True)
    mixed: Array = (outputs * shares[..., None]).sum(1)
    return mixed.reshape(x.shape)


def llama_states(weights: Tree, state: Tree, ids: Array, depth: int) -> Array:
    positions = state.get("position", 0) + jnp.arange(ids.shape[1])
    x = weights["llama.model.embed_tokens.weight"][ids]
    for i, name in enumerate(layer_names(weights, "llama.model.layers")):
        normal = rms_norm(weights, f"{name}.input_layernorm", x)
        parts = (linear(weights, f"{name}.self_attn.{part}_proj", normal) for part in "qkv")
        q, k, v = (split_heads(part, depth) for part in parts)
        q, k = rotate(q, positions), rotate(k, positions)
        if "position" in state:
            for key, row in ((f"keys{i}", k), (f"values{i}", v)):
                state[key] = lax.dynamic_update_slice_in_dim(state[key], row, state["position"], 1)
            mask = jnp.arange(models.CACHE_LENGTH) <= state["position"]
            attended = attend(q, state[f"keys{i}"], state[f"values{i}"], mask=mask)
        else:
            attended = attend(q, k, v, is_causal=True)
        x += linear(weights, f"{name}.self_attn.o_proj", attended)
        normal = rms_norm(weights, f"{name}.post_attention_layernorm", x)
        feed_forward = mixture if f"{name}.mlp.gate.weight" in weights else gated_mlp
        x += feed_forward(weights, f"{name}.mlp", normal)
    return rms_norm(weights, "llama.model.norm", x)


# ---- Workloads ----


def adds(weights: Tree, state: Tree) -> Array:
    x: Array = weights["first"]
    for _ in range(models.CHAINED_ADDS):
        x = x + weights["increment"]
    return x[0]


def chain(weights: Tree, state: Tree) -> Array:
    x: Array = state["x"]
    for _ in range(models.CHAIN_LINKS):
        x = jnp.tanh(0.5 * x + weights["y"]) * weights["y"] - 0.25 * jax.nn.relu(x)
    state["x"] = x
    return x[0, :16].sum()


def mlp(weights: Tree, state: Tree, x: Array, targets: Array) -> Array:
    hidden = jax.nn.relu(linear(weights, "network.0", x))
    return cross_entropy(linear(weights, "network.2", hidden), targets)


def transformer(weights: Tree, state: Tree, ids: Array, targets: Array) -> Array:
    x = weights["network.tokens.weight"][ids] + weights["network.positions"]
    x = blocks(weights, x, is_causal=True)
    logits = linear(weights, "network.head.1", layer_norm(weights, "network.head.0", x))
    return cross_entropy(logits, targets.reshape(ids.shape))


def cnn(weights: Tree, state: Tree, x: Array, targets: Array) -> Array:
    for i, name in enumerate(layer_names(weights, "network.stages")):
        x = jax.nn.relu(normalized(weights, state, name, max_pool(x, 2, 0) if i == 2 else x))
    return cross_entropy(linear(weights, "network.head.2", x.mean((1, 2))), targets)


def resnet(weights: Tree, state: Tree, x: Array, targets: Array) -> Array:
    layer = functools.partial(normalized, weights, state)
    x = max_pool(jax.nn.relu(layer("network.stem", x, 2)), 3, 1)
    for name in layer_names(weights, "network.blocks"):
        stride = 2 if f"{name}.shortcut.0.weight" in weights else 1
        y = layer(f"{name}.second", jax.nn.relu(layer(f"{name}.first", x, stride)))
        x = jax.nn.relu(y + (layer(f"{name}.shortcut", x, 2) if stride == 2 else x))
    return cross_entropy(linear(weights, "network.head.2", x.mean((1, 2))), targets)


def vit(weights: Tree, state: Tree, images: Array, targets: Array) -> Array:
    x = convolution(weights, "network.patches", images, models.VisionTransformer.PATCH)
    summary = jnp.repeat(weights["network.summary"], len(x), 0)
    x = jnp.concatenate([summary, x.reshape(len(x), -1, x.shape[-1])], 1)
    x = blocks(weights, x + weights["network.positions"], is_causal=False)[:, 0]
    logits = linear(weights, "network.head.1", layer_norm(weights, "network.head.0", x))
    return cross_entropy(logits, targets)


def depthwise(weights: Tree, state: Tree, x: Array, targets: Array) -> Array:
    layer = functools.partial(normalized, weights, state)
    x = jax.nn.relu6(layer("network.stem", x, 2))
    for name in layer_names(weights, "network.blocks"):
        keeps_shape = weights[f"{name}.project.0.weight"].shape[-1] == x.shape[-1]
        y = jax.nn.relu6(layer(f"{name}.expand", x))
        y = layer(f"{name}.project", jax.nn.relu6(layer(f"{name}.mix", y, 1 if keeps_shape else 2)))
        x = x + y if keeps_shape else y
    return cross_entropy(linear(weights, "network.head.2", x.mean((1, 2))), targets)


def unet(weights: Tree, state: Tree, x: Array, noise: Array) -> Array:
    def stage(name: str, x: Array) -> Array:
        for first in (0, 3):
            x = convolution(weights, f"{name}.{first}", x)
            x = jax.nn.silu(group_norm(weights, f"{name}.{first + 1}", x))
        return x

    skipped: list[Array] = []
    for name in layer_names(weights, "down"):
        x = stage(name, max_pool(x, 2, 0) if skipped else x)
        skipped.append(x)
    for i, skip in enumerate(skipped[-2::-1]):
        x = lax.conv_transpose(x, weights[f"enlarge.{i}.weight"], (2, 2), "VALID")
        x = stage(f"up.{i}", jnp.concatenate([x + weights[f"enlarge.{i}.bias"], skip], -1))
    return jnp.square(convolution(weights, "head", x) - noise).mean()


def lstm(weights: Tree, state: Tree, ids: Array, targets: Array) -> Array:
    x = weights["network.tokens.weight"][ids.T]
    for layer in range(sum("weight_hh" in name for name in weights)):
        x = lstm_layer(weights, layer, x)
    return cross_entropy(linear(weights, "network.head", x), targets.reshape(ids.shape).T)


def llama(weights: Tree, state: Tree, ids: Array, depth: int = 128) -> Array:
    logits = linear(weights, "llama.lm_head", llama_states(weights, state, ids, depth))
    return cross_entropy(logits[:, :-1], ids[:, 1:])


def experts(weights: Tree, state: Tree, ids: Array) -> Array:
    return llama(weights, state, ids, depth=64)


def bert(weights: Tree, state: Tree, ids: Array, mask: Array) -> Array:
    norm = functools.partial(layer_norm, weights, epsilon=1e-12)
    words, positions, types = (
        weights[f"bert.embeddings.{kind}_embeddings.weight"]
        for kind in ("word", "position", "token_type")
    )
    x = norm("bert.embeddings.LayerNorm", words[ids] + types[0] + positions[: ids.shape[1]])
    for name in layer_names(weights, "bert.encoder.layer"):
        q, k, v = (
            split_heads(linear(weights, f"{name}.attention.self.{part}", x), 64)
            for part in ("query", "key", "value")
        )
        attended = attend(q, k, v, mask=mask[:, None, None] != 0)
        x += linear(weights, f"{name}.attention.output.dense", attended)
        x = norm(f"{name}.attention.output.LayerNorm", x)
        hidden = jax.nn.gelu(linear(weights, f"{name}.intermediate.dense", x), approximate=False)
        x = norm(f"{name}.output.LayerNorm", x + linear(weights, f"{name}.output.dense", hidden))
    return jnp.square(x[..., :16]).mean()


def decode(weights: Tree, state: Tree) -> Array:
    states = llama_states(weights, state, state["token"], depth=64)
    logits: Array = states @ weights["llama.model.embed_tokens.weight"].T
    state["token"] = logits.argmax(-1)
    state["position"] = (state["position"] + 1) % models.CACHE_LENGTH
    return logits.max()


FORWARDS: dict[str, Forward] = {
    forward.__name__: forward
    for forward in (
        *(adds, mlp, chain, transformer, cnn, resnet, llama, bert, decode),
        *(experts, vit, depthwise, unet, lstm),
    )
}


# ---- Steps ----


def adamw(weight: Array, grad: Array, moments: list[Array], count: Array) -> list[Array]:
    mean = 0.9 * moments[0] + 0.1 * grad
    square = 0.999 * moments[1] + 0.001 * jnp.square(grad)
    first, second = ((1 / (1 - beta**count)).astype(weight.dtype) for beta in (0.9, 0.999))
    update = mean * first / (jnp.sqrt(square * second) + 1e-8) + 0.01 * weight
    return [weight - workloads.ADAMW_RATE * update, mean, square]


def sgd(weight: Array, grad: Array, moments: list[Array], count: Array) -> list[Array]:
    velocity = workloads.SGD_MOMENTUM * moments[0] + grad
    return [weight - workloads.SGD_RATE * velocity, velocity]


UPDATES = {"adamw": (adamw, 2), "sgd": (sgd, 1)}


@dataclasses.dataclass
class Twin:
    function: Any  # jitted, from (state, fixed, *batch) to (state, number)
    state: Tree
    fixed: Tree
    batch: list[Any]  # on the host, unless the caller moves it

    def step(self) -> float:
        self.state, number = self.function(self.state, self.fixed, *self.batch)
        return float(number)

    def stablehlo_for_tpu(self, precision: str) -> str:
        with jax.default_matmul_precision(precision):
            traced = self.function.trace(self.state, self.fixed, *self.batch)
            text: str = traced.lower(lowering_platforms=("tpu",)).as_text()
        return text


def build(name: str, workload: workloads.Workload) -> Twin:
    forward, model = FORWARDS[name], workload.model
    weights, state = weights_of(model), state_of(model)
    tensors = (x.permute(0, 2, 3, 1) if x.dim() == 4 else x for x in workload.batch)
    batch = [(x if x.is_floating_point() else x.int()).contiguous().numpy() for x in tensors]

    def infer(state: Tree, weights: Tree, *batch: Array) -> tuple[Tree, Array]:
        state = dict(state)
        return state, forward(weights, state, *batch)

    if not workload.optimizer:
        buffers = model.named_buffers(recurse=False)
        weights |= {name: to_array(x) for name, x in buffers if name not in state}
        return Twin(jax.jit(infer, donate_argnums=0), state, weights, batch)

    update, moment_count = UPDATES[workload.optimizer]

    def train(carried: Tree, _: Tree, *batch: Array) -> tuple[Tree, Array]:
        slots, count = carried["slots"], carried["count"] + 1
        differentiated = jax.value_and_grad(
            lambda weights: infer(carried["state"], weights, *batch)[::-1], has_aux=True
        )
        (loss, state), grads = differentiated({key: slot[0] for key, slot in slots.items()})
        slots = {key: update(slot[0], grads[key], slot[1:], count) for key, slot in slots.items()}
        return {"slots": slots, "state": state, "count": count}, loss

    slots = {
        key: [weight, *(jnp.zeros_like(weight) for _ in range(moment_count))]
        for key, weight in weights.items()
    }
    carried = {"slots": slots, "state": state, "count": jnp.float32(0)}
    return Twin(jax.jit(train, donate_argnums=0), carried, {}, batch)
