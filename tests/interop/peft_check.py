"""Checks that PEFT loads adapters, and gives the logits of their merged models.

usage: peft_check.py FOLDER

Each subfolder has `model`, `adapter` and `merged`. It prints a line for each.
"""

import sys
from pathlib import Path

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

TOLERANCE = 1e-5


def load(folder: Path) -> torch.nn.Module:
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, info = getattr(transformers, name).from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(info.values()):
        sys.exit(f"{folder} does not fit its model: {info}")
    return model


def logits(model: torch.nn.Module) -> torch.Tensor:
    tokens = torch.tensor([[1, 3, 2, 4, 7, 6, 5, 3], [6, 7, 1, 5, 2, 2, 4, 3]])
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False).logits.double()


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a - b).norm() / b.norm())


def check(case: Path) -> bool:
    base = load(case / "model")
    before = logits(base)
    adapted = PeftModel.from_pretrained(base, case / "adapter")
    stored = load_file(case / "adapter" / "adapter_model.safetensors")
    held = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if stored.keys() != held.keys():
        print(f"{case.name}: PEFT has {sorted(held)}, the file {sorted(stored)}")
        return False
    merged = logits(load(case / "merged"))
    error = distance(logits(adapted), merged)
    effect = distance(before, merged)
    print(f"{case.name}: off by {error:.1e}, where the adapter changes {effect:.1e}")
    return error < TOLERANCE and effect > 100 * TOLERANCE


if __name__ == "__main__":
    results = [check(case) for case in sorted(Path(sys.argv[1]).iterdir())]
    sys.exit(0 if results and all(results) else 1)
