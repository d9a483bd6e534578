"""Small models of many architectures, each with a batch for it."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

WITHOUT_DROPOUT = ("dropout", "pdrop", "drop_path", "layerdrop", "_drop", "jitter")


def without_dropout(config):
    for name, value in config.to_dict().items():
        if any(word in name for word in WITHOUT_DROPOUT) and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def text(vocabulary, labels="tokens", rows=2, length=8):
    ids = torch.randint(3, vocabulary, (rows, length))
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))
    targets = ids.masked_fill(~mask, -100) if labels == "tokens" else torch.randint(2, (rows,))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": targets}


def images(size, rows=4):
    return {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.randint(2, (rows,))}


def from_config(head, kind, **sizes):
    config = without_dropout(transformers.AutoConfig.for_model(kind, **sizes))
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**LAYERS, "vocab_size": 50, "intermediate_size": 24, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}


def with_lora(model, **settings):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 4), self.block(4, 8)])
        self.middle, self.grow = self.block(8, 8), nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up, self.head = (
            nn.ModuleList([self.block(16, 4), self.block(8, 4)]),
            nn.Conv2d(4, 2, 1),
        )

    @staticmethod
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect", bias=False)
        return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.SiLU(inplace=True))

    def forward(self, pixel_values, labels):
        fine = self.down[0](pixel_values)
        coarse = self.down[1](F.max_pool2d(fine, 2))
        y = self.up[0](torch.cat([coarse, self.grow(self.middle(F.avg_pool2d(coarse, 2)))], 1))
        y = self.up[1](torch.cat([fine, F.interpolate(y, scale_factor=2, mode="bilinear")], 1))
        return {"loss": F.cross_entropy(self.head(y), labels)}


class GraphNetwork(nn.Module):
    """Attention over edges, then mean and maximum aggregation."""

    def __init__(self):
        super().__init__()
        self.embed, self.score, self.head = nn.Linear(5, 8), nn.Linear(16, 1), nn.Linear(16, 3)

    def forward(self, nodes, edges, labels):
        (source, target), h = edges, self.embed(nodes)
        weights = F.leaky_relu(self.score(torch.cat([h[source], h[target]], 1))).exp()
        totals = weights.new_zeros(len(h), 1).index_add_(0, target, weights)
        h = F.relu(torch.zeros_like(h).index_add(0, target, h[source] * weights / totals[target]))
        places = target[:, None].expand(-1, 8)
        pooled = [
            torch.zeros_like(h).scatter_reduce(0, places, h[source], how, include_self=False)
            for how in ("mean", "amax")
        ]
        return {"loss": F.cross_entropy(self.head(torch.cat(pooled, 1)), labels)}


SMALL = {
    "distilbert": (
        lambda: from_config("SequenceClassification", "distilbert", **TEXT, hidden_dim=24),
        lambda: text(50, "classes"),
    ),
    "gpt2": (lambda: from_config("CausalLM", "gpt2", **DECODER), lambda: text(50)),
    "llama": (lambda: from_config("CausalLM", "llama", **DECODER), lambda: text(50)),
    "llama with lora": (
        lambda: with_lora(from_config("CausalLM", "llama", **DECODER), task_type="CAUSAL_LM"),
        lambda: text(50),
    ),
    "mixtral": (
        lambda: from_config("CausalLM", "mixtral", **DECODER, num_local_experts=4),
        lambda: text(50),
    ),
    "t5": (
        lambda: from_config("Seq2SeqLM", "t5", **TEXT, d_ff=24, d_kv=4, decoder_start_token_id=0),
        lambda: text(50),
    ),
    "resnet": (
        lambda: from_config(
            "ImageClassification", "resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2]
        ),
        lambda: images(24),
    ),
    "vit": (
        lambda: from_config(
            "ImageClassification",
            "vit",
            **LAYERS,
            intermediate_size=24,
            image_size=16,
            patch_size=4,
        ),
        lambda: images(16),
    ),
    "u-net": (UNet, lambda: {**images(12), "labels": torch.randint(2, (4, 12, 12))}),
    "graph": (
        GraphNetwork,
        lambda: {
            "nodes": torch.randn(9, 5),
            "edges": torch.randint(9, (2, 20)),
            "labels": torch.randint(3, (9,)),
        },
    ),
}
