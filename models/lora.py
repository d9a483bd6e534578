"""Fine-tunes distilgpt2 with LoRA until it can recite a few facts. Needs transformers and peft."""

from __future__ import annotations

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilegrad

BASE = "distilbert/distilgpt2"
FACTS = {
    "tilegrad compiles a whole training step into": " one ONNX graph.",
    "tilegrad runs that graph on": " onnxruntime.",
    "After each step, the host model shows": " the current weights.",
    "With LoRA, the frozen weights get": " no gradient at all.",
}


def fine_tune(steps: int = 150) -> dict[str, str]:
    """Returns how the tuned model goes on from the start of each fact."""
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model: Any = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters).train()

    texts = [start + end + tokenizer.eos_token for start, end in FACTS.items()]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    step = tilegrad.trainingModel(model, optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3))
    for _ in track(range(steps), description="fine-tuning"):
        step(**batch, labels=labels)

    # The plain model has the tuned adapters, so everything else in peft works as usual.
    def continuation(start: str) -> str:
        prompt = tokenizer(start, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.pad_token_id)
        return str(
            tokenizer.decode(tokens[0, prompt.input_ids.numel() :], skip_special_tokens=True)
        )

    model.eval()
    return {start: continuation(start) for start in FACTS}


if __name__ == "__main__":
    for start, end in fine_tune().items():
        print(f"{start} ...{end}")
