"""Times transformers' Qwen3-MoE block for the layer's cases.

usage: block_peer.py DEVICE THREADS

Each line that it reads is JSON with a `case`, its `sizes` and a list of `tokens`. It answers with a
list: for each number of tokens, the seconds of the fastest implementation of the experts. A case
`gemm DTYPE` gives those of one square GEMM.
"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# batched_mm copies an expert for each slot.
MOST_BATCHED_BYTES = 2 << 30


def seconds(
    device: str, work: Callable[[], object], best: float = float("inf")
) -> float:
    """The median over 0.3 seconds, unless the first run is long or far behind `best`."""

    def once() -> float:
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first = once()
    if first > 4 and (device == "cpu" or first > 3 * best):
        return first
    second = once()
    return statistics.median(
        [second] + [once() for _ in range(min(int(0.3 / second), 500))]
    )


def seed(weight: torch.Tensor) -> None:
    """Repeats a pattern, since drawing gigabytes would take longer than the cases."""
    flat = weight.detach().view(-1)
    pattern = torch.randn(1_000_003, device=flat.device) / weight.shape[-1] ** 0.5
    for part in flat.split(len(pattern)):
        part.copy_(pattern[: len(part)])


def time_block(
    device: str, work: str, dtype: torch.dtype, sizes: list[int], all_tokens: list[int]
) -> list[float | None]:
    hidden, inner, experts, topk, rank = sizes
    config = Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=inner,
        num_experts=experts,
        num_experts_per_tok=topk,
        norm_topk_prob=True,
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config).to(dtype)
    block.to_empty(device=device)
    for weight in block.parameters():
        seed(weight)
    block.experts.requires_grad_(work == "train")
    if work == "lora":
        try:
            from peft import LoraConfig, inject_adapter_in_model
        except ImportError:
            return [None] * len(all_tokens)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        inject_adapter_in_model(LoraConfig(r=rank, target_parameters=targets), block)
        block.gate.requires_grad_(True)

    def step(x: torch.Tensor) -> None:
        with torch.set_grad_enabled(work != "forward"):
            out = block(x)
        if work != "forward":
            block.zero_grad()
            out.backward(x.detach())

    results: list[float | None] = []
    ways = ["grouped_mm", "eager", "batched_mm"]
    for tokens in all_tokens:
        x = torch.randn(
            1, tokens, hidden, device=device, dtype=dtype, requires_grad=True
        )
        if tokens * topk * 3 * hidden * inner * dtype.itemsize > MOST_BATCHED_BYTES:
            ways = [way for way in ways if way != "batched_mm"]
        # For each chosen expert, eager's backward pass makes a gradient as large as all experts.
        if work in ("train", "lora") and experts * inner * hidden > 1 << 26:
            ways = [way for way in ways if way != "eager"]
        best = float("inf")
        for way in ways:
            config._experts_implementation = way
            best = min(best, seconds(device, partial(step, x), best))
        results.append(best)
    return results


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    device = sys.argv[1]
    torch.set_num_threads(int(sys.argv[2]))
    for request in map(json.loads, sys.stdin):
        work, name = request["case"].split()
        answer: list[float | None]
        if work == "gemm":
            x = torch.randn(request["sizes"] * 2, device=device, dtype=TYPES[name])
            answer = [seconds(device, partial(torch.mm, x, x.T))]
        else:
            answer = time_block(
                device, work, TYPES[name], request["sizes"], request["tokens"]
            )
        gc.collect()
        torch.cuda.empty_cache()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
