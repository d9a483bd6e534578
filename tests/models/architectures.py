"""Small models of many architectures, each with a batch for it."""

from functools import partial

import torch
import torch.nn.functional as F
import transformers
from scipy.optimize import linear_sum_assignment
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


def speech(rows=2, length=200):
    mask = torch.arange(length) < torch.randint(length * 3 // 4, length + 1, (rows, 1))
    labels = torch.randint(1, 8, (rows, 3)).masked_fill(torch.rand(rows, 3) < 0.3, -100)
    return {
        "input_values": torch.randn(rows, length),
        "attention_mask": mask.long(),
        "labels": labels,
    }


def wav2vec2(**settings):
    sizes = {"conv_dim": (8, 8), "conv_stride": (4, 3), "conv_kernel": (6, 3), "vocab_size": 8}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return from_config(
        "CTC",
        "wav2vec2",
        **LAYERS,
        **sizes,
        intermediate_size=24,
        ctc_loss_reduction="mean",
        **settings,
    )


def llava():
    vision = {**LAYERS, "intermediate_size": 24, "image_size": 8, "patch_size": 4}
    parts = {"vision_config": {"model_type": "clip_vision_model", **vision}}
    parts["text_config"] = {"model_type": "llama", **DECODER}
    return from_config("ImageTextToText", "llava", **parts, image_token_index=2, image_seq_length=4)


def text_with_images(rows=2, length=8):
    batch = text(50, rows=rows, length=length + 4)
    batch["input_ids"][:, 1:5] = 2
    return batch | {"pixel_values": torch.randn(rows, 3, 8, 8)}


def long_text(rows=2, length=8):
    batch = text(50, "classes", rows, length + 6)
    is_global = (torch.rand(rows, length + 6) < 0.15) & batch["attention_mask"].bool()
    return batch | {"global_attention_mask": is_global.long().index_fill(1, torch.tensor(0), 1)}


class Detector(nn.Module):
    """As in DETR, the host matches predictions to objects before the loss is taken."""

    def __init__(self):
        super().__init__()
        self.backbone, self.queries = nn.Conv2d(3, 8, 4, stride=4), nn.Embedding(5, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.classes, self.boxes = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, pixel_values, labels):
        features = self.backbone(pixel_values).flatten(2).transpose(1, 2)
        queries = self.queries.weight.expand(len(features), -1, -1)
        found = queries + self.attention(queries, features, features)[0]
        logits, boxes = self.classes(found), self.boxes(found).sigmoid()
        classes, errors = torch.full(logits.shape[:2], 3), []
        for i, wanted in enumerate(labels):
            cost = torch.cdist(boxes[i], wanted["boxes"], p=1)
            cost = cost - logits[i].softmax(1)[:, wanted["class_labels"]]
            ours, theirs = map(torch.as_tensor, linear_sum_assignment(cost.detach().cpu()))
            classes[i, ours] = wanted["class_labels"][theirs]
            errors.append((boxes[i, ours] - wanted["boxes"][theirs]).abs())
        return {"loss": F.cross_entropy(logits.mT, classes) + torch.cat(errors).mean()}


def boxes(rows=2, length=8):
    def objects(count):
        corners = torch.rand(count, 4) * torch.tensor([0.4, 0.4, 0.3, 0.3]) + 0.2
        return {"class_labels": torch.randint(3, (count,)), "boxes": corners}

    labels = [objects(int(torch.randint(1, 4, ()))) for _ in range(rows)]
    return {"pixel_values": torch.randn(rows, 3, 2 * length, 16), "labels": labels}


READING = {
    "wav2vec2": (
        lambda: wav2vec2(mask_time_prob=0),
        lambda rows=2, length=8: speech(rows, 120 + 9 * length),
    ),
    "deberta-v2": (
        lambda: from_config(
            "SequenceClassification",
            "deberta-v2",
            **TEXT,
            pooler_hidden_size=16,
            relative_attention=True,
            position_buckets=4,
            pos_att_type=["p2c", "c2p"],
        ),
        partial(text, 50, "classes"),
    ),
    "llava": (llava, text_with_images),
    "longformer": (
        lambda: from_config(
            "SequenceClassification",
            "longformer",
            **TEXT | {"num_hidden_layers": 1},
            attention_window=4,
        ),
        long_text,
    ),
    "llama 4": (
        lambda: from_config(
            "CausalLM",
            "llama4_text",
            **DECODER,
            head_dim=4,
            intermediate_size_mlp=24,
            num_local_experts=2,
            attention_chunk_size=4,
        ),
        partial(text, 50),
    ),
    "bart": (
        lambda: from_config(
            "Seq2SeqLM",
            "bart",
            **DECODER,
            decoder_layers=2,
            decoder_attention_heads=4,
            encoder_ffn_dim=24,
            decoder_ffn_dim=24,
        ),
        partial(text, 50),
    ),
    "detector": (Detector, boxes),
}
"""Their Python reads tensors' values, as LayerDrop does even at a rate of 0."""
