"""Plain PyTorch that names no back end. Each model's forward gives what a step then reads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CHAINED_ADDS = 1000
CHAIN_LINKS = 3
CACHE_LENGTH = 256
CHOSEN_EXPERTS = 2


class Adds(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Buffer(torch.randn(16))
        self.increment = nn.Buffer(torch.rand(16))

    def forward(self) -> Tensor:
        x: Tensor = self.first
        y = self.increment
        for _ in range(CHAINED_ADDS):
            x = x + y
        return x


class Chain(nn.Module):
    """Elementwise ops on tensors that no cache holds. Each step goes on from the last."""

    def __init__(self, size: int, repeats: int) -> None:
        super().__init__()
        # The host would take longer to draw gigabytes of random numbers than the run lasts.
        self.x = nn.Buffer(torch.randn(size, size).repeat(repeats, 1))
        self.y = nn.Buffer(torch.randn(size, size).repeat(repeats, 1))

    def forward(self) -> Tensor:
        x: Tensor = self.x
        for _ in range(CHAIN_LINKS):
            x = torch.tanh(0.5 * x + self.y) * self.y - 0.25 * torch.relu(x)
        self.x.copy_(x)
        return self.x[0, :16].sum()


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(inputs), targets)


def heads_for(width: int) -> int:
    return max(4, width // 64)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool = True) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        mixed: Tensor = x + self.mlp(x)
        return mixed


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.tokens(ids) + self.positions))
        return logits.flatten(0, 1)


class VisionTransformer(nn.Module):
    PATCH = 8

    def __init__(self, side: int, width: int, layers: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, self.PATCH, self.PATCH)
        self.summary = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn((side // self.PATCH) ** 2 + 1, width))
        blocks = (Block(width, heads_for(width), is_causal=False) for _ in range(layers))
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.summary.expand(len(images), -1, -1), patches], 1)
        logits: Tensor = self.head(self.blocks(tokens + self.positions)[:, 0])
        return logits


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.tokens(ids))[0])
        return logits.flatten(0, 1)


def normalized(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def pooled_head(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


class SmallCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = ((3, 16), (16, 16), (16, 32), (32, 32))
        self.stages = nn.ModuleList(normalized(*pair) for pair in widths)
        self.head = pooled_head(32)

    def forward(self, x: Tensor) -> Tensor:
        for index, stage in enumerate(self.stages):
            x = torch.relu(stage(functional.max_pool2d(x, 2) if index == 2 else x))
        logits: Tensor = self.head(x)
        return logits


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normalized(inputs, outputs, stride=stride)
        self.second = normalized(outputs, outputs)
        self.shortcut = normalized(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x).relu_())
        y += self.shortcut(x)
        return torch.relu_(y)


class ResNet18(nn.Module):
    WIDTHS = (64, 64, 64, 128, 128, 256, 256, 512, 512)

    def __init__(self) -> None:
        super().__init__()
        self.stem = normalized(3, 64, 7, 2)
        self.blocks = nn.Sequential(*map(Residual, self.WIDTHS, self.WIDTHS[1:]))
        self.head = pooled_head(512)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.stem(x).relu_(), 3, 2, 1)
        logits: Tensor = self.head(self.blocks(x))
        return logits


class InvertedResidual(nn.Module):
    EXPANSION = 4

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        wide = self.EXPANSION * inputs
        self.expand = normalized(inputs, wide, 1)
        self.mix = normalized(wide, wide, size, 1 if inputs == outputs else 2, groups=wide)
        self.project = normalized(wide, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.project(functional.relu6(self.mix(functional.relu6(self.expand(x)))))
        return x + y if x.shape == y.shape else y


class DepthwiseNetwork(nn.Module):
    WIDTHS = (16, 16, 24, 24, 48, 48, 96, 96)
    WINDOWS = (3, 3, 3, 5, 5, 3, 3)

    def __init__(self) -> None:
        super().__init__()
        self.stem = normalized(3, 16, 3, 2)
        blocks = map(InvertedResidual, self.WIDTHS, self.WIDTHS[1:], self.WINDOWS)
        self.blocks = nn.Sequential(*blocks)
        self.head = pooled_head(96)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(functional.relu6(self.stem(x))))
        return logits


class UNet(nn.Module):
    """Predicts the noise in an image, as a diffusion model does."""

    WIDTHS = (32, 64, 128)
    GROUPS = 8

    def __init__(self) -> None:
        super().__init__()
        narrow, wide = self.WIDTHS[-2::-1], self.WIDTHS[:0:-1]
        self.down = nn.ModuleList(map(self.stage, (3, *self.WIDTHS), self.WIDTHS))
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose2d(*pair, 2, 2) for pair in zip(wide, narrow, strict=True)
        )
        self.up = nn.ModuleList(map(self.stage, wide, narrow))
        self.head = nn.Conv2d(self.WIDTHS[0], 3, 1)

    def stage(self, inputs: int, outputs: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for width in (inputs, outputs):
            convolution = nn.Conv2d(width, outputs, 3, padding=1)
            layers += [convolution, nn.GroupNorm(self.GROUPS, outputs), nn.SiLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        skipped: list[Tensor] = []
        for stage in self.down:
            x = stage(functional.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for enlarge, stage, skip in zip(self.enlarge, self.up, skipped[-2::-1], strict=True):
            x = stage(torch.cat([enlarge(x), skip], 1))
        return functional.mse_loss(self.head(x), noise)


def transformers() -> Any:
    import transformers  # slow, and most workloads do without it

    return transformers


class LanguageModel(nn.Module):
    def __init__(self, family: str, **settings: Any) -> None:
        super().__init__()
        config = transformers().AutoConfig.for_model(family, **settings)
        self.llama = transformers().AutoModelForCausalLM.from_config(config)

    def forward(self, ids: Tensor) -> Tensor:
        loss: Tensor = self.llama(ids, labels=ids, use_cache=False).loss
        return loss


class Encoder(nn.Module):
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        config = transformers().BertConfig(**settings)
        self.bert = transformers().BertModel(config, add_pooling_layer=False).eval()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.bert(ids, attention_mask=mask).last_hidden_state
        return states[..., :16].square().mean()


class Decoder(nn.Module):
    """One greedy token a step, with a static cache, so that no peer compiles for each length."""

    def __init__(self, batch: int, **settings: Any) -> None:
        super().__init__()
        config = transformers().LlamaConfig(**settings)
        self.llama = transformers().LlamaForCausalLM(config).eval()
        self.cache = transformers().StaticCache(config, max_cache_len=CACHE_LENGTH)
        self.token = nn.Buffer(torch.arange(1, batch + 1).unsqueeze(1))

    def start(self) -> None:
        """Outside forward, so that a compiled step has one graph."""
        config = self.llama.config
        sizes = (len(self.token), config.num_key_value_heads, config.head_dim)
        self.cache.early_initialization(*sizes, self.llama.dtype, self.token.device)
        self.cache.reset()

    def forward(self) -> Tensor:
        logits: Tensor = self.llama(self.token, past_key_values=self.cache).logits
        self.token.copy_(logits.argmax(-1))
        return logits.flatten().amax(0)
