//! The attributes that change the number of axes.

use fused_moe::checkpoint::Rules;

use super::job::{Saved, both_ways, fails};
use super::tensor::{Model, concat, distinct, model, stack, weave};
use crate::common::{Outcome, tests};

tests! {
    no_device:
        a_stack_and_its_members_lead_to_each_other,
        stacks_are_joined_in_one_statement,
        a_stack_refuses_gaps,
        a_destination_may_take_part_of_a_stack_only_on_purpose,
        reshape_keeps_the_order,
        rearrange_goes_both_ways,
        a_degree_is_followed_through_a_stack;
}

fn a_stack_and_its_members_lead_to_each_other() -> Outcome {
    let members = distinct::<12>(&[2, 3]);
    for (count, axis) in [(12, 0), (3, 1), (2, 2), (1, 0)] {
        let apart: Model = (0..count).map(|e| (format!("e.{e}.w"), members[e].clone())).collect();
        let stacked = model([("s", &stack(&members[..count], axis))]);
        both_ways(&Rules::parse(&format!("e.*.w -> s, stack={axis}"))?, &apart, &stacked)?;
        both_ways(&Rules::parse(&format!("s -> e.*.w, unstack={axis}"))?, &stacked, &apart)?;
    }
    Ok(())
}

fn stacks_are_joined_in_one_statement() -> Outcome {
    let [a, b, c, d] = distinct(&[2, 3]);
    let apart = model([("g.0", &a), ("g.1", &b), ("u_0", &c), ("u_1", &d)]);
    let stacks = [stack([&a.t(), &b.t()], 0), stack([&c.t(), &d.t()], 0)];
    for axis in 0..3 {
        let rules = Rules::parse(&format!("g.*^T, u[0:2]^T -> s, stack=0, axis={axis}"))?;
        both_ways(&rules, &apart, &model([("s", &concat(&stacks, axis))]))?;
    }
    let saved = Saved::whole(&model([("s", &concat(&stacks, 1))]))?;
    saved.converts("s -> _, u.*, unstack=0, axis=1", &model([("u.0", &c.t()), ("u.1", &d.t())]))
}

fn a_stack_refuses_gaps() -> Outcome {
    let [a] = distinct(&[2]);
    for (keys, text) in [
        (["e.0", "e.2"], "has 2 in the place of 1"),
        (["e.1", "e.2"], "has 1 in the place of 0"),
        (["e.00", "e.01"], "has 00 in the place of 0"),
    ] {
        Saved::whole(&model(keys.map(|key| (key, &a))))?.refuses(
            "e.* -> s, stack=0",
            "pattern",
            text,
        )?;
    }
    let uneven = Saved::whole(&model([("g.0", &a), ("g.1", &a), ("u.0", &a)]))?;
    uneven.refuses("g.*, u.* -> s, stack=0, axis=1", "shape", "[2, 2] and [1, 2]")
}

fn a_destination_may_take_part_of_a_stack_only_on_purpose() -> Outcome {
    let [s] = distinct(&[3, 2]);
    let saved = Saved::whole(&model([("s", &s)]))?;
    let rules = Rules::parse("s -> e.*, unstack=0")?;
    let last = model([("e.2", &s.member(0, 2))]);
    fails(saved.load(&rules, &last, &[]), "pattern", &["only 1 of the 3", "`optional:`"])?;
    let found = saved.load(&rules.clone().allow_skips(), &last, &[])?;
    found.expect(&last)?;
    found.warns(&[r#"<rules>:1: the destination takes only 1 of the 3 of "e.*""#])?;
    fails(saved.load(&rules, &model([("e.3", &s.member(0, 2))]), &[]), "unfilled", &["e.3"])
}

fn reshape_keeps_the_order() -> Outcome {
    let [a] = distinct(&[4, 6]);
    let saved = Saved::whole(&model([("a", &a)]))?;
    let rules = Rules::parse("a^T -> b, reshape='[3, -1, 4]'")?;
    saved.gives(&rules, &model([("b", &a.t().reshape(&[3, 2, 4]))]))?;
    fails(saved.convert(&rules.reversed()), "attribute", &["use `rearrange`"])
}

fn rearrange_goes_both_ways() -> Outcome {
    let [a] = distinct(&[4, 6]);
    for (pattern, result) in [
        ("(e=2 i) h -> e i h", a.reshape(&[2, 2, 6])),
        ("r (i 2) -> (2 i) r", a.gather(&[6, 4], |at| vec![at[1], at[0] % 3 * 2 + at[0] / 3])),
        ("r c -> 1 (c r=4) ()", a.t().reshape(&[1, 24, 1])),
    ] {
        let rules = Rules::parse(&format!("a -> b, rearrange='{pattern}'"))?;
        both_ways(&rules, &model([("a", &a)]), &model([("b", &result)]))?;
    }
    Ok(())
}

fn a_degree_is_followed_through_a_stack() -> Outcome {
    let [g, u] = distinct(&[2, 4]);
    let saved = Saved::whole(&model([("g", &g), ("u", &u)]))?;
    let rules = "g, u -> t, fused_ffn\nt, t -> s, stack=0";
    for (axis, pieces) in [(0, 1), (1, 1), (2, 2)] {
        let fused = weave([&g, &u], 1, pieces);
        saved.loads(rules, &model([("s", &stack([&fused, &fused], 0))]), &[("s", axis, 2)])?;
    }
    let flat = Rules::parse("g, u -> t, fused_ffn\nt -> s, reshape='[-1]'")?;
    let like = model([("s", &concat([&g, &u], 1).reshape(&[16]))]);
    fails(saved.load(&flat, &like, &[("s", 0, 2)]), "shape", &["reshaped"])
}
