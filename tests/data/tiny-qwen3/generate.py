"""Writes a tiny Qwen3-MoE with random weights, and what transformers computes with it."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

HERE = Path(__file__).parent


def main() -> None:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=40,
        hidden_size=32,
        moe_intermediate_size=16,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=12,
        num_experts=6,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        router_aux_loss_coef=0.25,
    )
    model = Qwen3MoeForCausalLM(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(1.0 if weight.dim() == 1 else 0.0, 0.2)
    folder = HERE / "model"
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)

    model = Qwen3MoeForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs: list[torch.Tensor] = []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    tokens = torch.randint(config.vocab_size, (2, 9))
    # The second sequence ends in padding, which only the auxiliary loss sees.
    mask = torch.ones_like(tokens)
    mask[1, 6:] = 0
    result = model(tokens, attention_mask=mask, output_router_logits=True)
    loss = config.router_aux_loss_coef * result.aux_loss
    expected = {"tokens": tokens, "padding": (1 - mask).to(torch.uint8)}
    expected["aux_loss"] = loss.detach()
    for at, x in enumerate(inputs):
        (dlogits,) = torch.autograd.grad(
            loss,
            result.router_logits[at],
            retain_graph=True,
        )
        expected[f"input.{at}"] = x.detach().clone()
        if at == len(inputs) - 1:
            # Only the last router's gradient has no part from later layers.
            expected["last_router_grad"] = dlogits.T @ x.detach().flatten(0, 1)
    with torch.no_grad():
        expected["logits"] = model(tokens).logits
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
