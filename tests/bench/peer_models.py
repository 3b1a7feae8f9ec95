"""Models in PyTorch that the benchmarks and the GPU check share. Each returns its loss."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(
        self,
        width: int = 96,
        depth: int = 3,
        heads: int = 3,
        context: int = 128,
        tokens: int = 256,
    ) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.body = nn.Sequential(*(Block(width, heads) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.body(nn.functional.embedding(ids.long(), self.table) + self.positions)
        logits = nn.functional.linear(x, self.table).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels.long().flatten())


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.head_counts = [heads, kv_heads, kv_heads]
        fused = sum(self.head_counts) * self.head_size
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, fused, bias=False))
        self.output = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * hidden, bias=False))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotated(heads: torch.Tensor) -> torch.Tensor:
            first, second = heads.chunk(2, -1)
            swapped = torch.cat([-second, first], -1)
            return heads * cos.to(heads.dtype) + swapped * sin.to(heads.dtype)

        fused = self.qkv(x).unflatten(2, (-1, self.head_size)).transpose(1, 2)
        q, k, v = fused.split(self.head_counts, 1)
        mixed = nn.functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


class TiedHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)

    def forward(self, x: torch.Tensor, table: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = nn.functional.linear(self.norm(x), table).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels.flatten())


class Llama(nn.Module):
    """The defaults are the shape of Llama 3.2 1B."""

    def __init__(
        self,
        width: int = 2048,
        depth: int = 16,
        heads: int = 32,
        kv_heads: int = 8,
        hidden: int = 8192,
        context: int = 8192,
        tokens: int = 128256,
    ) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.ModuleList(
            LlamaBlock(width, heads, kv_heads, hidden) for _ in range(depth)
        )
        self.head = TiedHead(width)
        head_size = width // heads
        rates = 500000 ** -(torch.arange(0, head_size, 2) / head_size)
        angles = torch.outer(torch.arange(context), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = nn.functional.embedding(ids, self.table)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(x, self.table, labels)


def normalised_conv(inputs: int, channels: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, channels, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            normalised_conv(inputs, width, 1),
            nn.ReLU(inplace=True),
            normalised_conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            normalised_conv(width, 4 * width, 1),
        )
        projects = stride > 1 or inputs != 4 * width
        self.shortcut = normalised_conv(inputs, 4 * width, 1, stride) if projects else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels = 64
        self.body = nn.Sequential(
            normalised_conv(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        )
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                self.body.append(
                    Bottleneck(channels, 64 << stage, 2 if stage > 0 and block == 0 else 1)
                )
                channels = 256 << stage
        self.head = nn.Linear(channels, 1000)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        features = self.body(images.permute(0, 3, 1, 2) / 255).mean((2, 3))
        return nn.functional.cross_entropy(self.head(features), labels, label_smoothing=0.1)
