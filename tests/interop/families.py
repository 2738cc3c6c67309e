"""Compares `moe_layer` with transformers on random models of other sizes and options.

usage: families.py MOE_LAYER [FAMILY...]

Each model starts from the configuration of a golden family. Its last block runs forward and
backward in f32, on one rank and on three, and every tensor must agree within 1e-5.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

GOLDEN = Path(__file__).parents[1] / "data/families"
SIZES = {
    "intermediate_size": 20,
    "moe_intermediate_size": 12,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "moe_num_experts": 8,
    "num_experts_per_tok": 3,
    "top_k_experts": 3,
    "moe_k": 3,
    "moe_topk": 3,
}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
VARIANTS = [
    ("deepseek_v2", {**GROUPS, "topk_method": "group_limited_greedy"}),
    ("deepseek_v2", {"n_shared_experts": 3, "norm_topk_prob": True}),
    ("deepseek_v3", {**GROUPS, "norm_topk_prob": False, "n_shared_experts": 2}),
    ("deepseek_v4", {"swiglu_limit": 0.5, "scoring_func": "sigmoid"}),
    ("deepseek_v4", {"mlp_layer_types": ["hash_moe"]}),
    ("ernie4_5_moe", {"moe_num_shared_experts": 0, "moe_norm_min": 0.7}),
    ("gemma4", {"rms_norm_eps": 0.1}),
    ("gemma4", {"hidden_activation": "silu", "moe_intermediate_size": 8}),
    ("glm4_moe", GROUPS),
    ("gpt_oss", {"swiglu_limit": 0.8, "swiglu_alpha": 1.2}),
    ("gpt_oss", {"intermediate_size": 8}),
    ("gpt_oss", {"intermediate_size": 16}),
    ("granitemoe", {"hidden_act": "gelu_pytorch_tanh"}),
    ("granitemoeshared", {"shared_intermediate_size": 0}),
    ("granitemoeshared", {"shared_intermediate_size": 10}),
    ("hunyuan_v1_moe", {}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    ("lfm2_moe", {"routed_scaling_factor": 2.0}),
    ("llama4", {}),
    ("llama4", {"intermediate_size": 8}),
    ("minimax_m2", {}),
    ("mixtral", {"hidden_act": "relu2"}),
    ("nemotron_h", {**GROUPS, "moe_latent_size": 10}),
    ("nemotron_h", {"mlp_hidden_act": "silu", "norm_topk_prob": False}),
    ("olmoe", {"hidden_act": "quick_gelu"}),
    ("olmoe", {"norm_topk_prob": True}),
    ("qwen2_moe", {"norm_topk_prob": True, "shared_expert_intermediate_size": 14}),
    ("qwen3_5_moe", {}),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("qwen3_next", {"norm_topk_prob": False}),
    ("qwen3_vl_moe", {}),
    ("qwen3_vl_moe", {"moe_intermediate_size": 8}),
    ("qwen3_vl_moe", {"moe_intermediate_size": 16}),
]


def build(family, options, folder):
    settings = json.loads((GOLDEN / family / "model/config.json").read_text())
    text = settings.get("text_config", settings)
    text.update({key: size for key, size in SIZES.items() if key in text})
    text.update(options)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    # The default, grouped_mm, takes only rows of a multiple of 16 bytes.
    config = transformers.AutoConfig.from_pretrained(
        folder, experts_implementation="eager"
    )
    model = getattr(transformers, settings["architectures"][0])(config).float()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, :3])
            elif tensor.is_floating_point():
                tensor.normal_(0.0, 0.3)
    model.save_pretrained(folder)
    return model.eval()


def run_block(model, x, token_ids):
    modules = dict(model.named_modules())
    name = next(name for name in modules if name.endswith(".experts"))
    block = modules[name.removesuffix(".experts")]
    if hasattr(block, "pre_feedforward_layernorm_2"):
        _, weights, ids = block.router(x[0])
        return block.experts(block.pre_feedforward_layernorm_2(x[0]), ids, weights)
    is_hashed = hasattr(getattr(block, "gate", None), "tid2eid")
    y = block(x, input_ids=token_ids) if is_hashed else block(x)
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape[1:])
    shared = getattr(modules[name.rsplit(".", 2)[0]], "shared_mlp", None)
    return y + shared(x[0]) if shared else y


def expected_tensors(model, folder):
    x = torch.randn(1, 61, 16, requires_grad=True)
    token_ids = torch.randint(model.config.get_text_config().vocab_size, (1, 61))
    dout = torch.randn(61, 16)
    y = run_block(model, x, token_ids)
    y.backward(dout)
    inputs = {"input": x[0].detach(), "grad_output": dout, "input_ids": token_ids[0]}
    save_file(inputs, folder / "input.safetensors")

    # Saving the gradients as weights gives them the stored keys and layouts.
    with torch.no_grad():
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        for name, tensor in model.state_dict().items():
            if gradients.get(name) is not None:
                tensor.copy_(gradients[name])
            elif tensor.is_floating_point():
                tensor.fill_(torch.nan)
    model.save_pretrained(folder / "gradients")
    stored = load_file(folder / "gradients/model.safetensors")
    return {"output": y.detach(), "grad_input": x.grad[0]} | {
        f"grad.{key}": value
        for key, value in stored.items()
        if value.is_floating_point() and not value.isnan().any()
    }


def check(program, family, options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = expected_tensors(build(family, options, folder / "model"), folder)
        worst = 0.0
        for ranks in ["1", "3"]:
            flags = f"--layer 0 --precision f32 --device cpu --ep {ranks}".split()
            paths = ["--model", folder / "model", "--output", folder / "output"]
            paths += ["--input", folder / "input.safetensors"]
            run = subprocess.run(
                [program, *flags, *paths], capture_output=True, text=True, check=False
            )
            if run.returncode:
                return run.stderr.strip()
            found = load_file(folder / "output")
            keys = {key for key in found if key.startswith("grad.")}
            if odd := (keys | {"output", "grad_input"}) ^ expected.keys():
                return f"only one side has {sorted(odd)}"
            for key, value in expected.items():
                if found[key].shape != value.shape:
                    return f"{key} has shape {found[key].shape}, not {value.shape}"
                error = float((found[key] - value).norm() / (value.norm() + 1e-30))
                if not error <= 1e-5:
                    return f"{key} is off by {error:.1e}"
                worst = max(worst, error)
        return worst


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    variants = [row for row in VARIANTS if row[0] in (sys.argv[2:] or row[:1])]
    failures = 0
    for seed, (family, options) in enumerate(variants):
        torch.manual_seed(seed)
        result = check(sys.argv[1], family, options)
        failures += isinstance(result, str)
        verdict = f"FAILED: {result}" if isinstance(result, str) else f"{result:.1e}"
        print(f"{family} {options}: {verdict}", flush=True)
    sys.exit(failures > 0 or not variants)


if __name__ == "__main__":
    main()
