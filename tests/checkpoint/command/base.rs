//! `convert --base`.

use std::fs;

use fused_moe::Context;

use super::Desk;
use crate::common::{Outcome, tests};

tests! {
    cpu: a_base_completes_a_fine_tune, other_forms_of_experts_get_their_rules_named,
        new_keys_and_shapes_need_a_flag, a_tied_head_is_no_new_key, no_weight_meets_an_older_master,
        tied_weights_move_together;
}

/// Demands that each tensor of `out` is that of a checkpoint, and that there is no other.
fn expect_origins(desk: &Desk, out: &str, origins: &[(&str, &str)]) -> Outcome {
    let out = desk.open(out)?;
    assert_eq!(out.tensors().len(), origins.len());
    for (key, from) in origins {
        assert_eq!(out.read_bytes(key)?, desk.open(from)?.read_bytes(key)?, "{key}");
    }
    Ok(())
}

fn a_base_completes_a_fine_tune(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("base/model.safetensors", 1, &[("frozen", &[4]), ("tuned", &[2, 2])])?;
    desk.write("base/tokenizer.json", "[]")?;
    desk.model("tune", 2, &[("tuned", &[2, 2])])?;
    desk.expect("convert tune out --base base --to hf", 0, &["took 1 tensors", "replaced 1"])?;
    expect_origins(&desk, "out", &[("frozen", "base"), ("tuned", "tune")])?;
    assert_eq!(fs::read(desk.path("out/tokenizer.json"))?, b"[]");
    desk.model("renamed", 2, &[("model.tuned", &[2, 2])])?;
    let texts = ["would replace nothing", "--rules"];
    desk.expect("convert renamed other --base base --extend-base", 2, &texts).map(drop)
}

fn other_forms_of_experts_get_their_rules_named(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let tensors: [(_, &[_]); _] = [
        ("model.layers.0.mlp.experts.gate_up_proj", &[2, 6, 4]),
        ("model.layers.0.mlp.experts.down_proj", &[2, 4, 3]),
        ("model.norm.weight", &[4]),
    ];
    desk.model("stacked", 1, &tensors)?;
    desk.model("tune", 2, &tensors)?;
    desk.run("convert stacked base --rules qwen-moe --reverse")?;
    for flags in ["", " --extend-base"] {
        let line = format!("convert tune out --base base{flags}");
        desk.expect(&line, 2, &["experts.down_proj\" and 1 more", "`--rules qwen-moe --reverse`"])?;
    }
    desk.expect("convert base out --base tune", 2, &["`--rules qwen-moe`"])?;
    desk.run("convert tune out --base base --rules qwen-moe --reverse")?;
    desk.run("convert tune expected --rules qwen-moe --reverse")?;
    desk.run("diff out expected").map(drop)
}

fn new_keys_and_shapes_need_a_flag(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("base", 1, &[("a", &[2, 3]), ("b", &[2])])?;
    desk.model("more", 2, &[("a", &[2, 3]), ("score", &[2])])?;
    desk.model("turned", 3, &[("a", &[3, 2])])?;
    desk.expect("convert more out --base base", 2, &["no \"score\"", "--rules", "--extend-base"])?;
    desk.expect("convert turned out --base base", 2, &["[3, 2], but [2, 3]", "--extend-base"])?;
    desk.run("convert more one --base base --extend-base")?;
    expect_origins(&desk, "one", &[("a", "more"), ("b", "base"), ("score", "more")])?;
    desk.run("convert turned two --base base --extend-base")?;
    expect_origins(&desk, "two", &[("a", "turned"), ("b", "base")])
}

fn a_tied_head_is_no_new_key(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let embed = "model.embed_tokens.weight";
    let head = "lm_head.weight";
    desk.model("base/model.safetensors", 1, &[(embed, &[2, 3]), ("norm", &[3])])?;
    desk.model("both", 2, &[(embed, &[2, 3]), (head, &[2, 3])])?;
    desk.model("head", 2, &[(head, &[2, 3]), ("norm", &[3])])?;
    desk.run("convert both out --base base")?;
    desk.expect("convert head other --base base", 2, &[head])?;
    desk.write("base/config.json", r#"{"tie_word_embeddings": false}"#)?;
    desk.expect("convert both other --base base", 2, &[head]).map(drop)
}

fn tied_weights_move_together(_: &Context) -> Outcome {
    let embed = "model.language_model.embed_tokens.weight";
    let head = "lm_head.weight";
    let desk = Desk::new()?;
    desk.model("one/model.safetensors", 1, &[(embed, &[2, 3]), ("norm", &[3])])?;
    desk.write("one/config.json", r#"{"text_config": {"tie_word_embeddings": true}}"#)?;
    desk.write("copy", format!("{embed} -> {head}\n{embed} -> {embed}"))?;
    desk.run("convert one two --rules copy --to hf")?;
    desk.model("embed", 2, &[(embed, &[2, 3])])?;
    desk.model("head", 2, &[(head, &[2, 3])])?;
    desk.model("apart/model.safetensors", 2, &[(embed, &[2, 3]), (head, &[2, 3])])?;
    desk.run("convert embed tied --rules copy")?;
    let rule = format!("{head} -> {embed}");
    desk.write("back", &rule)?;
    let tuned = desk.open("embed")?.read_bytes(embed)?;
    for base in ["one", "two"] {
        for source in ["head", "apart"] {
            desk.expect(&format!("convert {source} out --base {base} --extend-base"), 2, &[&rule])?;
        }
        for source in ["embed", "tied", "head --rules back"] {
            desk.run(&format!("convert {source} good --base {base} --force"))?;
            let out = desk.open("good")?;
            assert_eq!(out.read_bytes(embed)?, tuned);
            if base == "two" {
                assert_eq!(out.read_bytes(head)?, tuned);
            }
        }
    }
    desk.write("apart/config.json", r#"{"tie_word_embeddings": false}"#)?;
    desk.run("convert apart out --base one").map(drop)
}

fn no_weight_meets_an_older_master(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("base", 1, &[("a", &[2]), ("a.w_0", &[2]), ("b", &[2]), ("b.w_0", &[2])])?;
    desk.model("weight", 2, &[("a", &[2]), ("a.ema_0", &[2]), ("optimizer_steps", &[1])])?;
    desk.run("convert weight one --base base")?;
    let own = ["a", "a.ema_0", "optimizer_steps"].map(|key| (key, "weight"));
    expect_origins(&desk, "one", &[&own[..], &[("b", "base"), ("b.w_0", "base")]].concat())?;
    desk.run("convert weight two --base base --weights-only")?;
    expect_origins(&desk, "two", &[("a", "weight"), ("b", "base")])?;

    desk.model("master", 3, &[("a.w_0", &[2])])?;
    for (out, flags) in [("three", ""), ("four", " --weights-only")] {
        desk.run(&format!("convert master {out} --base base{flags}"))?;
        assert_eq!(desk.open(out)?.read_bytes("a")?, desk.open("master")?.read_bytes("a.w_0")?);
    }
    Ok(())
}
