//! `bias_grad` and `bias_row_weights_grad`.

use fused_moe::DType::{self, BF16, F32, I32};
use fused_moe::ops::{self, BiasOptions, Groups, Plan};

use crate::common::gradient::{Exact, exact};
use crate::common::ops::Routing;
use crate::common::{Array, Outcome, Placed, Stage, tolerance, typed};
use crate::reference::bias::{add_bias_grad, add_row_weights_grad};
use crate::table::cases::Case;
use crate::table::random::{floats, pick, signed};
use crate::table::traffic::{Job, Limits};
use crate::table::{Op, Run};

pub fn rows() -> Vec<Op> {
    let sums: Run = |stage, case| bias_grad(stage, case, Kind::Gathered);
    let dots: Run = |stage, case| row_weights_grad(stage, case, Kind::Gathered);
    let gathered_sums = Op::new("bias_grad/gathered", sums).any_rows("row_weights");
    vec![
        Op::new("bias_grad", |stage, case| any_dense(stage, case, bias_grad))
            .any_rows("dout")
            .no_benchmark(),
        Op { small: &["bias_grad_finish"], ..gathered_sums }
            .bulk_in_forms("bias_grad", |job| forms(job, "bias_grad", bias_grad, 1.06)),
        Op::new("bias_row_weights_grad", |stage, case| any_dense(stage, case, row_weights_grad))
            .no_benchmark(),
        Op::new("bias_row_weights_grad/gathered", dots)
            .any_rows("drow_weights")
            .bulk_in_forms("bias_row_weights_grad", |job| {
                forms(job, "bias_row_weights_grad", row_weights_grad, 1.26)
            }),
    ]
}

/// How an op gets its groups and their rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Offsets,
    Whole,
    Plan,
    Gathered,
}

type Check = fn(&mut Stage<'_>, Case, Kind) -> Outcome;

fn any_dense(stage: &mut Stage<'_>, case: Case, check: Check) -> Outcome {
    let kind =
        stage.vary(Kind::Offsets, |rng| pick(rng, &[Kind::Offsets, Kind::Whole, Kind::Plan]));
    check(stage, case, kind)
}

/// Costs are counted on one whole chunk of rows. That takes long, so the first model and the
/// narrowest stand for all.
fn forms(job: &mut Job<'_>, name: &str, check: Check, traffic: f64) -> Outcome {
    if !job.is_full_size && !job.is_first() && job.model.hidden > 2560 {
        return Ok(());
    }
    let ids = Array::from_fn(I32, [112, 1], |_, _| 0);
    let one_chunk = Routing { ids, experts: 1, alignment: 1, capacity: None };
    let routing = if job.is_full_size { Routing::clone(&job.routing) } else { one_chunk };
    [F32, BF16].into_iter().try_for_each(|dtype| {
        let limits = Limits { traffic, ..Limits::USUAL };
        let case = Case::of(&routing, job.model.hidden, [dtype; 2]);
        let run = |stage: &mut Stage<'_>, case| check(stage, case, Kind::Gathered);
        job.check_with(&routing, limits, format!("{name}, {dtype}"), case, run)
    })
}

/// What an op's [`Groups`] borrow.
enum Bounds {
    Offsets(Placed),
    Whole(usize),
    Plan(Plan),
}

/// The operands that both ops share.
struct Rows {
    bounds: Bounds,
    groups: usize,
    row_group: Vec<Option<usize>>,
    /// The row of `dout` that each row stands for, if they are gathered.
    row_token: Option<Vec<i64>>,
    values: Array,
    dout: Placed,
}

/// Random values, and NaN in the rows that are not `live`.
fn draw(stage: &mut Stage<'_>, dtype: DType, live: &[bool], cols: usize) -> Array {
    stage.draw(dtype, [live.len(), cols], |rng, dtype, shape| {
        floats(dtype, shape, |r, _| if live[r] { 0.3 + signed(rng) } else { f32::NAN })
    })
}

impl Rows {
    fn new(stage: &mut Stage<'_>, case: Case, kind: Kind) -> Outcome<Self> {
        let routing = stage.routing(case);
        let tables = routing.tables();
        let spare = stage.vary(0, |rng| rng.usize(..3));
        let mut row_group = vec![None; tables.row_token.len() + spare];
        for (e, pair) in tables.offsets.windows(2).enumerate() {
            // A plan's padding belongs to no group.
            let end = if kind == Kind::Offsets { pair[1] } else { pair[0] + tables.counts[e] };
            row_group[pair[0] as usize..end as usize].fill(Some(e));
        }
        let bounds = match kind {
            Kind::Offsets => {
                // They must have no gaps.
                let tight = &mut Stage::tight(stage.ctx);
                let offsets = Array::column(I32, &tables.offsets);
                Bounds::Offsets(match stage.probe {
                    Some(_) => stage.named("offsets").input(&offsets)?,
                    None => tight.input(&offsets)?,
                })
            }
            Kind::Whole => {
                row_group = vec![Some(0); case.rows];
                Bounds::Whole(case.rows)
            }
            Kind::Plan | Kind::Gathered => Bounds::Plan(stage.make_plan(&routing)?),
        };
        let groups = if kind == Kind::Whole { 1 } else { routing.experts };
        let row_token = (kind == Kind::Gathered).then_some(tables.row_token);
        let live = match row_token {
            Some(_) => tables.slot_row.iter().map(|rows| rows.iter().any(|&r| r >= 0)).collect(),
            None => Vec::from_iter(row_group.iter().map(Option::is_some)),
        };
        let values = draw(stage, case.types[0], &live, case.cols);
        let dout = stage.named("dout").input(&values)?;
        Ok(Self { bounds, groups, row_group, row_token, values, dout })
    }

    fn groups(&self) -> Groups<'_> {
        match &self.bounds {
            Bounds::Offsets(offsets) => Groups::from_offsets(offsets.view()),
            Bounds::Whole(rows) => Groups::whole(*rows),
            Bounds::Plan(plan) => plan.into(),
        }
    }

    fn options<'a>(&self) -> BiasOptions<'a> {
        let options = BiasOptions::default();
        if self.row_token.is_some() { options.gather() } else { options }
    }

    fn live(&self) -> Vec<bool> {
        self.row_group.iter().map(Option::is_some).collect()
    }

    /// With these many bytes more for each row and each element of a bias.
    fn least_bytes(&self, per_row: usize, per_bias: usize) -> usize {
        let mut groups = Vec::from_iter(self.row_group.iter().flatten());
        let bytes = groups.len() * (self.values.cols * self.values.dtype.size() + per_row);
        groups.dedup();
        bytes + groups.len() * self.values.cols * per_bias
    }

    /// Holds `found` to what `add` makes of the rows' values, `operand` and `before`, within the
    /// error that the magnitudes of the terms allow.
    fn expect(
        &self,
        found: &Array,
        operand: &Array,
        before: &Array,
        add: impl Fn(&Exact, &Exact, &mut Exact),
    ) -> Outcome {
        let result = |of: fn(&Array) -> Exact| {
            let values = of(&self.values);
            let token_values =
                |&token: &i64| values.get(token as usize).cloned().unwrap_or_default();
            let gathered =
                self.row_token.as_ref().map(|all| all.iter().map(token_values).collect());
            let mut sums = of(before);
            add(&gathered.unwrap_or(values), &of(operand), &mut sums);
            floats(F32, before.shape(), |r, c| sums[r][c] as f32)
        };
        tolerance::sums(found, &result(exact), &result(|array| exact(&array.abs())), "the gradient")
    }
}

pub fn bias_grad(stage: &mut Stage<'_>, case: Case, kind: Kind) -> Outcome {
    let rows = Rows::new(stage, case, kind)?;
    let count = rows.row_group.len();
    let is_weighted = stage.vary(stage.with_optional(), |rng| rng.bool());
    let weights = is_weighted.then(|| draw(stage, F32, &rows.live(), 1));
    let placed_weights = stage.optional_input("row_weights", weights.as_ref())?;
    let options =
        placed_weights.iter().map(Placed::view).fold(rows.options(), BiasOptions::row_weights);
    let before = draw(stage, F32, &vec![true; rows.groups], case.cols);
    let mut dbias = stage.named("dbias").in_place(&before)?;
    stage.least_bytes(rows.least_bytes(if is_weighted { 4 } else { 0 }, 8));
    stage.warm_scratch([count / 112 + rows.groups, case.cols])?;
    stage.call(|ctx| {
        typed!(float T = rows.dout.dtype => {
            ops::bias_grad(ctx, rows.dout.view::<T>(), rows.groups(), dbias.view_mut(), options)
        })
    })?;
    stage.verify(|_| {
        let weights = weights.unwrap_or_else(|| floats(F32, [count, 1], |_, _| 1.0));
        rows.expect(&dbias.read()?, &weights, &before, |dout, weights, dbias| {
            add_bias_grad(dout, &rows.row_group, &weights.concat(), dbias);
        })
    })
}

pub fn row_weights_grad(stage: &mut Stage<'_>, case: Case, kind: Kind) -> Outcome {
    let rows = Rows::new(stage, case, kind)?;
    let values = draw(stage, F32, &vec![true; rows.groups], case.cols);
    let bias = stage.named("bias").input(&values)?;
    let before = draw(stage, F32, &vec![true; rows.row_group.len()], 1);
    let mut out = stage.named("drow_weights").in_place(&before)?;
    stage.least_bytes(rows.least_bytes(8, 4));
    stage.call(|ctx| {
        let out = out.view_mut();
        typed!(float T = rows.dout.dtype => {
            let dout = rows.dout.view::<T>();
            ops::bias_row_weights_grad(ctx, dout, bias.view(), rows.groups(), out, rows.options())
        })
    })?;
    stage.verify(|_| {
        rows.expect(&out.read()?, &values, &before, |dout, bias, out| {
            add_row_weights_grad(dout, &rows.row_group, bias, out);
        })
    })
}
