//! Layouts as TOML files.

use std::fs;

use fused_moe::ErrorKind::{Argument, Io};
use fused_moe::shard::{ExpertMap, Layout, ShardingV1, ShardingV2, TensorRule};

use crate::common::{Outcome, expect_error, tests};

tests! {
    no_device: the_manual_s_example_reads, every_key_reaches_the_layout, errors_point_at_the_cause;
}

fn the_manual_s_example_reads() -> Outcome {
    let manual = include_str!("../../docs/layouts.md");
    let text = manual.split("```toml").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let wanted =
        (Layout::builder().stages(2).tensor_parallel(2).data_parallel(4).expert_parallel(4))
            .sharding(ShardingV2::default())
            .rule(TensorRule::new("*.qkv_proj.weight").cut(0).parts([32, 8, 8]).unit(128))
            .rule(TensorRule::new("*.moe.w_in").stacked_experts())
            .build()?;
    assert_eq!(wanted.ranks(), 16);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("layout.toml");
    let typed = text.replace("\r\n", "\n").replace('\n', " \t\r\n").replace(" = ", "\t=\t");
    for text in [text, &format!("\u{FEFF}{}", typed.trim())] {
        fs::write(&path, text)?;
        assert_eq!(Layout::from_file(&path)?, wanted);
        assert_eq!(Layout::from_toml(text)?, wanted);
    }
    fs::write(&path, "\u{FEFF}tp = 2\r\npp = 0\r\n")?;
    expect_error(Layout::from_file(&path), Argument, &["layout.toml", "line 2, column 6"])?;
    fs::write(&path, "# tp = 2\n\n")?;
    expect_error(Layout::from_file(&path), Argument, &["layout.toml", "no setting"])?;
    expect_error(Layout::from_file(folder.path().join("none")), Io, &["none"])
}

fn every_key_reaches_the_layout() -> Outcome {
    let one = Layout::builder;
    let any = || TensorRule::new("*");
    let v2 = ShardingV2::default().bucket_bytes(1024).alignment_bytes(16);
    for (text, builder) in [
        ("", one()),
        ("ep = 8", one().expert_parallel(8).data_parallel(8)),
        ("layers_per_stage = [3, 0, 4]", one().layers_per_stage([3, 0, 4])),
        ("expert_ranks = [1, 0, 1]", one().expert_map(ExpertMap::new([1, 0, 1], 2)?)),
        ("ep = 4\nexpert_ranks = [1, 0]", one().expert_map(ExpertMap::new([1, 0], 4)?)),
        ("whole_blocks = true\ntransposed = true", one().whole_blocks(true).transposed(true)),
        ("[optimizer]\nsharding = 'none'", one()),
        (
            "[optimizer]\nsharding = 'v1'\nsort = false",
            one().sharding(ShardingV1::default().sort(false)),
        ),
        (
            "[optimizer]\nsharding = 'v2'\nbucket_bytes = 1024\nalignment_bytes = 16",
            one().sharding(v2),
        ),
        ("[[tensor]]\nmatch = '*'\nwhole = true\nstage = 0", one().rule(any().whole().stage(0))),
        ("[[tensor]]\nmatch = '*'\nexperts = 'none'", one().rule(any().dense())),
        ("[[tensor]]\nmatch = '*'\nexperts = 'numbered'", one().rule(any().numbered_experts())),
    ] {
        assert_eq!(Layout::from_toml(text)?, builder.build()?, "{text}");
    }
    Ok(())
}

fn errors_point_at_the_cause() -> Outcome {
    for (text, place, cause) in [
        ("tp = 2\n  eps = 2", "line 2, column 3", "unknown field `eps`"),
        ("\"\\u001b\" = 2", "line 1, column 1", "`\\u{1b}`"),
        ("tp = ", "line 1, column 6", ""),
        ("tp = 1\ntp = 2", "line 2, column 1", "duplicate"),
        ("\ntp = -1", "line 2, column 6", "whole number"),
        ("\ntp = '2'", "line 2, column 6", "whole number"),
        ("\ndp = 99999999999", "line 2, column 6", "not 99999999999"),
        ("tp = 2\nep = 4\ndp = 3", "line 2, column 6", "does not divide"),
        ("tp = 3\nexpert_ranks = [0, 1]", "line 2, column 16", "does not divide"),
        ("ep = 2\nexpert_ranks = [0, 2]", "line 2, column 16", "expert 1 is on rank 2"),
        ("pp = 3\nlayers_per_stage = [1, 1]", "line 2, column 20", "2 stages, but pp is 3"),
        ("\nlayers_per_stage = [1, 1.5]", "line 2, column 24", "whole number"),
        ("[optimizer]\nsharding = 'v3'", "line 2, column 12", "`v2`"),
        (
            "[optimizer]\nsharding = 'v2'\nsort = true",
            "line 3, column 8",
            "only to sharding = \"v1\"",
        ),
        ("[optimizer]\nsharding = 'v1'\ntp = 2", "line 3, column 1", "unknown field `tp`"),
        ("\n[[tensor]]\ncut = 0", "line 2, column 1", "missing field `match`"),
        ("\n[[tensor]]\nmatch = 'a'\nstage = 1", "line 2, column 1", "stage 1"),
        (&format!("tp = {}", "[".repeat(100_000)), "line 1", ""),
    ] {
        expect_error(Layout::from_toml(text), Argument, &[place, cause])?;
    }
    Ok(())
}
