//! `inspect`, `verify` and `diff`.

use fused_moe::Context;
use serde_json::{Value as Json, json};

use super::Desk;
use crate::common::{Outcome, tests};
use crate::native::job::{EXPERTS, Job, MANIFEST, file_with, flip};

tests! {
    cpu: inspect_shows_who_holds_what, inspect_sums_up_large_models, verify_names_each_damaged_file,
        verify_says_what_it_could_check, diff_tells_how_tensors_differ, names_stay_text;
}

fn inspect_shows_who_holds_what(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    Job::save(&desk.path("run/step-7"), 7, 3, 4)?;
    let lines = [
        "axis 0: 0:1 on 0, 1:2 on 1, 2:3 on 2",
        "seed (by rank)  [0,1,2]",
        "run/step-7: fused-moe format, 2 tensors",
    ];
    desk.expect("inspect run", 0, &lines)?;
    let found: Json = desk.run("inspect run/step-7 --json")?.parse()?;
    let tensor = &found["tensors"][EXPERTS];
    assert_eq!([&tensor["dtype"], &tensor["shape"]], [&json!("u32"), &json!([3, 1, 4])]);
    assert_eq!(
        [&tensor["pieces"][2]["offset"], &tensor["pieces"][2]["rank"]],
        [&json!([2, 0, 0]), &json!(2)]
    );
    assert_eq!(
        [&found["values"], &found["rank_values"]],
        [&json!({"step": 7}), &json!({"seed": [0, 1, 2]})]
    );
    Ok(())
}

fn inspect_sums_up_large_models(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let keys =
        Vec::from_iter((0..72).map(|i| format!("layers.{}.experts.{}.w1.weight", i / 24, i % 24)));
    desk.model("model", 1, &Vec::from_iter(keys.iter().map(|key| (&**key, &[2, 2][..]))))?;
    desk.run("convert model out --ep 12")?;
    let printed = desk.expect(
        "inspect out",
        0,
        &["layers.{0-2}.experts.{0-23}.w1.weight", "whole, ranks 0-11"],
    )?;
    let experts = printed
        .lines()
        .filter(|line| line.contains('#'))
        .filter_map(|line| line.rsplit(' ').next());
    assert!(experts.eq((0..12).map(|rank| format!("{}-{}", 2 * rank, 2 * rank + 1))), "{printed}");
    desk.expect("inspect out --all", 0, &Vec::from_iter(keys.iter().map(String::as_str))).map(drop)
}

fn verify_names_each_damaged_file(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    Job::save(&desk.path("a"), 1, 3, 40)?;
    desk.expect("verify a", 0, &["every checksum is right"])?;
    flip(&file_with(&desk.path("a"), "rank-00000")?, 300, 3)?;
    desk.expect("convert a b", 1, &["rank-00000", "checksum"])?;
    assert!(!desk.path("b").exists());
    desk.expect("diff a a", 1, &["rank-00000"])?;
    std::fs::remove_file(file_with(&desk.path("a"), "rank-00002")?)?;
    let printed = desk.expect("verify a", 1, &["rank-00000", "rank-00002", "2 faults"])?;
    assert!(!printed.contains("rank-00001"));
    desk.expect("inspect a", 1, &["rank-00002", "is missing"])?;
    std::fs::remove_file(desk.path("a").join(MANIFEST))?;
    desk.expect("verify a", 1, &[MANIFEST, "is missing"]).map(drop)
}

fn verify_says_what_it_could_check(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    for fixture in ["hf_gpt_oss_stacked", "paddle_ep2_v2_flat", "torch_safetensors_ep3"] {
        desk.copy(fixture, fixture)?;
        desk.expect(&format!("verify {fixture}"), 0, &["only the structure"])?;
    }
    let shards = [1, 2].map(|i| format!("model-0000{i}-of-00002.safetensors"));
    shards
        .iter()
        .try_for_each(|name| std::fs::remove_file(desk.path("hf_gpt_oss_stacked").join(name)))?;
    desk.expect("verify hf_gpt_oss_stacked", 1, &[&shards[0], &shards[1]])?;
    desk.copy("torch_dcp_dp2_ep2", "dcp")?;
    desk.expect("verify dcp", 0, &["every checksum is right"]).map(drop)
}

fn diff_tells_how_tensors_differ(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let write = |name, w: [f32; 4], shape, extra| {
        let tensors: [(_, &[_], &[_]); 4] = [
            ("same", &[1], &[f32::NAN]),
            ("w", &[2, 2], &w),
            ("v", shape, &[0.0; 2]),
            (extra, &[], &[0.0]),
        ];
        crate::common::example::write_bf16(&desk.path(name), &tensors)
    };
    write("a", [1.0, 2.0, 0.0, 4.0], &[2, 1], "x")?;
    write("b", [1.0, 2.0, -0.0, 4.5], &[1, 2], "y")?;
    let lines = [
        "\"v\": bf16 [2, 1] against bf16 [1, 2]",
        "\"w\": 2 of 4 elements differ, first at [1, 0], by at most 5.000e-1",
        "\"x\": only in \"a\"",
        "\"y\": only in \"b\"",
        "4 differences",
    ];
    desk.expect("diff a b", 1, &lines)?;
    desk.expect("diff a a", 0, &["Equal: 4 tensors"])?;
    desk.expect("diff a c", 2, &["\"c\"", "No such file"])?;
    (1..=2).try_for_each(|step| Job::save(&desk.path(&format!("step{step}")), step, 2, 4))?;
    desk.expect("diff step1 step2", 1, &["\"step\": the value Int(1) against Int(2)"])?;
    desk.run("convert step1 hf --to hf")?;
    desk.write("hf/README.md", "")?;
    desk.expect("diff step1 hf", 0, &["note: \"README.md\""])?;
    desk.write("hf/params.json", "{}")?;
    desk.expect("diff step1 hf", 1, &["\"params.json\": a file only in", "1 difference"])?;
    for name in ["linear_0.w_0", "linear_1.w_0"] {
        desk.model(&format!("{name}/model.safetensors"), 1, &[("linear_0.w_0", &[1])])?;
        let state = format!(r#"{{"version": 1, "names": {{"gate": "{name}"}}}}"#);
        desk.write(&format!("{name}/fused-moe.state.json"), state)?;
    }
    desk.expect("diff linear_0.w_0 linear_1.w_0", 1, &["\"gate\": the generated name"])?;
    desk.expect("diff step1 hf/model.safetensors", 0, &["note: \"step\": a value only in"])
        .map(drop)
}

fn names_stay_text(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let keys = ["\u{1b}]0;title\u{7}", "../../up", "\u{9b}2J\u{202E}", "专家.0"];
    desk.model("a", 1, &keys.map(|key| (key, &[1][..])))?;
    desk.model("b", 2, &keys.map(|key| (key, &[1][..])))?;
    desk.expect("inspect a", 0, &["\\u{1b}]0;title", "专家.0 "])?;
    let found: Json = desk.run("inspect a --json")?.parse()?;
    assert!(keys.iter().all(|key| found["tensors"].get(key).is_some()));
    desk.expect("diff a b", 1, &["4 differences"])?;
    desk.run("convert a out --dry-run")?;
    desk.run("convert a out --ep 2")?;
    desk.run("diff a out")?;
    for to in ["hf", "paddle"] {
        desk.run(&format!("convert a deep/er/{to} --to {to}"))?;
        desk.run(&format!("diff a deep/er/{to}"))?;
    }
    let is_named_after_a_key = |path: &std::path::PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("up") || !name.chars().all(|c| c.is_ascii_graphic())
    };
    assert!(!super::survey(&desk.path(""))?.keys().any(is_named_after_a_key));

    desk.model("m/model.safetensors", 1, &[("experts.0.w1.weight", &[2, 2])])?;
    desk.write("m/config.json", r#"{"quantization_config": {"quant_method": "\u009b2J"}}"#)?;
    desk.expect("convert m other --quantize fp8", 2, &["\\u{9b}2J"]).map(drop)
}
