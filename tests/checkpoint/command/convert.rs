//! `convert`: layouts, formats, what it may replace, rules and a base.

use std::fs;
use std::path::Path;
use std::sync::Once;
use std::time::UNIX_EPOCH;

use fused_moe::checkpoint::{ConvertOptions, Format, convert};
use fused_moe::{Context, ErrorKind};

use super::Desk;
use crate::common::{Outcome, data_file, expect_error, tests};
use crate::native::job::{Job, contents, expect_the_same, read};

tests! {
    cpu: every_source_survives_every_format, deals_experts_and_says_so, takes_a_layout_file,
        values_go_beside_a_foreign_format, force_replaces_only_a_checkpoint, never_writes_over_its_source,
        a_dry_run_tells_the_origins, rules_by_name_and_from_files,
        a_new_cut_does_not_change_how_parts_are_interleaved, every_format_remembers_how_parts_are_interleaved,
        force_goes_by_contents_too, rules_remember_how_parts_are_interleaved,
        a_checkpoint_that_arrives_meanwhile_is_kept, older_values_do_not_stay_with_new_tensors,
        a_source_that_is_replaced_meanwhile_is_refused;
}

fn every_source_survives_every_format(_: &Context) -> Outcome {
    for entry in data_file("checkpoints")?.read_dir()? {
        let desk = Desk::new()?;
        let name = entry?.file_name().into_string().unwrap();
        if name.contains('.') {
            continue;
        }
        desk.copy(&name, "0")?;
        for (i, flags) in
            ["--ep 8", "--ep 3", "--to paddle", "--to native", "--to hf"].iter().enumerate()
        {
            desk.run(&format!("convert {i} {} {flags}", i + 1))?;
            desk.run(&format!("diff 0 {}", i + 1))?;
        }
        let [first, last] = ["0", "5"].map(|name| desk.open(name));
        expect_the_same(&first?, &last?)?;
        for config in ["config.json", "generation_config.json"] {
            assert_eq!(
                fs::read(desk.path("0").join(config)).ok(),
                fs::read(desk.path("5").join(config)).ok()
            );
        }
    }
    Ok(())
}

fn deals_experts_and_says_so(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let key = "model.layers.0.block_sparse_moe.input_linear.weight";
    desk.model("model", 1, &[(key, &[5, 4, 3]), ("odd", &[6, 2, 2])])?;
    desk.expect("convert model out --ep 4", 0, &["5 experts", "whole"])?;
    let out = desk.open("out")?;
    let pieces = out.tensor(key)?.pieces();
    assert!(pieces.iter().map(|info| (info.rank.unwrap(), info.experts.clone().unwrap())).eq([
        (0, 0..2),
        (1, 2..4),
        (2, 4..5)
    ]));
    assert_eq!(out.tensor("odd")?.pieces().len(), 1);
    desk.expect("convert model other --ep 0", 2, &["0"])?;
    desk.expect("convert model other --ep 2 --to hf", 2, &["has no layout"]).map(drop)
}

fn takes_a_layout_file(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("model", 1, &[("layers.0.mlp.down_proj.weight", &[4, 6])])?;
    desk.write("tp.toml", "\u{FEFF}tp = 3\r\n")?;
    desk.run("convert model out --layout tp.toml")?;
    desk.expect("inspect out", 0, &["axis 1: 0:2 on 0, 2:4 on 1, 4:6 on 2"])?;
    desk.write("typo.toml", "pt = 3")?;
    desk.expect("convert model other --layout typo.toml", 2, &["typo.toml", "pt"]).map(drop)
}

fn values_go_beside_a_foreign_format(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    Job::save(&desk.path("a"), 7, 3, 4)?;
    desk.expect("convert a b --to hf", 0, &["note:", "fused-moe.state.json"])?;
    let state: serde_json::Value =
        fs::read_to_string(desk.path("b/fused-moe.state.json"))?.parse()?;
    assert_eq!(state["values"]["step"], 7);
    desk.run("convert b c")?;
    expect_the_same(&desk.open("a")?, &desk.open("c")?)
}

fn force_replaces_only_a_checkpoint(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("new", 1, &[("w", &[3])])?;
    for to in ["native", "hf", "paddle"] {
        desk.run(&format!("convert new fresh-{to} --to {to}"))?;
        let fresh = contents(&desk.path(&format!("fresh-{to}")))?.len();
        for old in [
            "paddle_tp2_ep4_v1",
            "torch_dcp_dp2_ep2",
            "torch_safetensors_ep3",
            "hf_gpt_oss_stacked",
            "native",
        ] {
            let dst = &format!("{old}-{to}");
            if old == "native" {
                Job::save(&desk.path(dst), 1, 3, 4)
            } else {
                desk.copy(old, dst)
            }?;
            let others = [
                "notes.txt",
                "input.safetensors",
                "logs/model.safetensors",
                "config.json",
                "generation_config.json",
            ];
            others.iter().try_for_each(|name| desk.write(&format!("{dst}/{name}"), "{}"))?;
            desk.expect(&format!("convert new {dst} --to {to}"), 2, &["--force"])?;
            desk.run(&format!("convert new {dst} --to {to} --force"))?;
            desk.run(&format!("diff new {dst}"))?;
            let mut files = contents(&desk.path(dst))?;
            assert!(others.iter().all(|name| files.remove(Path::new(name)).unwrap() == b"{}"));
            assert_eq!(files.len(), fresh, "{dst}: {:?}", files.keys());
        }
    }
    Ok(())
}

fn never_writes_over_its_source(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("a/b/model.safetensors", 1, &[("w", &[3])])?;
    desk.model("file", 2, &[("w", &[3])])?;
    std::os::unix::fs::symlink("a/b", desk.path("link"))?;
    for line in [
        "a/b a/b",
        "a/b a",
        "a/b link",
        "a/b/model.safetensors a/b/.",
        "file file",
        "file a/b --base a/b",
    ] {
        desk.expect(&format!("convert {line} --force"), 2, &["is or contains the source"])?;
    }
    // To replace a link on the way to the source would lose it too.
    for (link, to) in [("near", "../file"), ("far", "../near/model.safetensors")] {
        fs::create_dir(desk.path(link))?;
        std::os::unix::fs::symlink(to, desk.path(link).join("model.safetensors"))?;
    }
    for line in ["near/model.safetensors near", "far near", "a/b ."] {
        desk.expect(&format!("convert {line} --to hf --force"), 2, &["is or contains the source"])?;
    }
    desk.expect("convert a/b new/../a/b", 2, &["`..`"])?;
    desk.expect("convert a/b file --force", 2, &["is not a folder"]).map(drop)
}

fn a_dry_run_tells_the_origins(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("model", 1, &[("a", &[2, 3]), ("b", &[3, 2]), ("c", &[1])])?;
    desk.write("rules", "a^T, b -> ab, axis=1")?;
    let lines = [
        "\"ab\" bf16 [3, 4], 24 bytes <- \"a\", \"b\", transposed, joined",
        "\"c\" bf16 [1], 2 bytes <- \"c\"\n",
        "(26 bytes)",
    ];
    desk.expect("convert model out --rules rules --dry-run", 0, &lines)?;
    assert!(!desk.path("out").exists());
    Ok(())
}

fn rules_by_name_and_from_files(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.copy("hf_gpt_oss_stacked", "gpt-oss")?;
    desk.run("convert gpt-oss ours --rules gpt-oss --strict --ep 2")?;
    desk.expect("diff gpt-oss ours", 1, &["only in"])?;
    desk.run("convert ours back --rules gpt-oss --reverse --to hf")?;
    desk.run("diff gpt-oss back")?;
    desk.write("empty.aoa", "")?;
    desk.expect("convert gpt-oss same --rules empty.aoa", 2, &["no statement"])?;
    desk.expect("convert gpt-oss out --rules qwen-moe --reverse", 2, &["are not [E, 2I, H]"])?;
    desk.expect(
        "convert gpt-oss out --rules gptoss",
        2,
        &["neither a file nor one of", "mixtral"],
    )?;
    desk.write("typo.aoa", "# first\nlayer.$LAYER_ID.w -> x.$LAYER_ID\n")?;
    desk.expect("convert gpt-oss out --rules typo.aoa", 2, &["typo.aoa:2:1"])?;
    desk.expect("convert gpt-oss out --reverse", 2, &["--rules"])?;
    desk.expect(
        "convert gpt-oss out --rules typo.aoa --allow-skips",
        0,
        &["note:", "layer.$LAYER_ID.w"],
    )
    .map(drop)
}

fn a_new_cut_does_not_change_how_parts_are_interleaved(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("model", 1, &[("f", &[1, 8])])?;
    desk.write("tp.toml", "tp = 2\n[[tensor]]\nmatch = \"f\"\ncut = 1\n")?;
    desk.write("rules", "f -> gate, up, fused_ffn")?;
    desk.run("convert model cut --layout tp.toml")?;
    assert_eq!(desk.open("cut")?.tensor("f")?.pieces().len(), 2);
    desk.run("convert cut out --rules rules")?;
    assert_eq!(
        read::<u16>(&desk.open("out")?, "gate")?,
        read::<u16>(&desk.open("model")?, "f")?[..4]
    );
    Ok(())
}

fn every_format_remembers_how_parts_are_interleaved(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.copy("paddle_tp2_ep4_v1", "tp2")?;
    desk.write("rules", "model.layers.0.attn.qkv.weight -> a, b, fused_ffn")?;
    desk.run("convert tp2 expected --rules rules")?;
    for to in ["native", "hf", "paddle"] {
        desk.run(&format!("convert tp2 {to} --to {to}"))?;
        desk.run(&format!("convert {to} apart-{to} --rules rules"))?;
        desk.run(&format!("diff expected apart-{to}"))?;
    }
    desk.run("convert hf/model.safetensors bare --rules rules")?;
    desk.expect("diff expected bare", 1, &["\"a\""]).map(drop)
}

/// Two conversions must give what one does with both programs.
fn rules_remember_how_parts_are_interleaved(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.copy("paddle_tp2_ep4_v1", "tp2")?;
    let programs = [
        ("@ -> f, dtype='float16'", "f -> a, b, fused_ffn"),
        ("@^T -> f", "f -> a, b, fused_ffn, axis=0"),
        ("@ -> f, g, axis=0", "f -> a, b, fused_ffn"),
        ("@, @ -> f, stack=0", "f -> a, b, fused_ffn, axis=2"),
    ];
    for (i, (first, second)) in programs.into_iter().enumerate() {
        let first = first.replace('@', "model.layers.0.attn.qkv.weight");
        desk.write("first", &first)?;
        desk.write("second", second)?;
        desk.write("both", format!("{first}\n{second}"))?;
        assert!(
            !desk
                .run(&format!("convert tp2 half-{i} --rules first"))?
                .contains("numbers of shards")
        );
        desk.run(&format!("convert half-{i} found-{i} --rules second"))?;
        desk.run(&format!("convert tp2 expected-{i} --rules both"))?;
        desk.run(&format!("diff expected-{i} found-{i}"))?;
    }
    // What rules fuse themselves has one shard.
    desk.write("fuse", "model.layers.0.attn.qkv.weight -> f, fused_ffn")?;
    desk.write("part", "f -> a, b, fused_ffn")?;
    desk.write("direct", "model.layers.0.attn.qkv.weight -> a, b, fused_ffn")?;
    for line in ["tp2 one --rules fuse", "one found --rules part", "tp2 expected --rules direct"] {
        desk.run(&format!("convert {line}"))?;
    }
    desk.run("diff expected found")?;

    // No one number of shards fits this stack, in whatever place the axis ends up.
    let mixed = "@ -> g, fused_ffn\n@, g -> both, stack=0\nboth -> f, permute='[2, 0, 1]'";
    desk.write("mixed", mixed.replace('@', "model.layers.0.attn.qkv.weight"))?;
    let note = "the parts of \"f\" and 3 more had different numbers of shards";
    desk.expect("convert tp2 stack --rules mixed", 0, &[note]).map(drop)
}

/// So that a test does not depend on how finely the file system tells the time.
fn backdate(path: &Path) -> Outcome {
    Ok(fs::File::options().write(true).open(path)?.set_modified(UNIX_EPOCH)?)
}

fn a_source_that_is_replaced_meanwhile_is_refused(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("source/model.safetensors", 1, &[("w", &[3])])?;
    backdate(&desk.path("source/model.safetensors"))?;
    let source = desk.open("source")?;
    desk.model("source/model.safetensors", 2, &[("v", &[3])])?;
    let result = convert(&source, desk.path("out"), &ConvertOptions::default());
    expect_error(result, ErrorKind::Io, &["model.safetensors", "has changed since"])
}

fn a_checkpoint_that_arrives_meanwhile_is_kept(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.copy("torch_dcp_dp2_ep2", "source")?;
    desk.model("other", 1, &[("w", &[3])])?;
    for (format, replaces) in
        [(Format::Native, false), (Format::HuggingFace, false), (Format::Native, true)]
    {
        let mut source = desk.open("source")?;
        let folder = desk.path(&format!("{format} {replaces}"));
        fs::create_dir(&folder)?;
        // PyTorch's checksums are checked between the look at the destination and the writing.
        let other = desk.path("other");
        let model = folder.join("model.safetensors");
        if replaces {
            desk.model("older", 2, &[("w", &[3])])?;
            backdate(&desk.path("older"))?;
            fs::rename(desk.path("older"), &model)?;
        }
        let arrival = Once::new();
        source.on_progress(move |_, _| {
            arrival.call_once(|| _ = fs::copy(&other, &model).unwrap());
        });
        let result = convert(&source, &folder, &ConvertOptions::default().to(format).force());
        expect_error(result, ErrorKind::Io, &["has changed"])?;
        assert!(contents(&folder)?.into_values().eq([fs::read(desk.path("other"))?]));
    }
    Ok(())
}

fn older_values_do_not_stay_with_new_tensors(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    Job::save(&desk.path("old"), 7, 1, 4)?;
    desk.run("convert old dst --to hf")?;
    desk.model("new", 1, &[("w", &[3])])?;
    // An older data file that cannot be deleted ends the clearing up, as a crash would.
    fs::create_dir(desk.path("dst/model-00001-of-00002.safetensors"))?;
    let options = ConvertOptions::default().to(Format::HuggingFace).force();
    let result = convert(&desk.open("new")?, desk.path("dst"), &options);
    expect_error(result, ErrorKind::Io, &["cannot delete"])?;
    assert_eq!(desk.open("dst")?.values().len(), 0);
    desk.run("diff new dst").map(drop)
}

fn force_goes_by_contents_too(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("new", 1, &[("w", &[3])])?;
    desk.model("dst/2024_0.safetensors", 1, &[("w", &[3])])?;
    for name in ["2024.metadata", ".metadata", "1_0.safetensors", "7_0.distcp"] {
        desk.write(&format!("dst/{name}"), "someone's notes")?;
    }
    let before = contents(&desk.path("dst"))?;
    desk.run("convert new dst --to hf --force")?;
    desk.run("diff new dst")?;
    desk.expect(
        "convert new dst --force --dry-run",
        0,
        &["replaces the destination's \"model.safetensors\"\n"],
    )?;
    fs::remove_file(desk.path("dst/model.safetensors"))?;
    assert_eq!(contents(&desk.path("dst"))?, before);

    ["paddle_tp2_ep4_v1", "paddle_ep3_safetensors"]
        .iter()
        .try_for_each(|name| desk.copy(name, "two"))?;
    desk.expect("convert new two --force", 2, &["several checkpoints"])?;
    Job::save(&desk.path("run/step-1"), 1, 1, 1)?;
    desk.expect("convert new run --force", 2, &["steps of a run"])?;
    desk.write("odd/model.safetensors/file", "")?;
    desk.expect("convert new odd --to hf --force", 2, &["in the way"]).map(drop)
}
