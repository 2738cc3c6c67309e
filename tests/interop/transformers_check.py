"""Loads models with transformers.

usage: transformers_check.py make-qwen FOLDER   writes a small random Qwen3 MoE
       transformers_check.py compare A B        prints the relative distance of their logits
       transformers_check.py logits A FILE      fails unless A gives FILE's logits in f32
       transformers_check.py logits A FILE B    the same with A's experts in FP8, and the adapter B
"""

import sys

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM


def make_qwen(folder: str) -> None:
    torch.manual_seed(0)
    # Every token takes every expert, so that rounding cannot change the routing.
    config = Qwen3MoeConfig(
        vocab_size=512,
        hidden_size=256,
        moe_intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=4,
    )
    model = Qwen3MoeForCausalLM(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if ".experts." in name:
                # Blocks of different sizes, so that a scale in the wrong place shows.
                weight *= torch.linspace(0.5, 2, weight.shape[-1])
                weight *= torch.linspace(2, 0.5, weight.shape[-2])[:, None]
    model.to(torch.bfloat16).save_pretrained(folder)


def through_fp8(stack: torch.Tensor) -> torch.Tensor:
    """Rounds `[E, rows, cols]` to e4m3 in blocks of 128x128, with powers of two as scales."""
    experts, rows, cols = stack.shape
    blocks = stack.reshape(experts, rows // 128, 128, cols // 128, 128)
    scales = (blocks.abs().amax((2, 4), keepdim=True) / 448).log2().ceil().exp2()
    rounded = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return rounded.reshape(stack.shape)


def logits(
    folder: str,
    tokens: torch.Tensor,
    dtype: torch.dtype = torch.bfloat16,
    adapter: str | None = None,
) -> torch.Tensor:
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    if any(info.values()):
        sys.exit(f"{folder} does not fit its model: {info}")
    with torch.no_grad():
        if adapter:
            for weight in model.parameters():
                if weight.dim() == 3:
                    weight.copy_(through_fp8(weight))
            model = PeftModel.from_pretrained(model, adapter)
        return model(tokens).logits.double()


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a - b).norm() / a.norm())


def main() -> None:
    match sys.argv[1:]:
        case ["make-qwen", folder]:
            make_qwen(folder)
        case ["compare", first, second]:
            tokens = torch.arange(7, 500, 31)[None]
            print(distance(logits(first, tokens), logits(second, tokens)))
        case ["logits", folder, file, *adapter]:
            ours = load_file(file)
            theirs = logits(folder, ours["tokens"].long(), torch.float32, *adapter)
            found = distance(theirs, ours["logits"])
            print(f"the logits differ from those of transformers by {found:.1e}")
            sys.exit(not found < 1e-4)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
