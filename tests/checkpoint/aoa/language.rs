//! What the golden cases leave out: forms of the text, edges of patterns and optimizer entries.

use anyhow::ensure;
use fused_moe::checkpoint::{LoadOptions, Rules};

use super::job::{Saved, both_ways, fails};
use super::tensor::{Tensor, concat, distinct, model, stack};
use crate::common::{Outcome, tests};

tests! {
    no_device:
        variants_of_a_file_read_the_same,
        tensors_may_be_named_like_added_attributes,
        a_placeholder_may_touch_other_digits,
        ids_and_ranges_compose,
        scalars_and_empty_tensors_move,
        optimizer_entries_follow_a_stack,
        a_missing_or_misshapen_entry_is_an_error,
        optional_tensors_may_stay_unfilled,
        a_remove_excuses_an_unused_tensor,
        reversing_twice_changes_nothing;
}

fn variants_of_a_file_read_the_same() -> Outcome {
    let [a, b] = distinct(&[1, 2]);
    let saved = Saved::whole(&model([("a", &a), ("b", &b)]))?;
    let wanted = model([("d", &concat([&a, &b], 0).t())]);
    let plain = "a, b -> c, axis=0\n# größer\nc -> d, permute='[-1, 0]'\n";
    let folder = tempfile::tempdir()?;
    for text in [
        plain.to_owned(),
        format!("\u{FEFF}{plain}"),
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace('\n', " \t\n\n"),
        plain.replace(' ', "\t"),
        plain.replace(' ', "").replace('\'', "\""),
        plain.trim_end().to_owned(),
    ] {
        let path = folder.path().join("rules.aoa");
        std::fs::write(&path, &text)?;
        for rules in [Rules::parse(&text)?, Rules::from_file(&path)?] {
            saved.convert(&rules)?.expect(&wanted)?;
        }
    }
    Ok(())
}

fn tensors_may_be_named_like_added_attributes() -> Outcome {
    let [a] = distinct(&[2]);
    let rules =
        Rules::parse("stack -> reshape, unstack, axis=0\nreshape, unstack -> rearrange, stack=0")?;
    both_ways(&rules, &model([("stack", &a)]), &model([("rearrange", &a.reshape(&[2, 1]))]))
}

fn a_placeholder_may_touch_other_digits() -> Outcome {
    let [a, b, c] = distinct(&[1]);
    let saved = Saved::whole(&model([("l100", &a), ("l11", &b), ("l10x", &c)]))?;
    saved.converts("l$LAYER_ID0 -> m$LAYER_ID", &model([("m10", &a), ("l11", &b), ("l10x", &c)]))
}

fn ids_and_ranges_compose() -> Outcome {
    let [a, b] = distinct(&[2]);
    let rules = Rules::parse("l.$LAYER_ID.p[3:5] -> l.$LAYER_ID.all, axis=0")?;
    both_ways(
        &rules,
        &model([("l.4.p_3", &a), ("l.4.p_4", &b)]),
        &model([("l.4.all", &concat([&a, &b], 0))]),
    )
}

fn scalars_and_empty_tensors_move() -> Outcome {
    let [a, b] = distinct(&[]);
    let [empty] = distinct(&[0, 2]);
    let [full] = distinct(&[3, 2]);
    let rules = Rules::parse("a^T, b -> v, stack=0\ne^T -> x, y, axis=0")?;
    let none = Tensor::counting(&[1, 0], 0);
    let results = model([("v", &stack([&a, &b], 0)), ("x", &none), ("y", &none)]);
    both_ways(&rules, &model([("a", &a), ("b", &b), ("e", &empty)]), &results)?;
    let saved = Saved::whole(&model([("e", &empty), ("f", &full)]))?;
    saved.converts("e, f, e -> g, axis=0", &model([("g", &full)]))
}

fn optimizer_entries_follow_a_stack() -> Outcome {
    let [a, b, m, n] = distinct(&[2, 3]);
    let [p] = distinct(&[1]);
    let apart = model([
        ("e.0", &a),
        ("e.1", &b),
        ("e.0.moment2_0", &m),
        ("e.1.moment2_0", &n),
        ("e.0.beta2_pow_acc_0", &p),
        ("e.1.beta2_pow_acc_0", &p),
    ]);
    let stacked = model([
        ("s", &stack([&a.t(), &b.t()], 0)),
        ("s.moment2_0", &stack([&m.t(), &n.t()], 0)),
        ("s.beta2_pow_acc_0", &p),
    ]);
    let rules = Rules::parse("e.*^T -> s, stack=0")?;
    Saved::whole(&apart)?.load(&rules, &stacked, &[("s", 0, 2)])?.expect(&stacked)?;
    Saved::whole(&stacked)?.load(&rules.reversed(), &apart, &[])?.expect(&apart)?;

    let only_powers = Saved::whole(&model([("a.beta1_pow_acc_0", &p)]))?;
    only_powers.loads("a^T, a -> b, axis=1", &model([("b.beta1_pow_acc_0", &p)]), &[])
}

fn a_missing_or_misshapen_entry_is_an_error() -> Outcome {
    let [a] = distinct(&[2, 3]);
    let saved = Saved::whole(&model([("a", &a), ("a.w_0", &a.t()), ("b.w_0", &a)]))?;
    let rules = Rules::parse("a^T -> c")?;
    for (key, kind, text) in [
        ("c.moment1_0", "unfilled", r#"needs "a.moment1_0""#),
        ("c.beta1_pow_acc_0", "unfilled", r#"needs "a.beta1_pow_acc_0""#),
        ("b", "unfilled", r#"needs "b""#),
        ("c.w_0", "shape", "a .w_0 entry is [3, 2], and its parameter [2, 3]"),
    ] {
        fails(saved.load(&rules, &model([(key, &a.t())]), &[]), kind, &[text])?;
    }
    saved.refuses("a, b -> c, axis=0", "unfilled", r#""c" needs "b""#)
}

fn optional_tensors_may_stay_unfilled() -> Outcome {
    let [a] = distinct(&[2]);
    let options =
        LoadOptions::default().optional("*.w_0").optional("new").rules(Rules::parse("a -> b")?);
    let wanted = model([("b", &a), ("b.w_0", &a.blanked()), ("new", &a.blanked())]);
    Saved::whole(&model([("a", &a)]))?.load_with(&options, &wanted, &[])?.expect(&wanted)
}

fn a_remove_excuses_an_unused_tensor() -> Outcome {
    let [a] = distinct(&[2]);
    let saved = Saved::whole(&model([("a", &a), ("old", &a), ("old.w_0", &a)]))?;
    let wanted = model([("b", &a)]);
    let load =
        |rules| saved.load_with(&LoadOptions::default().rules(Rules::parse(rules)?), &wanted, &[]);
    ensure!(load("a -> b").is_err_and(|error| error.to_string().contains("old")));
    load("a -> b\nold -> _")?.expect(&wanted)
}

fn reversing_twice_changes_nothing() -> Outcome {
    let [a] = distinct(&[2]);
    let rules = Rules::parse("a -> b, reshape='[1, 2]'")?.reversed().reversed();
    Saved::whole(&model([("a", &a)]))?.gives(&rules, &model([("b", &a.reshape(&[1, 2]))]))
}
