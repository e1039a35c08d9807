"""What is timed: a model, its batch and its optimizer, by default sized for two cores."""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench import models

Step = Callable[[], float]
Wrap = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]

VOCABULARY = 1024
ADAMW_RATE = 1e-3
SGD_RATE, SGD_MOMENTUM = 1e-3, 0.9
OPTIMIZERS: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), ADAMW_RATE),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), SGD_RATE, SGD_MOMENTUM),
}


@dataclasses.dataclass
class Workload:
    model: nn.Module
    batch: tuple[Tensor, ...] = ()
    optimizer: str | None = None


def classifying(network: nn.Module, inputs: Tensor, classes: int, optimizer: str) -> Workload:
    targets = torch.randint(classes, (len(inputs),))
    return Workload(models.Classifier(network), (inputs, targets), optimizer)


def adds() -> Workload:
    return Workload(models.Adds())


def chain(size: int = 4096, repeats: int = 1) -> Workload:
    return Workload(models.Chain(size, repeats))


def mlp() -> Workload:
    network = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    return classifying(network, torch.randn(64, 20), 2, "adamw")


def predicting(network: nn.Module, batch: int, length: int) -> Workload:
    ids = torch.randint(VOCABULARY, (batch, length + 1))
    pair = (ids[:, :-1].contiguous(), ids[:, 1:].flatten())
    return Workload(models.Classifier(network), pair, "adamw")


def transformer(layers: int = 4, width: int = 256, batch: int = 8, length: int = 128) -> Workload:
    network = models.Transformer(VOCABULARY, length, width, models.heads_for(width), layers)
    return predicting(network, batch, length)


def lstm(layers: int = 2, width: int = 256, batch: int = 32, length: int = 48) -> Workload:
    return predicting(models.Recurrent(VOCABULARY, width, layers), batch, length)


def vit(layers: int = 4, width: int = 192, batch: int = 16, side: int = 64) -> Workload:
    network = models.VisionTransformer(side, width, layers)
    return classifying(network, torch.randn(batch, 3, side, side), 10, "adamw")


def depthwise(batch: int = 16, side: int = 64) -> Workload:
    return classifying(models.DepthwiseNetwork(), torch.randn(batch, 3, side, side), 10, "sgd")


def unet(batch: int = 8, side: int = 32) -> Workload:
    image, noise = torch.randn(2, batch, 3, side, side)
    return Workload(models.UNet(), (image + noise, noise.clone()), "adamw")


def cnn(batch: int = 32, side: int = 32) -> Workload:
    return classifying(models.SmallCnn(), torch.randn(batch, 3, side, side), 10, "adamw")


def resnet(batch: int = 16, side: int = 64) -> Workload:
    return classifying(models.ResNet18(), torch.randn(batch, 3, side, side), 10, "sgd")


def llama(
    layers: int = 2, width: int = 512, vocabulary: int = 4096, batch: int = 2, length: int = 256
) -> Workload:
    model = models.LanguageModel(
        "llama",
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 256,
        vocab_size=vocabulary,
    )
    return Workload(model.bfloat16(), (torch.randint(vocabulary, (batch, length)),), "adamw")


def experts(layers: int = 2, width: int = 256, batch: int = 4, length: int = 128) -> Workload:
    """A small Mixtral."""
    model = models.LanguageModel(
        "mixtral",
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        num_local_experts=8,
        num_experts_per_tok=models.CHOSEN_EXPERTS,
        vocab_size=VOCABULARY,
        rms_norm_eps=1e-6,
        rope_theta=10000.0,
    )
    return Workload(model, (torch.randint(VOCABULARY, (batch, length)),), "adamw")


def bert(layers: int = 4, batch: int = 4) -> Workload:
    """BERT-base's layers, on a padded batch."""
    lengths = torch.tensor([[128], [100], [77], [31]])[torch.arange(batch) % 4]
    mask = torch.arange(128) < lengths
    model = models.Encoder(num_hidden_layers=layers)
    return Workload(model, (torch.randint(30522, (batch, 128)), mask.long()))


def decode(layers: int = 30, batch: int = 1) -> Workload:
    """SmolLM2-135M, with random weights."""
    model = models.Decoder(
        batch,
        num_hidden_layers=layers,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    )
    return Workload(model)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    workload.__name__: workload
    for workload in (
        *(adds, mlp, chain, transformer, cnn, resnet, llama, bert, decode),
        *(experts, vit, depthwise, unet, lstm),
    )
}
SMALL = ("adds", "mlp", "transformer", "cnn")


def build(name: str, **sizes: int) -> Workload:
    """The same weights and data in every process."""
    torch.manual_seed(0)
    return WORKLOADS[name](**sizes)


def start(
    workload: Workload,
    device: str,
    wrap: Wrap = lambda function: function,
    before_read: Callable[[], object] = lambda: None,
) -> Step:
    """A step moves its batch to the device and reads a number. torch.compile goes in `wrap`."""
    model = workload.model.to(device)
    forward = wrap(model)
    optimizer = OPTIMIZERS[workload.optimizer](model) if workload.optimizer else None
    positions = itertools.cycle(range(models.CACHE_LENGTH))

    def train() -> float:
        assert optimizer
        optimizer.zero_grad()
        loss = forward(*[tensor.to(device) for tensor in workload.batch])
        loss.backward()
        optimizer.step()
        before_read()
        return loss.item()

    @torch.no_grad()
    def infer() -> float:
        if isinstance(model, models.Decoder) and next(positions) == 0:
            model.start()
        result = forward(*[tensor.to(device) for tensor in workload.batch])
        before_read()
        return result.cpu()[0].item() if result.dim() else result.item()

    return train if optimizer else infer


def prepare(name: str, device: str, wrap: Wrap = lambda function: function) -> Step:
    return start(build(name), device, wrap)
