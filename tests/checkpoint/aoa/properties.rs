//! Random programs against the element-wise reference.

use fastrand::Rng;
use fused_moe::DType::{F16, F32};
use fused_moe::checkpoint::Rules;
use proptest::prelude::*;

use super::job::{Cut, Saved};
use super::tensor::{Model, Tensor, concat, distinct, model, stack, weave};
use crate::common::property::for_values;
use crate::common::{Outcome, tests};

tests! {
    no_device:
        results_equal_the_reference,
        a_program_and_its_reverse_are_the_identity,
        sharding_does_not_change_the_result,
        fused_layouts_depend_on_their_own_axis_alone;
}

/// `check` gets a number of statements, which shrinks.
fn for_random(count: u32, check: impl Fn(&mut Rng, usize) -> Outcome) -> Outcome {
    let strategy = (any::<u64>().no_shrink(), 1..14usize);
    for_values(count, strategy, |(seed, statements)| check(&mut Rng::with_seed(seed), statements))
}

/// A program, and what it does. Each tensor is read at most once.
struct Program {
    text: String,
    source: Model,
    results: Model,
    names: usize,
}

fn divisor(rng: &mut Rng, len: usize) -> usize {
    rng.choice((1..=len).filter(|n| len.is_multiple_of(*n)).collect::<Vec<_>>()).unwrap()
}

/// At most `most` lengths whose product is `len`.
fn factors(rng: &mut Rng, len: usize, most: usize) -> Vec<usize> {
    if most == 1 || rng.bool() {
        return vec![len];
    }
    let first = divisor(rng, len);
    [vec![first], factors(rng, len / first, most - 1)].concat()
}

fn shuffled(rng: &mut Rng, len: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..len).collect();
    rng.shuffle(&mut order);
    order
}

impl Program {
    fn random(rng: &mut Rng, statements: usize, reversible: bool) -> Self {
        let shape: Vec<_> =
            (0..rng.usize(1..4)).map(|_| rng.choice([1, 2, 3, 4, 6, 8]).unwrap()).collect();
        // The numbers stay below 2048, which f16 holds exactly.
        let [a, b, c] = distinct(&shape);
        let source = model([("a", &a), ("b", &b), ("c", &c)]);
        let mut this = Self { text: String::new(), results: source.clone(), source, names: 0 };
        (0..statements).for_each(|_| this.add_statement(rng, reversible));
        this
    }

    fn add_statement(&mut self, rng: &mut Rng, reversible: bool) {
        let key = rng.choice(self.results.keys().collect::<Vec<_>>()).unwrap().clone();
        let mut x = self.results.remove(&key).unwrap();
        let mut left = key;
        if rng.usize(..4) == 0 {
            x = x.t();
            left += "^T";
        }
        let axes = x.shape.len();
        let axis = rng.usize(..x.shape.len());
        let (attributes, outputs) = match rng.usize(..10) {
            0 => {
                let order = shuffled(rng, axes);
                (format!("permute='{order:?}'"), vec![x.permute(&order)])
            }
            1 | 2 => {
                let count = divisor(rng, x.shape[axis]);
                (format!("axis={axis}"), x.split(axis, count))
            }
            3 | 4 => {
                let parts = self.partners(rng, x, &mut left, (!reversible).then_some(axis));
                (format!("axis={axis}"), vec![concat(&parts, axis)])
            }
            5 if axes < 5 => {
                let parts = self.partners(rng, x, &mut left, None);
                let axis = rng.usize(..=axes);
                (format!("stack={axis}"), vec![stack(&parts, axis)])
            }
            6 if axes > 1 && x.shape[axis] < 9 => {
                (format!("unstack={axis}"), (0..x.shape[axis]).map(|n| x.member(axis, n)).collect())
            }
            7 => {
                let (to, names) = if x.dtype == F32 { (F16, [32, 16]) } else { (F32, [16, 32]) };
                (
                    format!("src_dtype='float{}', dst_dtype='float{}'", names[0], names[1]),
                    vec![x.cast(to)],
                )
            }
            8 if !reversible => {
                let shape = factors(rng, x.bits.len(), 4);
                (format!("reshape='{shape:?}'"), vec![x.reshape(&shape)])
            }
            _ => rearrange(rng, &x),
        };
        self.names += 1;
        let name = format!("t{}", self.names);
        self.text += &format!("{left} -> {name}[0:{}], {attributes}\n", outputs.len());
        self.results
            .extend(outputs.into_iter().enumerate().map(|(n, x)| (format!("{name}_{n}"), x)));
    }

    /// Takes up to three more tensors like `first`. They may differ on the `free` axis.
    fn partners(
        &mut self,
        rng: &mut Rng,
        first: Tensor,
        left: &mut String,
        free: Option<usize>,
    ) -> Vec<Tensor> {
        let fits = |x: &Tensor| {
            let same = |axis: usize| Some(axis) == free || x.shape[axis] == first.shape[axis];
            x.dtype == first.dtype
                && x.shape.len() == first.shape.len()
                && (0..x.shape.len()).all(same)
        };
        let mut keys: Vec<_> =
            self.results.iter().filter(|(_, x)| fits(x)).map(|(k, _)| k.clone()).collect();
        rng.shuffle(&mut keys);
        let mut parts = vec![first];
        for key in keys.iter().take(rng.usize(1..4)) {
            *left += &format!(", {key}");
            parts.extend(self.results.remove(key));
        }
        parts
    }

    fn check(&self, test: impl FnOnce(Rules) -> Outcome) -> Outcome {
        let about = format!("on {:?}:\n{}", self.source["a"].shape, self.text);
        test(Rules::parse(&self.text)?).map_err(|error| error.context(about))
    }
}

fn rearrange(rng: &mut Rng, x: &Tensor) -> (String, Vec<Tensor>) {
    let mut split = Vec::new();
    let mut from = String::new();
    for &len in &x.shape {
        from += "(";
        for factor in factors(rng, len, 3) {
            from += &format!("f{}={factor} ", split.len());
            split.push(factor);
        }
        from += ")";
    }
    let order = shuffled(rng, split.len());
    let mut merged = Vec::new();
    let mut to = String::new();
    for group in order.chunks(rng.usize(order.len().div_ceil(5)..=order.len())) {
        merged.push(group.iter().map(|&factor| split[factor]).product());
        to += &format!("({})", group.iter().map(|f| format!("f{f}")).collect::<Vec<_>>().join(" "));
    }
    (
        format!("rearrange='{from} -> {to}'"),
        vec![x.reshape(&split).permute(&order).reshape(&merged)],
    )
}

/// Shards may be uneven or empty.
fn any_cuts<'a>(rng: &mut Rng, model: &'a Model) -> Vec<Cut<'a>> {
    model.iter().map(|(key, x)| (&**key, rng.usize(..x.shape.len()), rng.usize(1..5))).collect()
}

fn results_equal_the_reference() -> Outcome {
    for_random(48, |rng, statements| {
        let program = Program::random(rng, statements, false);
        program.check(|rules| Saved::whole(&program.source)?.gives(&rules, &program.results))
    })
}

fn a_program_and_its_reverse_are_the_identity() -> Outcome {
    for_random(48, |rng, statements| {
        let program = Program::random(rng, statements, true);
        program.check(|rules| {
            let (there, _) = Saved::whole(&program.source)?.converted(&rules)?;
            there.gives(&rules.reversed(), &program.source)
        })
    })
}

fn sharding_does_not_change_the_result() -> Outcome {
    for_random(48, |rng, statements| {
        let program = Program::random(rng, statements, false);
        let (from, to) = (any_cuts(rng, &program.source), any_cuts(rng, &program.results));
        program.check(|rules| {
            let found = Saved::new(&program.source, &from)?.load(&rules, &program.results, &to)?;
            found
                .expect(&program.results)
                .map_err(|error| error.context(format!("{from:?} to {to:?}")))
        })
    })
}

fn fused_layouts_depend_on_their_own_axis_alone() -> Outcome {
    for_random(48, |rng, _| {
        let axis = rng.usize(..2);
        let queries = rng.usize(1..4);
        let heads = format!("num_heads={}, num_key_value_groups=4", 4 * queries);
        let (layout, lens) = match rng.bool() {
            true => ("fused_ffn".to_owned(), vec![8, 8]),
            false => (format!("fused_qkv_old, {heads}"), vec![8 * queries, 8, 8]),
        };
        let part =
            |(n, &len)| Tensor::counting(&if axis == 0 { [len, 4] } else { [4, len] }, 100 * n);
        let parts: Vec<_> = lens.iter().enumerate().map(part).collect();
        let [from, to] = [(); 2].map(|()| ("f", rng.usize(..2), 1 << rng.usize(..3)));
        let fused = |(_, cut, count): Cut| weave(&parts, axis, if cut == axis { count } else { 1 });
        let saved = Saved::new(&model([("f", &fused(from))]), &[from])?;
        saved.loads(
            &format!("f -> f, {layout}, axis={axis}"),
            &model([("f", &fused(to))]),
            &[to],
        )?;
        if parts.len() == 2 {
            return Ok(());
        }
        let by_group = format!(
            "f -> p[0:3], {layout}, axis={axis}\np[0:3] -> f, fused_qkv, {heads}, axis={axis}"
        );
        saved.loads(&by_group, &model([("f", &weave(&parts, axis, 4))]), &[to])
    })
}
