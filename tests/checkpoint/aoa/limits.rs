//! Programs that ask for too much, and one that is as large as real ones get.

use fused_moe::checkpoint::Rules;

use super::job::{Saved, fails};
use super::tensor::{Model, Tensor, distinct, model};
use crate::common::{Outcome, tests};

tests! {
    no_device:
        the_text_is_bounded,
        long_chains_need_no_stack,
        every_expert_of_deepseek_v3_is_stacked;
}

/// The command's tests have the other limits.
fn the_text_is_bounded() -> Outcome {
    fails(Rules::parse(&" ".repeat((32 << 20) + 1)), "limit", &["33554432"])
}

fn long_chains_need_no_stack() -> Outcome {
    let [a] = distinct(&[2, 3]);
    let source = model([("a", &a)]);
    let saved = Saved::whole(&source)?;
    saved.converts(&"a -> a\n".repeat(100_000), &source)?;
    saved.converts(&"a^T -> a\n".repeat(200), &source)?;
    saved.refuses(&"a^T -> a\n".repeat(100_000), "limit", "more than 256 steps")
}

/// A scan of all names for each expanded statement would not end in any reasonable time.
fn every_expert_of_deepseek_v3_is_stacked() -> Outcome {
    let (mut apart, mut stacked) = (Model::new(), Model::new());
    for layer in 0..61 {
        let prefix = format!("model.layers.{layer}.mlp.experts");
        let first = layer * 768;
        for e in 0..256 {
            for (name, at) in [("gate", 2 * e), ("up", 2 * e + 1), ("down", 512 + e)] {
                apart.insert(
                    format!("{prefix}.{e}.{name}_proj.weight"),
                    Tensor::counting(&[1, 1], first + at),
                );
            }
        }
        stacked.insert(format!("{prefix}.gate_up_proj"), Tensor::counting(&[256, 2, 1], first));
        stacked.insert(format!("{prefix}.down_proj"), Tensor::counting(&[256, 1, 1], first + 512));
    }
    let rules = Rules::shipped("deepseek-v3")?;
    Saved::whole(&apart)?.load(&rules, &stacked, &[])?.expect(&stacked)?;
    Saved::whole(&stacked)?.load(&rules.reversed(), &apart, &[])?.expect(&apart)
}
