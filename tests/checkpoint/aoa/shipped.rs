//! The shipped rules against index formulas.

use anyhow::ensure;
use fused_moe::checkpoint::Rules;

use super::job::{Saved, both_ways, fails};
use super::tensor::{Model, Tensor, concat, distinct, model, stack};
use crate::common::{Outcome, data_file, tests};
use crate::pickle_files::Folder;

tests! {
    no_device:
        experts_are_stacked_with_the_gate_first,
        fp8_scales_are_stacked_with_their_codes,
        gpt_oss_is_transposed_and_no_longer_interleaved,
        every_prefix_is_converted,
        mixtral_passes_the_rest_of_its_module_through,
        another_model_is_refused,
        an_incomplete_model_must_be_allowed,
        the_wrong_direction_is_an_error_with_a_hint;
}

/// The module, the names of gate, up and down in it, and those of the two stacks in the layer.
type Family = (&'static str, [&'static str; 3], [&'static str; 2]);

const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const STACKS: [&str; 2] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
const DEEPSEEK: Family = ("mlp", PROJECTIONS, STACKS);
const MIXTRAL: Family = ("block_sparse_moe", ["w1", "w3", "w2"], STACKS);
const GRANITE: Family = (
    "block_sparse_moe",
    PROJECTIONS,
    ["block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"],
);

/// Replaces a layer's experts by their stacks. `suffix` follows the name of each weight.
fn stack_layer(model: &mut Model, family: Family, layer: usize, experts: usize, suffix: &str) {
    let (module, names, [gate_up_name, down_name]) = family;
    let [gate, up, down] = names.map(|name| {
        let key = |e| format!("model.layers.{layer}.{module}.experts.{e}.{name}.weight{suffix}");
        (0..experts).map(|e| model.remove(&key(e)).unwrap()).collect::<Vec<_>>()
    });
    let dtype = gate[0].dtype;
    let inner = gate[0].shape[0];
    let hidden = gate[0].shape[1];
    let gate_up = Tensor::from_fn(dtype, &[experts, 2 * inner, hidden], |at| {
        (if at[1] < inner { &gate } else { &up })[at[0]].at(&[at[1] % inner, at[2]])
    });
    let down = Tensor::from_fn(dtype, &[experts, hidden, inner], |at| down[at[0]].at(&at[1..]));
    model.insert(format!("model.layers.{layer}.{gate_up_name}{suffix}"), gate_up);
    model.insert(format!("model.layers.{layer}.{down_name}{suffix}"), down);
}

fn experts_are_stacked_with_the_gate_first() -> Outcome {
    let layers = [(1, 12), (10, 2)];
    for (name, family) in [
        ("deepseek-v3", DEEPSEEK),
        ("qwen-moe", DEEPSEEK),
        ("mixtral", MIXTRAL),
        ("granite", GRANITE),
    ] {
        let [router, shared] = distinct(&[2, 2]);
        let router_key = format!("model.layers.1.{}.gate.weight", family.0);
        let mut apart = model([
            (&router_key, &router),
            ("model.layers.1.shared_experts.up_proj.weight", &shared),
        ]);
        for (layer, e) in layers.into_iter().flat_map(|(l, count)| (0..count).map(move |e| (l, e)))
        {
            for (part, shape) in family.1.into_iter().zip([[2, 3], [2, 3], [3, 2]]) {
                let key = format!("model.layers.{layer}.{}.experts.{e}.{part}.weight", family.0);
                apart.insert(key, Tensor::counting(&shape, 6 * apart.len()));
            }
        }
        let mut stacked = apart.clone();
        layers
            .iter()
            .for_each(|&(layer, experts)| stack_layer(&mut stacked, family, layer, experts, ""));
        if name == "mixtral" {
            stacked.remove(&router_key);
            stacked.insert("model.layers.1.mlp.gate.weight".to_owned(), router);
        }
        let rules = Rules::shipped(name)?.strict();
        both_ways(&rules, &apart, &stacked).map_err(|error| error.context(name))?;
        let [gate_up, down] = family.2.map(|stack| format!("model.layers.1.{stack}"));
        Saved::whole(&apart)?
            .load(&rules, &stacked, &[(&gate_up, 0, 4), (&down, 2, 2)])?
            .expect(&stacked)?;
    }
    Ok(())
}

fn fp8_scales_are_stacked_with_their_codes() -> Outcome {
    let fixture = data_file("checkpoints/hf_deepseek_v3_fp8")?;
    let apart = Saved::open(&fixture.join("expected.safetensors"))?.read()?;
    let mut stacked = apart.clone();
    ["", "_scale_inv"].iter().for_each(|suffix| stack_layer(&mut stacked, DEEPSEEK, 1, 4, suffix));
    let published = Saved::open(&fixture.join("ckpt"))?;
    let rules = Rules::shipped("deepseek-v3")?;
    published.gives(&rules, &stacked)?;
    published.converted(&rules)?.0.gives(&rules.reversed(), &apart)
}

fn gpt_oss_is_transposed_and_no_longer_interleaved() -> Outcome {
    let fixture = data_file("checkpoints/hf_gpt_oss_stacked")?;
    let published = Saved::open(&fixture.join("expected.safetensors"))?.read()?;
    let experts = 4;
    let hidden = 16;
    let inner = 12;
    let column = |row: usize| if row < inner { 2 * row } else { 2 * (row - inner) + 1 };
    let ours = |(key, t): (&String, &Tensor)| {
        let (layer, name) = key.split_once(".experts.").unwrap_or_default();
        let (name, tensor) = match name {
            "gate_up_proj" => (
                "gate_then_up.weight",
                t.gather(&[experts, 2 * inner, hidden], |at| vec![at[0], at[2], column(at[1])]),
            ),
            "gate_up_proj_bias" => {
                ("gate_then_up.bias", t.gather(&t.shape, |at| vec![at[0], column(at[1])]))
            }
            "down_proj" => {
                ("down.weight", t.gather(&[experts, hidden, inner], |at| vec![at[0], at[2], at[1]]))
            }
            "down_proj_bias" => ("down.bias", t.clone()),
            _ => return (key.clone(), t.clone()),
        };
        (format!("{layer}.experts.{name}"), tensor)
    };
    let wanted: Model = published.iter().map(ours).collect();
    let rules = Rules::shipped("gpt-oss")?.strict();
    let cuts = [("model.layers.1.mlp.experts.gate_then_up.weight", 1, 3)];
    Saved::open(&fixture.join("ckpt"))?.load(&rules, &wanted, &cuts)?.expect(&wanted)?;
    both_ways(&rules, &published, &wanted)
}

fn the_wrong_direction_is_an_error_with_a_hint() -> Outcome {
    let [w] = distinct(&[2, 2, 2]);
    let unrelated = Saved::whole(&model([("w", &w)]))?;
    for name in Rules::shipped_names() {
        let error = unrelated.convert(&Rules::shipped(name)?).unwrap_err();
        ensure!(!error.to_string().contains("reverse"), "{error}");
        fails::<()>(Err(error), "pattern", &["no statement applies", name])?;
    }
    let granite = Saved::whole(&shaped("model.layers.0.block_sparse_moe.", &GRANITE_STACKS))?;
    fails(granite.convert(&Rules::shipped("granite")?), "pattern", &["the rules: reverse them"])?;
    let gpt_oss = Saved::whole(&shaped("model.layers.0.mlp.", &TRANSPOSED))?;
    fails(gpt_oss.convert(&Rules::shipped("gpt-oss")?.reversed()), "pattern", &["do not reverse"])?;
    gpt_oss.refuses(
        "a.$LAYER_ID -> model.layers.$LAYER_ID.mlp.experts.down_proj",
        "pattern",
        "reverse them",
    )
}

/// Keys and shapes within a module, for two experts with H = 4 and I = 3.
type Shapes<const N: usize> = [(&'static str, &'static [usize]); N];

const ROUTER: Shapes<1> = [("gate.weight", &[2, 4])];
const STACKED: Shapes<2> =
    [("experts.gate_up_proj", &[2, 6, 4]), ("experts.down_proj", &[2, 4, 3])];
const BIASES: Shapes<2> =
    [("experts.gate_up_proj_bias", &[2, 6]), ("experts.down_proj_bias", &[2, 4])];
const TRANSPOSED: Shapes<4> =
    [("experts.gate_up_proj", &[2, 4, 6]), ("experts.down_proj", &[2, 3, 4]), BIASES[0], BIASES[1]];
const GRANITE_STACKS: Shapes<2> =
    [("input_linear.weight", &[2, 6, 4]), ("output_linear.weight", &[2, 4, 3])];
const ONE_EXPERT: Shapes<3> = [
    ("experts.0.gate_proj.weight", &[3, 4]),
    ("experts.0.up_proj.weight", &[3, 4]),
    ("experts.0.down_proj.weight", &[4, 3]),
];

fn shaped(module: &str, shapes: &[(&str, &[usize])]) -> Model {
    let tensor = |(at, (key, shape)): (usize, &(&str, &[usize]))| {
        (format!("{module}{key}"), Tensor::counting(shape, 100 * at + module.len()))
    };
    shapes.iter().enumerate().map(tensor).collect()
}

fn every_prefix_is_converted() -> Outcome {
    let (mut apart, mut stacked) = (Model::new(), Model::new());
    for layer in ["model.language_model.layers.3.", "mtp.layers.0.", "mtp.", ""] {
        let one = shaped(&format!("{layer}mlp."), &ONE_EXPERT);
        let [gate, up, down] = ONE_EXPERT.map(|(key, _)| &one[&format!("{layer}mlp.{key}")]);
        stacked.insert(format!("{layer}{}", STACKS[0]), stack([&concat([gate, up], 0)], 0));
        stacked.insert(format!("{layer}{}", STACKS[1]), stack([down], 0));
        apart.extend(one);
    }
    let rules = Rules::shipped("qwen-moe")?;
    both_ways(&rules, &apart, &stacked)?;
    // Some models publish their main layers stacked, and those for prediction apart.
    for model in [&mut apart, &mut stacked] {
        model.extend(shaped("model.layers.0.mlp.", &STACKED));
    }
    Saved::whole(&apart)?.gives(&rules, &stacked)
}

/// As in MiniMax-M2 and Kimi Linear.
fn mixtral_passes_the_rest_of_its_module_through() -> Outcome {
    let module = "model.layers.0.block_sparse_moe.";
    let mut apart = shaped(
        module,
        &[("e_score_correction_bias", &[1]), ("shared_experts.up_proj.weight", &[2, 2])],
    );
    let mut stacked = apart.clone();
    let [gate, up, down] = distinct(&[2, 2]);
    for (name, matrix) in [("w1", &gate), ("w3", &up), ("w2", &down)] {
        apart.insert(format!("{module}experts.0.{name}.weight"), matrix.clone());
    }
    stacked.insert(format!("model.layers.0.{}", STACKS[0]), stack([&concat([&gate, &up], 0)], 0));
    stacked.insert(format!("model.layers.0.{}", STACKS[1]), stack([&down], 0));
    let router = Tensor::counting(&[1, 2], 50);
    apart.insert(format!("{module}gate.weight"), router.clone());
    stacked.insert("model.layers.0.mlp.gate.weight".to_owned(), router);
    both_ways(&Rules::shipped("mixtral")?, &apart, &stacked)
}

fn another_model_is_refused() -> Outcome {
    let refuses = |rules: Rules, shapes: &[&[(&str, &[usize])]], kind: &str, text: &str| {
        let mut source = shaped("model.layers.0.mlp.", &shapes.concat());
        source.extend(shaped("model.layers.0.", &[("input_layernorm.weight", &[4])]));
        fails(Saved::whole(&source)?.convert(&rules), kind, &[text])
    };
    let gpt_oss = Rules::shipped("gpt-oss")?;
    let qwen = Rules::shipped("qwen-moe")?;
    let mixtral = Rules::shipped("mixtral")?.reversed();
    refuses(gpt_oss.clone(), &[&STACKED], "pattern", "gate_up_proj_bias")?;
    refuses(gpt_oss.clone().allow_skips(), &[&STACKED], "shape", "are not [E, 2I, H]")?;
    refuses(gpt_oss.clone(), &[&STACKED, &BIASES], "shape", "are not [E, 2I, H]")?;
    refuses(mixtral.clone(), &[&ONE_EXPERT, &ROUTER], "pattern", "matches no tensor")?;
    refuses(mixtral.clone().allow_skips(), &[&ONE_EXPERT, &ROUTER], "pattern", "and leave")?;
    let shared = [("shared_expert.up_proj.weight", &[3, 4][..])];
    refuses(mixtral, &[&STACKED, &ROUTER, &shared], "pattern", "shared_expert")?;
    refuses(qwen.clone().reversed(), &[&STACKED, &BIASES], "pattern", "down_proj_bias")?;
    let bias = [("experts.0.up_proj.bias", &[3][..])];
    refuses(qwen.clone(), &[&ONE_EXPERT, &bias], "pattern", "up_proj.bias")?;
    let [gate, up, down] = ONE_EXPERT;
    let as_in_paddle = [(gate.0, down.1), (up.0, down.1), (down.0, up.1)];
    refuses(qwen.clone(), &[&as_in_paddle], "shape", "the layer's width is 4")?;
    let with_router = shaped("mlp.", &[&as_in_paddle[..], &[("gate.weight", &[4, 1])]].concat());
    fails(Saved::whole(&with_router)?.convert(&qwen), "shape", &["the layer's width is 4"])?;

    let folder = Folder::copy_of("hf_gpt_oss_stacked")?;
    folder.edit("config.json", "gpt_oss", "another")?;
    fails(
        Saved::open(folder.path())?.convert(&gpt_oss),
        "pattern",
        &["calls the model \"another\""],
    )
}

fn an_incomplete_model_must_be_allowed() -> Outcome {
    let saved = Saved::whole(&shaped("model.layers.0.mlp.", &STACKED[1..]))?;
    let rules = Rules::shipped("mixtral")?.reversed();
    fails(saved.convert(&rules), "pattern", &["mlp.experts.gate_up_proj", "--allow-skips"])?;
    let found = saved.convert(&rules.allow_skips())?;
    let keys = [0, 1].map(|e| format!("model.layers.0.block_sparse_moe.experts.{e}.w2.weight"));
    ensure!(found.model.keys().eq(&keys), "{found:?}");
    found.warns(&["gate.weight", "gate_up_proj"])
}
