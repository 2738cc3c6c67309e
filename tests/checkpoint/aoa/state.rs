//! Optimizer state follows its parameter, however it is spelt.

use fused_moe::DType::BF16;
use fused_moe::checkpoint::{ConvertOptions, LoadOptions, Rules};

use super::job::{Saved, both_ways, fails};
use super::tensor::{Model, Tensor, concat, distinct, model};
use crate::common::{Outcome, tests};

tests! {
    no_device:
        every_spelling_follows_a_transpose_and_a_rename,
        state_that_no_rule_touches_keeps_its_key,
        counters_follow_a_join_and_a_split,
        either_side_may_hold_state_alone,
        a_generated_name_is_a_weight,
        what_a_rule_names_is_a_tensor_of_its_own,
        a_join_needs_the_state_of_every_part,
        state_that_cannot_follow_is_refused,
        a_rename_leaves_no_state_behind,
        spellings_are_limited,
        weights_only_leaves_all_state_out,
        a_master_stands_in_for_its_missing_weight;
}

/// `@` is the name of the parameter `model.@`.
const SPELLINGS: [&str; 14] = [
    "model.@",
    "model.@.w_0",
    "model.@.moment1_0",
    "model.@.ema_0",
    "model.@.exp_avg",
    "model.@.master",
    "model.@_fp32_master_0_moment2_0",
    "optimizer.state.@.exp_avg_sq",
    "optimizer.state.@.momentum_buffer",
    "opt.master_weights.@",
    "chained_0.optimizer.state.exp_avg.model.@",
    "ema.@",
    "ema_state_dict.@",
    "master_params.@",
];

/// A square parameter with all its state, each of other values.
fn with_state(name: &str, change: fn(&Tensor) -> Tensor) -> Model {
    let tensor = |at: usize| change(&Tensor::counting(&[2, 2], 4 * at));
    let keys = SPELLINGS.iter().map(|key| key.replace('@', name));
    keys.enumerate().map(|(at, key)| (key, tensor(at))).collect()
}

fn every_spelling_follows_a_transpose_and_a_rename() -> Outcome {
    let saved = Saved::whole(&with_state("o", Tensor::clone))?;
    saved.gives(&Rules::parse("model.o^T -> model.o")?, &with_state("o", Tensor::t))?;
    saved.gives(&Rules::parse("model.o^T -> model.p.w")?, &with_state("p.w", Tensor::t))
}

fn state_that_no_rule_touches_keeps_its_key() -> Outcome {
    let [a] = distinct(&[2]);
    let [steps] = distinct(&[1]);
    let mut source = with_state("o", Tensor::clone);
    source.extend(model([("b.w_0", &a), ("optimizer_steps", &steps), ("trainer.step", &steps)]));
    let mut wanted = source.clone();
    source.extend(model([("a", &a), ("a.w_0", &a), ("gone", &a), ("gone.exp_avg", &a)]));
    wanted.extend(model([("c", &a.cast(BF16)), ("c.w_0", &a)]));
    let rules = Rules::parse("a -> c, dtype='bfloat16'\ngone -> _")?;
    let found = Saved::whole(&source)?.convert(&rules)?;
    found.expect(&wanted).and(found.warns(&[]))
}

fn counters_follow_a_join_and_a_split() -> Outcome {
    let [a, b] = distinct(&[2]);
    let [step] = distinct(&[]);
    let apart = model([("a", &a), ("b", &b), ("optim.a.step", &step), ("optim.b.step", &step)]);
    let joined = model([("c", &concat([&a, &b], 0)), ("optim.c.step", &step)]);
    both_ways(&Rules::parse("a, b -> c, axis=0")?, &apart, &joined)
}

fn either_side_may_hold_state_alone() -> Outcome {
    let [w, m] = distinct(&[2, 2]);
    let rules = "model.o^T -> model.o";
    let key = "optimizer.state.o.exp_avg";
    let both = Saved::whole(&model([("model.o", &w), (key, &m)]))?;
    both.loads(rules, &model([(key, &m.t())]), &[])?;
    both.loads(rules, &model([("model.o.exp_avg", &m.t())]), &[])?;
    let options = LoadOptions::default().optional("model.o");
    let wanted = model([("model.o", &w.blanked()), (key, &m.t())]);
    let alone = Saved::whole(&model([(key, &m)]))?;
    alone.load_with(&options.rules(Rules::parse(rules)?), &wanted, &[])?.expect(&wanted)
}

fn a_generated_name_is_a_weight() -> Outcome {
    let [w, m, a] = distinct(&[2, 2]);
    let source = model([("linear_0.w_0", &w), ("linear_0.w_0_moment1_0", &m), ("a", &a)]);
    let saved = Saved::whole(&source)?;
    let mut renamed = source.clone();
    renamed.insert("linear_1.w_0".to_owned(), a.clone());
    renamed.remove("a");
    saved.gives(&Rules::parse("a -> linear_1.w_0")?, &renamed)?;
    let wanted = model([("fc0.weight", &w.t()), ("fc0.weight_moment1_0", &m.t()), ("a", &a)]);
    saved.gives(&Rules::parse("linear_$LAYER_ID.w_0^T -> fc$LAYER_ID.weight")?, &wanted)?;
    saved.refuses("a -> b.w_0", "undefined", "optimizer entry")
}

fn what_a_rule_names_is_a_tensor_of_its_own() -> Outcome {
    let [w, e, m] = distinct(&[2, 2]);
    let saved = Saved::whole(&model([("l.0", &w), ("l.0.ema_0", &e), ("opt.l.0.exp_avg", &m)]))?;
    let average = "l.$LAYER_ID.ema_0 -> l.$LAYER_ID\nl.$LAYER_ID -> _";
    saved.converts(average, &model([("l.0", &e)]))?;
    let wanted = model([("l.0", &w.t()), ("l.0.ema_0", &e.t()), ("opt.l.0.exp_avg", &m.t())]);
    saved.gives(&Rules::parse("l.0^T -> l.0\nopt.l.0^T -> opt.l.0")?, &wanted)
}

fn a_join_needs_the_state_of_every_part() -> Outcome {
    let [a, b] = distinct(&[2]);
    let saved = Saved::whole(&model([("a", &a), ("a.exp_avg", &a), ("b", &b)]))?;
    let found = saved.convert(&Rules::parse("a, b -> c, axis=0")?);
    fails(found, "unfilled", &[r#""c.exp_avg" needs "b.exp_avg""#, "--weights-only"])
}

fn state_that_cannot_follow_is_refused() -> Outcome {
    let [w, m] = distinct(&[2, 2]);
    let [flat] = distinct(&[7]);
    for (key, name, tensor) in [
        ("optimizer.state.0.exp_avg", "optimizer.state.0", &m),
        ("linear_0.w_0_moment1_0", "linear_0.w_0", &m),
        ("o.row_var", "o.row_var", &flat),
        ("o_ema", "o_ema", &m),
        ("shadow.o", "shadow.o", &m),
        ("adam.m.o", "adam.m.o", &m),
        ("optimizer.distributed.bucket_0.param", "optimizer.distributed.bucket_0.param", &flat),
    ] {
        let saved = Saved::whole(&model([("o", &w), (key, tensor)]))?;
        let rules = Rules::parse("o^T -> o")?;
        let wanted = model([("o", &w.t()), (key, tensor)]);
        fails(saved.convert(&rules), "stray", &[key, "--weights-only"])?;
        fails(saved.load(&rules, &wanted, &[]), "stray", &[key])?;
        saved.gives(&Rules::parse(&format!("o^T -> o\n{name} -> {name}"))?, &wanted)?;
        let renamed = model([("p", &w), (key, tensor)]);
        saved.loads("o -> p", &renamed, &[])?;
        if name.split(['.', '_']).any(|word| word == "o") {
            saved.refuses("o -> p", "stray", key)?;
        } else {
            saved.converts("o -> p", &renamed)?;
        }
    }
    let saved = Saved::whole(&model([("a", &w), ("a.row_var", &flat), ("b", &m)]))?;
    saved.refuses("a -> t\nb -> a\nt -> b", "stray", "a.row_var")
}

fn a_rename_leaves_no_state_behind() -> Outcome {
    let [w, m] = distinct(&[2, 2]);
    let [count] = distinct(&[]);
    for (key, tensor) in [("o.momentum", &m), ("o.count", &count)] {
        let saved = Saved::whole(&model([("o", &w), (key, tensor)]))?;
        saved.refuses("o -> p", "stray", &format!("{key:?} may belong to \"o\""))?;
        let wanted = model([("p", &w), ("p.state", tensor)]);
        saved.converts(&format!("o -> p\n{key} -> p.state"), &wanted)?;
        saved.converts("o -> p\no -> o", &model([("o", &w), ("p", &w), (key, tensor)]))?;
    }
    Ok(())
}

fn spellings_are_limited() -> Outcome {
    let [w] = distinct(&[1]);
    let keys = (0..256).map(|number| format!("optimizers.{number}.w.exp_avg"));
    let source = keys.chain(["w".to_owned()]).map(|key| (key, w.clone())).collect();
    Saved::whole(&source)?.refuses("w -> v", "limit", "more than 256 ways")
}

fn weights_only_leaves_all_state_out() -> Outcome {
    let [w, m] = distinct(&[2, 2]);
    let [steps] = distinct(&[1]);
    let mut source = with_state("o", Tensor::clone);
    let weights = model([("linear_0.w_0", &w), ("fc.w_0", &w), ("trainer.step", &steps)]);
    source.extend(weights.clone());
    source.extend(model([
        ("optimizer_steps", &steps),
        ("optimizer.state.3.exp_avg", &m),
        ("optimizer.state.3.master", &m),
        ("opt.master_weights.linear_7.w_0", &m),
    ]));
    let saved = Saved::whole(&source)?;
    let options = ConvertOptions::default().weights_only();
    let mut wanted = weights;
    wanted.insert("model.o".into(), source["model.o"].clone());
    saved.convert_with(&options)?.expect(&wanted)?;
    wanted.insert("model.o".into(), source["model.o.ema_0"].t());
    let rules = Rules::parse("model.o.ema_0^T -> model.o\nmodel.o -> _")?;
    saved.convert_with(&options.rules(rules))?.expect(&wanted)
}

fn a_master_stands_in_for_its_missing_weight() -> Outcome {
    let [a, b, m] = distinct(&[2]);
    let source = model([("a.w_0", &a), ("a.moment1_0", &m), ("b.weight.w_0", &b)]);
    let found = Saved::whole(&source)?.convert_with(&ConvertOptions::default().weights_only())?;
    found.expect(&model([("a", &a), ("b.weight", &b)]))
}
