//! Where rules mean what they say, and Paddle 3.3.1 does something else.

use fused_moe::DType::{BF16, F16};
use fused_moe::checkpoint::Rules;

use super::job::{Saved, both_ways, fails};
use super::tensor::{Tensor, concat, distinct, model, weave};
use crate::common::{Outcome, tests};

tests! {
    no_device:
        comments_and_attributes_in_any_order_are_read,
        a_shape_unlike_the_declared_one_is_refused,
        only_shards_on_the_fused_axis_count,
        an_unclear_degree_is_refused,
        patterns_compose,
        placeholders_work_in_add_and_remove,
        optimizer_entries_are_never_cast,
        beta_powers_follow_the_first_element,
        a_remove_alters_no_value,
        inferred_outputs_are_the_unread_bindings,
        fusing_refuses_what_it_would_scramble,
        macros_hide_no_tensor,
        casts_are_checked_where_they_stand,
        every_statement_reverses,
        every_reader_of_a_tensor_gets_its_data;
}

const HEADS: &str = "num_heads=4, num_key_value_groups=2";

fn comments_and_attributes_in_any_order_are_read() -> Outcome {
    let [a, b] = distinct(&[2, 3]);
    let [q] = distinct(&[1, 8]);
    let rules = format!(
        "# a comment\n\np[0:2]^T -> p, axis=0 # another\n\
         p -> p, dst_dtype='float16', src_dtype='float32'\nq -> q, {HEADS}, fused_qkv_old"
    );
    let wanted = model([("p", &concat([&a.t(), &b.t()], 0).cast(F16)), ("q", &q)]);
    Saved::whole(&model([("p_0", &a), ("p_1", &b), ("q", &q)]))?.converts(&rules, &wanted)
}

fn a_shape_unlike_the_declared_one_is_refused() -> Outcome {
    let [a] = distinct(&[2, 4]);
    let [b] = distinct(&[2, 3]);
    let saved = Saved::whole(&model([("a", &a), ("b", &b)]))?;
    for (key, like) in [("c", a.t()), ("c", b.clone()), ("a", a.t())] {
        let found = saved.load(&Rules::parse("a -> c")?, &model([(key, &like)]), &[]);
        fails(found, "shape", &[&format!("{:?}, but gets [2, 4]", like.shape)])?;
    }
    saved.refuses("a, b -> c, axis=0", "shape", "[2, 4] and [2, 3] cannot be joined")
}

fn only_shards_on_the_fused_axis_count() -> Outcome {
    let [g, u] = distinct(&[4, 4]);
    let plain = concat([&g, &u], 1);
    let woven = weave([&g, &u], 1, 2);
    let parts = model([("g", &g), ("u", &u)]);
    let saved = Saved::whole(&parts)?;
    saved.loads("g, u -> f, fused_ffn", &model([("f", &plain)]), &[("f", 0, 2)])?;
    let stacked = "g, u -> t, fused_ffn\nt, t -> f, axis=0";
    saved.loads(stacked, &model([("f", &concat([&plain, &plain], 0))]), &[("f", 0, 2)])?;
    Saved::new(&model([("f", &woven.t())]), &[("f", 0, 2)])?
        .converts("f^T -> g, u, fused_ffn", &parts)
}

fn an_unclear_degree_is_refused() -> Outcome {
    let [g, u] = distinct(&[2, 4]);
    let saved = Saved::whole(&model([("g", &g), ("u", &u)]))?;
    let f = concat([&g, &u], 1);
    let copied = Rules::parse("g, u -> f, fused_ffn\nf -> h")?;
    let found = saved.load(&copied, &model([("f", &f), ("h", &f)]), &[("f", 1, 2)]);
    fails(found, "shape", &["1 shards in one tensor of the destination, and 2 in another"])?;
    let joined = Rules::parse("g, u -> t, fused_ffn\nt, t -> f, axis=1")?;
    let wide = model([("f", &concat([&f, &f], 1))]);
    fails(saved.load(&joined, &wide, &[("f", 1, 2)]), "shape", &["joined, split or reshaped"])?;
    saved.load(&joined, &wide, &[("f", 0, 2)])?.expect(&wide)?;

    let entries = model([("f.w_0", &f), ("f.moment1_0", &f)]);
    let found = Saved::new(&entries, &[("f.w_0", 1, 2)])?.load(
        &Rules::parse("f -> f, fused_ffn")?,
        &entries,
        &[],
    );
    fails(found, "shape", &["1 shards in one tensor of the source, and 2 in another"])
}

fn patterns_compose() -> Outcome {
    let [a, b, c] = distinct(&[2, 3]);
    let saved =
        Saved::whole(&model([("l.01.e.2.w", &a), ("l.01.e.10.w", &b), ("l.02.e.2.w", &c)]))?;
    let all = model([("l.01.all", &concat([&a.t(), &b.t()], 0)), ("l.02.all", &c.t())]);
    saved.converts("l.$LAYER_ID.e.*.w^T -> l.$LAYER_ID.all, axis=0", &all)?;
    let moved = model([("m.00.2", &a.t()), ("m.00.10", &b.t()), ("m.01.2", &c.t())]);
    saved
        .converts("l.$LAYER_ID_OFFSET.e.$EXPERT_ID.w^T -> m.$LAYER_ID_OFFSET.$EXPERT_ID", &moved)?;
    saved.refuses(
        "l.$LAYER_ID.w -> m.$LAYER_ID.$EXPERT_ID",
        "pattern",
        "different placeholders",
    )?;
    let twice = Saved::whole(&model([("x1.1", &a), ("x1.2", &b)]))?;
    twice.converts("x$LAYER_ID.$LAYER_ID -> y$LAYER_ID", &model([("y1", &a), ("x1.2", &b)]))
}

fn placeholders_work_in_add_and_remove() -> Outcome {
    let [a, b] = distinct(&[2]);
    let saved = Saved::whole(&model([("l.0.old", &a), ("w", &b)]))?;
    let rules = "l.$LAYER_ID.old -> _\n_ -> l.$LAYER_ID.new";
    saved.loads(
        rules,
        &model([("l.7.new", &a.blanked()), ("l.0.old", &a.blanked()), ("w", &b)]),
        &[],
    )?;
    saved.converts(rules, &model([("w", &b)]))
}

fn optimizer_entries_are_never_cast() -> Outcome {
    let [w, m] = [1, 1001].map(|first| Tensor::counting(&[2, 2], first));
    let saved = Saved::whole(&model([("w", &w), ("w.moment1_0", &m)]))?;
    let cast = "w -> v, dtype='bfloat16'";
    saved.loads(cast, &model([("v", &w.cast(BF16)), ("v.moment1_0", &m)]), &[])?;
    let narrow = model([("v.moment1_0", &m.cast(BF16))]);
    fails(saved.load(&Rules::parse(cast)?, &narrow, &[]), "dtype", &["v.moment1_0"])?;

    let mixed = Saved::whole(&model([("w", &w.cast(BF16)), ("w.w_0", &w)]))?;
    let half = w.slice(0, 1, 1);
    let added = Tensor::counting(&[1], 0).blanked();
    let wanted =
        model([("b", &half.cast(BF16)), ("b.w_0", &half), ("new.beta1_pow_acc_0", &added)]);
    mixed.loads("w -> a, b, axis=0\n_ -> new", &wanted, &[])
}

fn beta_powers_follow_the_first_element() -> Outcome {
    let [a, b] = distinct(&[2, 2]);
    let [p, q] = distinct(&[1]);
    let saved = Saved::whole(&model([
        ("a", &a),
        ("b", &b),
        ("a.beta1_pow_acc_0", &p),
        ("b.beta1_pow_acc_0", &q),
        ("a.beta2_pow_acc_0", &p),
        ("b.beta2_pow_acc_0", &p),
    ]))?;
    let wanted = model([("c.beta1_pow_acc_0", &q), ("c.beta2_pow_acc_0", &p)]);
    for (rules, warnings) in [
        ("b, a -> c, axis=0", &["c.beta1_pow_acc_0"][..]),
        ("a, b, a -> t, axis=0\nt -> _, u, axis=0\nu^T -> c", &["c.beta1_pow_acc_0"]),
        ("a, b -> t, axis=0\nt^T -> _, c, axis=1", &[]),
        ("a, b -> t, stack=1\nt -> _, c, unstack=1", &[]),
    ] {
        let found = saved.load(&Rules::parse(rules)?, &wanted, &[])?;
        found.expect(&wanted).and(found.warns(warnings)).map_err(|error| error.context(rules))?;
    }
    Ok(())
}

fn a_remove_alters_no_value() -> Outcome {
    let [a] = distinct(&[2]);
    let saved = Saved::whole(&model([("a", &a)]))?;
    for rules in ["a -> b\na -> _", "a -> _\na -> b"] {
        saved.loads(rules, &model([("a", &a.blanked()), ("b", &a)]), &[])?;
    }
    Ok(())
}

fn inferred_outputs_are_the_unread_bindings() -> Outcome {
    let [a, b] = distinct(&[2]);
    let saved = Saved::whole(&model([("a", &a), ("b", &b)]))?;
    saved.converts("b -> a\na -> _", &model([("a", &b)]))?;
    saved.converts("a -> c, axis=0", &model([("b", &b), ("c", &a)]))?;
    saved.converts("a -> t\nt -> _", &model([("b", &b)]))?;
    saved.converts("a -> _, c, axis=0", &model([("b", &b), ("c", &a.slice(0, 1, 1))]))
}

fn fusing_refuses_what_it_would_scramble() -> Outcome {
    let [q, k, f] = [8, 2, 8].map(|len| Tensor::counting(&[1, len], 0));
    let saved = Saved::new(&model([("q", &q), ("k", &k), ("f", &f)]), &[("f", 1, 4)])?;
    for (rules, kind, text) in [
        ("q, k -> x, fused_ffn".to_owned(), "shape", "[8, 2]"),
        (format!("q, k, k -> x, fused_qkv_old, {HEADS}"), "shape", "[8, 2, 2]"),
        (format!("f -> x, fused_qkv_old, {HEADS}"), "shape", "4 shards"),
        (format!("q -> x, fused_qkv, {HEADS}"), "attribute", "three tensors and one"),
        ("q, q -> x, fused_ffn, dtype='float16'".to_owned(), "attribute", "`dtype`"),
    ] {
        saved.refuses(&rules, kind, text)?;
    }
    let wanted = model([("x", &weave([&q, &k, &k], 1, 2)), ("f", &f)]);
    saved.converts(&format!("q, k, k -> x, fused_qkv, {HEADS}"), &wanted)
}

fn macros_hide_no_tensor() -> Outcome {
    let [q, other] = distinct(&[1, 4]);
    let [k] = distinct(&[1, 2]);
    let bystanders = model([("q.10", &other), ("a_transpose_tmp", &other)]);
    let mut source = model([("q.1", &q), ("a", &k.t())]);
    let mut wanted = model([("f", &weave([&q, &k, &k], 1, 2))]);
    source.extend(bystanders.clone());
    wanted.extend(bystanders);
    Saved::whole(&source)?.converts(&format!("q.1, a^T, a^T -> f, fused_qkv, {HEADS}"), &wanted)
}

fn casts_are_checked_where_they_stand() -> Outcome {
    let [a, b] = distinct(&[2]);
    let saved = Saved::whole(&model([("a", &a), ("b", &b.cast(BF16))]))?;
    let wanted = model([("c", &concat([&a, &b], 0).cast(BF16))]);
    saved.converts("a -> t, dtype='bfloat16'\nt, b -> c, axis=0", &wanted)?;
    saved.refuses("a, b -> c, axis=0", "dtype", "f32 and bf16")?;
    saved.refuses("a -> c, src_dtype='float16', dst_dtype='float32'", "dtype", "input is f32")?;
    let rules = Rules::parse("a -> c, dtype='bfloat16'")?;
    fails(saved.load(&rules, &model([("c", &a.cast(F16))]), &[]), "dtype", &["gets bf16"])
}

fn every_statement_reverses() -> Outcome {
    let [g, u, q] = distinct(&[2, 4]);
    let [k, v] = distinct(&[2, 2]);
    let parts = model([("g", &g), ("u", &u), ("q", &q), ("k", &k), ("v", &v)]);
    let fused = model([("f", &weave([&g, &u], 1, 2)), ("w", &weave([&q, &k, &v], 1, 2))]);
    let cuts = [("f", 1, 2), ("w", 1, 2)];
    let fuse = format!("g, u -> f, fused_ffn\nq, k, v -> w, fused_qkv_old, {HEADS}");
    Saved::new(&fused, &cuts)?.gives(&Rules::parse(&fuse)?.reversed(), &parts)?;
    let unfuse = format!("f -> g, u, fused_ffn\nw -> q, k, v, fused_qkv_old, {HEADS}");
    Saved::whole(&parts)?
        .load(&Rules::parse(&unfuse)?.reversed(), &fused, &cuts)?
        .expect(&fused)?;

    let experts = model([("e.2", &g), ("e.10", &u)]);
    let joined = Saved::whole(&model([("all", &concat([&g.t(), &u.t()], 0))]))?;
    joined
        .load(&Rules::parse("e.*^T -> all, axis=0")?.reversed(), &experts, &[])?
        .expect(&experts)?;

    let [high, low] = [["l.1", "l.2", "l.3"], ["l.0", "l.1", "l.2"]]
        .map(|[a, b, c]| model([(a, &g), (b, &u), (c, &q)]));
    both_ways(&Rules::parse("l.$LAYER_ID_OFFSET -> l.$LAYER_ID_OFFSET")?, &high, &low)
}

fn every_reader_of_a_tensor_gets_its_data() -> Outcome {
    let [a] = distinct(&[2, 2]);
    let [p] = distinct(&[1]);
    let saved = Saved::whole(&model([("a", &a), ("a.beta1_pow_acc_0", &p)]))?;
    let wanted = model([
        ("a", &a),
        ("b", &a.t()),
        ("c", &a),
        ("x.beta1_pow_acc_0", &p),
        ("y.beta1_pow_acc_0", &p),
    ]);
    saved.loads("a^T -> b\na -> c\na -> x, y, axis=0", &wanted, &[])
}
