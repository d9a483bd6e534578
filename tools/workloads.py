"""The training workloads that `benchmark.py` times.

Each model returns its loss. Nothing here imports tilegrad, so every peer runs the same code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


class Classifier(nn.Module):
    def __init__(self, body: nn.Module, bfloat16: bool = False) -> None:
        super().__init__()
        self.body, self.autocasts = body, bfloat16

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocasts):
            result = self.body(x)
        logits = getattr(result, "logits", result).float()
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def perceptron(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def convnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10),
    )  # fmt: skip


def conv_norm(fan_in: int, fan_out: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(fan_in, fan_out, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(fan_out))


class Residual(nn.Module):
    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        stride = fan_out // fan_in
        self.first = conv_norm(fan_in, fan_out, 3, stride)
        self.second = conv_norm(fan_out, fan_out, 3, 1)
        self.skip = conv_norm(fan_in, fan_out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = [Residual(a, b) for a, b in pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(conv_norm(3, 16, 3, 1), nn.ReLU(), *blocks, *head)


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)))), self.dropout)


class Decoder(nn.Module):
    def __init__(self, dropout: float, vocabulary: int = 2048, width: int = 192) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(128, width))
        self.layers = nn.Sequential(*(DecoderLayer(width, 6, dropout) for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.norm(self.layers(self.tokens(ids) + self.positions)))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(5000, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, 4)

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.lstm(self.tokens(ids))[0][:, -1])


class LongAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.head = nn.Linear(128, 384), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(mixed.transpose(1, 2).flatten(2).mean(1))


def library(task: str, architecture: str, **settings: Any) -> Any:
    """One of Hugging Face's, with random weights."""
    import transformers

    config = transformers.AutoConfig.for_model(architecture, num_labels=10, **settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def distilbert() -> Any:
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    return library("SequenceClassification", "distilbert", **rates)


def llama_with_adapters() -> Any:
    """SmolLM2-135M's layers, eight of its thirty."""
    import peft

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    counts = {"num_hidden_layers": 8, "num_attention_heads": 9, "num_key_value_heads": 3}
    base = library("CausalLM", "llama", use_cache=False, **sizes, **counts)
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))


def vision(architecture: str, **settings: Any) -> Callable[[], nn.Module]:
    return partial(library, "ImageClassification", architecture, **settings)


@dataclass(frozen=True)
class Workload:
    body: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    optimizer: Callable[..., torch.optim.Optimizer]

    def model(self, bfloat16: bool = False) -> nn.Module:
        torch.manual_seed(0)
        return Classifier(self.body(), bfloat16)


def features(*shape: int) -> Callable[[], Batch]:
    return lambda: (torch.randn(shape), torch.randint(10, shape[:1]))


def tokens(vocabulary: int, *shape: int, classes: int = 0) -> Callable[[], Batch]:
    """With `classes`, a row has one label, and otherwise one for each token."""
    labels = (classes, shape[:1]) if classes else (vocabulary, shape)
    return lambda: (torch.randint(vocabulary, shape), torch.randint(*labels))


def momentum(parameters: Iterable[Tensor], **extra: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, **extra)


def adamw(parameters: Iterable[Tensor], **extra: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-3, **extra)


def fine_tuning(parameters: Iterable[Tensor], **extra: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in parameters if p.requires_grad], lr=2e-5, **extra)


SMALL = {
    "tiny": Workload(lambda: perceptron(64, 64, 10), features(16, 64), momentum),
    "mlp": Workload(lambda: perceptron(784, 512, 256, 10), features(64, 784), adamw),
    "cnn": Workload(convnet, features(64, 1, 28, 28), adamw),
    "resnet20": Workload(resnet20, features(32, 3, 32, 32), momentum),
    "gpt": Workload(lambda: Decoder(0.1), tokens(2048, 8, 128), adamw),
    "lstm": Workload(Recurrent, tokens(5000, 32, 48, classes=4), adamw),
}
VIT = vision("vit", hidden_size=192, num_attention_heads=3, intermediate_size=768)
RESNET18 = vision("resnet", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
CONVNEXT = vision("convnext", depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320])
REAL = {
    "distilbert": Workload(distilbert, tokens(30522, 8, 64, classes=10), fine_tuning),
    "llama-lora": Workload(llama_with_adapters, tokens(49152, 2, 128), fine_tuning),
    "vit": Workload(VIT, features(4, 3, 224, 224), fine_tuning),
    "resnet18": Workload(RESNET18, features(8, 3, 160, 160), fine_tuning),
    "convnext": Workload(CONVNEXT, features(8, 3, 160, 160), fine_tuning),
    "gpt-plain": Workload(lambda: Decoder(0.0), tokens(2048, 8, 128), adamw),
    "long-attention": Workload(LongAttention, features(1, 8192, 128), momentum),
}
"""These have no dropout, which PyTorch does slowly on a CPU. They are timed in bfloat16 too."""
WORKLOADS = SMALL | REAL
