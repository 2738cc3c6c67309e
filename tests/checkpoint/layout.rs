//! Which rank holds what under a layout.

use std::collections::HashMap;

use fused_moe::DType::{BF16, F8E4M3, F32};
use fused_moe::ErrorKind::{Argument, Mismatch};
use fused_moe::shard::{
    Assignment, ExpertMap, Layout, LayoutBuilder, ShardingV1, ShardingV2, TensorRule, TensorSpec,
};

use crate::common::property::{for_seeds, pick};
use crate::common::{Outcome, expect_error, tests};
use crate::layout_model::{Degrees, Model, elements};

tests! {
    no_device: any_layout_matches_plain_loops, experts_go_by_global_number,
        experts_go_by_many_names, usual_names_are_recognised, state_finds_its_parameter, rules_override_names, stacked_layers_are_dealt_out_by_expert,
        fp8_is_cut_between_blocks, stages_take_their_layers, notes_say_what_was_done,
        what_does_not_fit_is_refused, deepseek_v3_is_assigned;
}

fn specs(tensors: &[(&str, &[usize])]) -> Vec<TensorSpec> {
    tensors.iter().map(|&(key, shape)| TensorSpec::new(key, BF16, shape)).collect()
}

fn tp(ranks: usize) -> LayoutBuilder {
    Layout::builder().tensor_parallel(ranks)
}

/// The axes of which a rank holds only a part, such as `1: [0..2, 4..6]`.
fn held(assignment: &Assignment, tensor: usize, rank: usize) -> String {
    let Some(share) = assignment.share(tensor, rank) else { return "nothing".into() };
    let cut = (0..share.shape().len()).filter(|&at| share.shape()[at] < share.global_shape()[at]);
    cut.map(|axis| format!("{axis}: {:?}", share.ranges(axis))).collect()
}

fn ranks_of(assignment: &Assignment, tensor: usize) -> Vec<usize> {
    assignment.holders(tensor).flat_map(|(_, ranks)| ranks).collect()
}

fn any_layout_matches_plain_loops() -> Outcome {
    for_seeds(300, |rng| {
        let model = Model::random(rng);
        let ranks = pick(rng, &[1, 2, 3, 4, 6, 8, 12, 16]);
        let degrees = Degrees::random(rng, &model, ranks);
        let tensors = model.tensors();
        let layout = degrees.layout()?;
        let assignment = layout.assign(&tensors)?;
        assert_eq!(layout.ranks(), ranks);
        let expected = Vec::from_iter((0..ranks).map(|rank| degrees.expected(&model, rank)));
        for (at, tensor) in tensors.iter().enumerate() {
            let mut holders = HashMap::<_, Vec<usize>>::new();
            let mut copies = vec![0; tensor.shape().iter().product()];
            for (rank, expected) in expected.iter().enumerate() {
                let share = assignment.share(at, rank);
                if let Ok(expected) = &expected[at] {
                    let found = share.as_ref().map(elements);
                    assert_eq!(&found, expected, "{tensor:?} on rank {rank} of {degrees:?}");
                }
                let Some(share) = share else { continue };
                assert_eq!(share.global_shape(), tensor.shape());
                elements(&share).into_iter().for_each(|element| copies[element] += 1);
                holders.entry(share).or_default().push(rank);
            }
            assert!(!holders.is_empty() && !copies.contains(&0), "{tensor:?} under {degrees:?}");
            assert_eq!(assignment.holders(at).count(), holders.len());
            assert_eq!(HashMap::from_iter(assignment.holders(at)), holders);
            assert_eq!(assignment.share(at, ranks), None);
        }
        assert_eq!(assignment.holders(tensors.len()).count(), 0);
        Ok(())
    })
}

fn experts_go_by_many_names() -> Outcome {
    let cases: [(&str, &[usize], &str); 10] = [
        ("layers.0.ffn.experts.expert_0.fc1.weight", &[4, 4], "nothing"),
        ("layers.0.ffn.experts.expert_1.fc1.weight", &[4, 4], ""),
        ("layers.0.moe.up_proj.weight", &[4, 6, 6], "0: [2..4]"),
        ("layers.0.mlp.input_linear.weight", &[4, 6, 6], "0: [2..4]"),
        ("layers.0.feed_forward.expert_output_norm.scale", &[4, 6], "0: [2..4]"),
        ("blocks.0.ffn.experts.mlp.v1", &[18, 4], "0: [12..18]"),
        ("blocks.0.ffn.router.layer.weight", &[3, 4], ""),
        ("layers.0.mlp.up_proj.weight", &[4, 6], ""),
        ("layers.0.mlp.shared_experts.up_proj", &[2, 6, 6], ""),
        // These are the layers of a dense model.
        ("layers.mlp.up_proj.weight", &[4, 6, 6], ""),
    ];
    let tensors = specs(&cases.map(|(key, shape, _)| (key, shape)));
    let assignment = Layout::expert_parallel(2)?.assign(&tensors)?;
    for (at, (key, _, expected)) in cases.into_iter().enumerate() {
        assert_eq!(held(&assignment, at, 1), expected, "{key}");
    }
    let table = Layout::builder().expert_map(ExpertMap::new([1, 0, 1], 2)?).build()?;
    assert_eq!(held(&table.assign(&tensors[5..7])?, 0, 1), "0: [0..6, 12..18]");
    Ok(())
}

fn experts_go_by_global_number() -> Outcome {
    let expert = |number| TensorSpec::new(format!("mlp.experts.{number}.w1.weight"), BF16, [4, 4]);
    let mut tensors = Vec::from_iter((0..8).map(expert));
    assert_eq!(ranks_of(&Layout::expert_parallel(4)?.assign(&tensors)?, 5), [2]);
    assert_eq!(ranks_of(&Layout::expert_parallel(2)?.assign(&tensors)?, 5), [1]);
    let copied = tp(2).data_parallel(2).expert_parallel(2).build()?.assign(&tensors)?;
    assert_eq!((ranks_of(&copied, 5), held(&copied, 5, 3)), (vec![1, 3], "".into()));
    tensors.extend((8..12).map(expert));
    assert_eq!(ranks_of(&Layout::expert_parallel(20)?.assign(&tensors)?, 10), [10]);
    Ok(())
}

fn usual_names_are_recognised() -> Outcome {
    const FIRST: &str = "0: [0..2]";
    // What rank 0 holds under tp = 2, and under ep = 2. There are 4 experts, H = 6 and F = 4.
    type Case<'a> = (&'a str, &'a [usize], &'a str, &'a str);
    let models: &[&[Case]] = &[
        &[
            ("model.embed_tokens.weight", &[9, 6], "0: [0..5]", ""),
            ("lm_head.weight", &[9, 6], "0: [0..5]", ""),
            ("self_attn.q_proj.bias", &[4], FIRST, ""),
            ("self_attn.o_proj.bias", &[6], "", ""),
            ("self_attn.q_a_proj.weight", &[4, 6], "", ""),
            ("self_attn.qkv_proj.weight", &[12, 6], "", ""),
            ("mlp.gate.weight", &[4, 6], "", ""),
            ("mlp.gate.e_score_correction_bias", &[4], "", ""),
            ("mlp.shared_experts.down_proj.weight", &[6, 4], "1: [0..2]", ""),
            ("mlp.experts.3.gate_proj.weight", &[4, 6], FIRST, "nothing"),
            ("block_sparse_moe.experts.3.w2.weight", &[6, 4], "1: [0..2]", "nothing"),
            ("mlp.experts.expert_3.wi.weight", &[4, 6], "", "nothing"),
        ],
        &[
            ("mlp.experts.gate_up_proj", &[4, 8, 6], "1: [0..2, 4..6]", FIRST),
            ("mlp.experts.down_proj", &[4, 6, 4], "2: [0..2]", FIRST),
        ],
        &[
            ("feed_forward.experts.gate_up_proj", &[4, 6, 8], "2: [0..2, 4..6]", FIRST),
            ("feed_forward.experts.down_proj", &[4, 4, 6], "1: [0..2]", FIRST),
            ("feed_forward.shared_expert.up_proj.weight", &[4, 6], FIRST, ""),
        ],
        &[
            ("mlp.experts.gate_up_proj", &[4, 6, 6], "2: [0..4]", FIRST),
            ("mlp.experts.gate_up_proj_bias", &[4, 6], "1: [0..4]", FIRST),
            ("mlp.experts.down_proj", &[4, 3, 6], "1: [0..2]", FIRST),
            ("mlp.experts.down_proj_bias", &[4, 6], "", FIRST),
            ("mlp.router.weight", &[4, 6], "", ""),
        ],
        &[
            ("block_sparse_moe.input_linear.weight", &[4, 8, 6], "1: [0..2, 4..6]", FIRST),
            ("block_sparse_moe.output_linear.weight", &[4, 6, 4], "2: [0..2]", FIRST),
            ("block_sparse_moe.router.layer.weight", &[4, 6], "", ""),
            ("shared_mlp.input_linear.weight", &[8, 6], "0: [0..2, 4..6]", ""),
        ],
        &[
            ("embed.weight", &[9, 6], "0: [0..5]", ""),
            ("attn.qkv.weight", &[6, 18], "1: [0..3, 6..9, 12..15]", ""),
            ("attn.out.weight", &[6, 6], "0: [0..3]", ""),
            ("mlp.experts.up_gate_proj.weight", &[4, 6, 8], "2: [0..2, 4..6]", FIRST),
            ("mlp.experts.down_proj.weight", &[4, 4, 6], "1: [0..2]", FIRST),
        ],
    ];
    for model in models {
        let tensors = specs(&Vec::from_iter(model.iter().map(|&(key, shape, ..)| (key, shape))));
        let cut = tp(2).build()?.assign(&tensors)?;
        let dealt = Layout::expert_parallel(2)?.assign(&tensors)?;
        for (at, &(key, _, by_tp, by_ep)) in model.iter().enumerate() {
            assert_eq!([held(&cut, at, 0), held(&dealt, at, 0)], [by_tp, by_ep], "{key}");
        }
    }
    let transposed = tp(2).transposed(true).build()?.assign(&specs(&[("wq.weight", &[6, 4])]))?;
    assert_eq!(held(&transposed, 0, 0), "1: [0..2]");
    Ok(())
}

fn state_finds_its_parameter() -> Outcome {
    let layout = Layout::builder().data_parallel(3).sharding(ShardingV1::default()).build()?;
    let tensors: &[(&str, &[usize], &[usize])] = &[
        ("linear_0.w_0", &[9], &[0, 1, 2]),
        ("opt.master_weights.linear_0.w_0", &[9], &[0]),
        ("opt.linear_0.w_0_fp32_master_0_moment1_0", &[9], &[0]),
        ("opt.linear_0.w_0_fp32_master_0_beta1_pow_acc_0", &[1], &[0]),
        ("model.norm.weight", &[8], &[0, 1, 2]),
        ("optimizer.state.norm.weight.master", &[8], &[1]),
        ("ema.norm.weight.ema_0", &[8], &[1]),
        ("model.norm.weight.exp_avg_sq", &[2], &[1]),
        // Its parameter is not stored, and is not the final norm.
        ("optimizer.layers.1.norm.weight.step", &[], &[2]),
        ("optimizer.layers.1.norm.weight.exp_avg", &[8], &[2]),
        ("optimizer.master_weights.layers.1.norm.weight", &[8], &[2]),
        ("optimizer.step", &[], &[0, 1, 2]),
    ];
    let list = Vec::from_iter(tensors.iter().map(|&(key, shape, _)| (key, shape)));
    let assignment = layout.assign(&specs(&list))?;
    for (at, (key, _, ranks)) in tensors.iter().enumerate() {
        assert_eq!(ranks_of(&assignment, at), *ranks, "{key}");
    }
    Ok(())
}

fn rules_override_names() -> Outcome {
    let layout = (tp(2).expert_parallel(2))
        .rule(TensorRule::new("*.fused").cut(1).parts([2, 1]).unit(2))
        .rule(TensorRule::new("bank").stacked_experts())
        .rule(TensorRule::new("ffn.*").numbered_experts())
        .rule(TensorRule::new("experts.0.*").whole())
        .rule(TensorRule::new("experts.?.*").dense())
        .rule(TensorRule::new("no\u{1b}such").whole().optional());
    let tensors: &[(&str, &[usize], &str)] = &[
        ("a.fused", &[3, 9], "1: [4..6, 8..9]"),
        ("opt.a.fused.moment1_0", &[3, 9], "1: [4..6, 8..9]"),
        ("bank", &[3], "0: [2..3]"),
        ("ffn.7.0.w", &[3], "nothing"),
        ("ffn.7.1.w", &[3], ""),
        ("experts.0.w1.weight", &[4, 4], ""),
        ("experts.1.w1.weight", &[4, 4], "0: [2..4]"),
    ];
    let list = Vec::from_iter(tensors.iter().map(|&(key, shape, _)| (key, shape)));
    let assignment = layout.clone().build()?.assign(&specs(&list))?;
    for (at, (key, _, wanted)) in tensors.iter().enumerate() {
        assert_eq!(held(&assignment, at, 1), *wanted, "{key}");
    }
    let mistyped = layout.rule(TensorRule::new("ba\u{1b}nk").whole()).build()?;
    let texts = [r#""ba\u{1b}nk" matches no parameter"#, "`optional`"];
    expect_error(mistyped.assign(&specs(&list)), Mismatch, &texts)
}

fn stacked_layers_are_dealt_out_by_expert() -> Outcome {
    let tensors = specs(&[
        ("decoder.layers.mlp.experts.experts.linear_fc1.weight", &[2, 4, 6, 8]),
        ("decoder.layers.mlp.experts.experts.linear_fc1.bias", &[2, 4, 6]),
        (
            "optimizer.state.exp_avg.decoder.layers.mlp.experts.experts.linear_fc1.weight",
            &[2, 4, 6, 8],
        ),
        ("decoder.layers.1.mlp.experts.experts.linear_fc1.weight", &[4, 6, 8]),
        ("decoder.layers.mlp.router.weight", &[2, 4, 8]),
    ]);
    let table = tp(1).expert_map(ExpertMap::new([0, 0, 1, 1], 2)?).build()?;
    let ruled = tp(1).expert_parallel(2).rule(TensorRule::new("*.experts.*").stacked_experts());
    for layout in [Layout::expert_parallel(2)?, table, ruled.build()?] {
        let assignment = layout.assign(&tensors)?;
        let found = [0, 1, 2, 3, 4].map(|tensor| held(&assignment, tensor, 1));
        assert_eq!(found, ["1: [2..4]", "1: [2..4]", "1: [2..4]", "0: [2..4]", ""]);
    }
    Ok(())
}

fn fp8_is_cut_between_blocks() -> Outcome {
    let codes = |key: &str, rows| TensorSpec::new(key, F8E4M3, [rows, 32]).with_block([128, 128]);
    let scales = |shape: &[usize]| TensorSpec::new("up_proj.weight_scale_inv", F32, shape);
    let bias = TensorSpec::new("up_proj.bias", F32, [300]);
    let tensors = [codes("up_proj.weight", 300), scales(&[3, 1]), bias];
    let texts = ["\"up_proj.weight\"", "cut at 150", "128x128", "whole_blocks"];
    expect_error(tp(2).build()?.assign(&tensors), Mismatch, &texts)?;
    let rounding = tp(2).whole_blocks(true).build()?;
    let rounded = rounding.assign(&tensors)?;
    let found = [0, 1, 2].map(|tensor| held(&rounded, tensor, 1));
    assert_eq!(found, ["0: [256..300]", "0: [2..3]", "0: [256..300]"]);

    let fused = [codes("gate_up_proj.weight", 300)];
    expect_error(rounding.assign(&fused), Mismatch, &["cut at 150", "scale: keep it whole"])?;
    let wrong = [codes("up_proj.weight", 256), scales(&[3, 1])];
    expect_error(rounding.assign(&wrong), Mismatch, &["_scale_inv", "need [2, 1]"])?;

    // Without the size of a block, scales can still follow experts, but not rows.
    let unknown = specs(&[
        ("experts.w1", &[4, 256, 32]),
        ("experts.w1_scale_inv", &[4, 2, 1]),
        ("wq", &[256, 32]),
        ("wq_scale_inv", &[2, 1]),
    ]);
    let assignment = tp(2).expert_parallel(2).build()?.assign(&unknown)?;
    assert_eq!([held(&assignment, 1, 1), held(&assignment, 3, 1)], ["0: [2..4]", ""]);
    assert!(assignment.notes().iter().any(|note| note.contains("did not cut 1 tensor of FP8")));
    Ok(())
}

fn stages_take_their_layers() -> Outcome {
    let layers = (0..11).map(|layer| format!("model.layers.{layer}.norm.weight"));
    let others = ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight", "other"];
    let keys = layers.chain(others.map(String::from));
    let tensors = Vec::from_iter(keys.map(|key| TensorSpec::new(key, F32, [2])));
    let stages = |builder: LayoutBuilder| -> Outcome<String> {
        let assignment = builder.build()?.assign(&tensors)?;
        let stages = (0..tensors.len()).flat_map(|tensor| ranks_of(&assignment, tensor));
        Ok(stages.map(|stage| stage.to_string()).collect())
    };
    assert_eq!(stages(tp(1).stages(3))?, concat!("00001111222", "022", "012"));
    let given = tp(1).layers_per_stage([1, 0, 10]).rule(TensorRule::new("other").stage(1));
    assert_eq!(stages(given)?, concat!("02222222222", "022", "1"));
    let few = tp(1).layers_per_stage([5, 5]).build()?;
    expect_error(few.assign(&tensors), Mismatch, &["layers.10.", "past the 10"])
}

fn notes_say_what_was_done() -> Outcome {
    let tensors = specs(&[
        ("layers.0.wq.weight", &[4, 4]),
        ("layers.0.experts.4.w1.weight", &[4, 4]),
        ("layers.1.experts.w1", &[5, 4, 4]),
        ("layers.1.experts.w2", &[5, 4, 4]),
        ("norm.weight", &[4]),
        ("norm.weight.w_0", &[4]),
    ]);
    let layout = tp(2).expert_parallel(4).layers_per_stage([1, 2]).build()?;
    let notes = [
        "found 1 per-expert tensor and 2 stacked tensors of 5 experts, and dealt the experts to 4 \
         ranks in blocks of 2, which leaves 1 with none",
        "found 2 layers, but the stages have 3",
        "cut 1 tensor among 2 tensor-parallel ranks, taking linear weights as [out, in]",
        "kept 1 tensor whole",
        "placed 1 tensor of optimizer state with the parameters, not sharded",
    ];
    assert_eq!(layout.assign(&tensors)?.notes(), notes);
    let dense = Layout::expert_parallel(8)?.assign(&tensors[..1])?;
    assert!(dense.notes()[0].starts_with("found no experts"));
    Ok(())
}

fn what_does_not_fit_is_refused() -> Outcome {
    let rule = |rule: TensorRule| tp(2).rule(rule);
    let any = || TensorRule::new("*");
    for (builder, text) in [
        (tp(0), "tp: expected 1 to"),
        (tp(1).expert_parallel(0), "ep: expected 1 to"),
        (tp(1).layers_per_stage([]), "pp: expected 1 to"),
        (tp(2048).data_parallel(2048), "not 1 x 2048 x 2048"),
        (tp(2).data_parallel(3).expert_parallel(4), "ep = 4 does not divide"),
        (rule(any()), "says nothing"),
        (rule(any().unit(2)), "no axis"),
        (rule(any().cut(0).unit(0)), "unit of 0"),
        (rule(any().cut(0).parts([])), "empty part"),
        (rule(any().cut(0).parts([1; 257])), "more than 256 parts"),
        (rule(any().cut(0).whole()), "both"),
        (rule(any().stage(1)), "stage 1"),
    ] {
        expect_error(builder.build(), Argument, &[text])?;
    }
    let table = tp(1).expert_map(ExpertMap::new([0, 1, 0], 2)?);
    for (builder, key, text) in [
        (table.clone(), "experts.w1", "4 experts, and the table has 3"),
        (table, "experts.3.w1", "4 experts, and the table has 3"),
        (rule(any().cut(3)), "a", "no axis 3"),
        (rule(any().cut(0).parts([1, 2])), "a", "proportions [1, 2]"),
        (rule(any().numbered_experts()), "a", "an expert's number"),
    ] {
        expect_error(
            builder.build()?.assign(&specs(&[(key, &[4, 2, 2])])),
            Mismatch,
            &[key, text],
        )?;
    }
    let one = Layout::expert_parallel(1)?;
    expect_error(one.assign(&specs(&[("a", &[1]), ("a", &[2])])), Argument, &["twice"])?;
    expect_error(one.assign(&specs(&[("a", &[usize::MAX, 2])])), Argument, &["\"a\"", "address"])?;
    let flat = TensorSpec::new("a", F8E4M3, [4]).with_block([1, 4]);
    expect_error(one.assign(&[flat]), Argument, &["cannot have blocks"])
}

fn deepseek_v3_is_assigned() -> Outcome {
    let mut tensors = Vec::new();
    for layer in 0..61 {
        let experts = (0..256).filter(|_| layer >= 3).map(|expert| format!("experts.{expert}"));
        for module in experts.chain(["shared_experts".into()]) {
            for (name, shape) in
                [("gate", [2048, 7168]), ("up", [2048, 7168]), ("down", [7168, 2048])]
            {
                let key = format!("layers.{layer}.mlp.{module}.{name}_proj.weight");
                tensors.push(TensorSpec::new(format!("model.{key}"), BF16, shape));
                let state = |suffix| TensorSpec::new(format!("opt.{key}.{suffix}"), F32, shape);
                tensors.extend(["w_0", "moment1_0", "moment2_0"].map(state));
            }
        }
    }
    let layout = tp(4).data_parallel(64).stages(4).expert_parallel(64);
    let layout = layout.sharding(ShardingV2::default()).build()?;
    let assignment = layout.assign(&tensors)?;
    assert_eq!((layout.ranks(), tensors.len() / 1000), (1024, 178));
    for at in 0..tensors.len() {
        assert_eq!(
            assignment.holders(at).map(|(share, _)| share.len()).sum::<usize>(),
            2048 * 7168
        );
    }
    Ok(())
}
