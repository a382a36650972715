"""Trains the LoRA adapter that `bench.protection.fine_tunes` traces: SmolLM2 learns to write Python's manual.

python -m bench.protection.lora FOLDER      # needs peft; about a minute on one core
"""

import sys
from importlib import import_module
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTH, _HELD_OUT, _STEPS = 64, 8, 40


def passages() -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of tokens to train on, and others to measure on."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(BASE)("".join(topics.values()), verbose=False).input_ids)
    rows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[_HELD_OUT:], rows[:_HELD_OUT]


def main(folder: str) -> None:
    peft = import_module("peft")  # it is no dependency of the project
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimiser = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 2e-3)
    for step, batch in enumerate(passages()[0].split(2)[:_STEPS]):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        print(f"step {step + 1} of {_STEPS}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1])
