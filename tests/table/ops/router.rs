//! `router` and `router_bwd`.

use anyhow::Context as _;
use fastrand::Rng;
use fused_moe::DType::{F32, I32, U8};
use fused_moe::ops::{self, PlanOptions, RouterOptions, Score};
use serde_json::{Value, json};

use super::{TOO_MANY_SLOTS, plan};
use crate::common::ops::Reference;
use crate::common::routing::{Divisor, Router, RoutingOps, Tokens};
use crate::common::{Array, Outcome, Stage, tolerance};
use crate::reference::router::widen;
use crate::table::Op;
use crate::table::bench::{ALIGNMENT, Bench, Benchmark, Reach};
use crate::table::cases::Case;
use crate::table::random::{floats, pick, signed};

pub const TOO_MANY_LOGITS: &str = "`logits` has 4097 experts, more than 4096";

pub fn rows() -> Vec<Op> {
    vec![
        Op::new("router", |stage, case| with_router(stage, case, forward))
            .small(&["router"], [1, 1])
            .any_cols("logits")
            .refuses("logits", [3, 4097], TOO_MANY_LOGITS)
            .refuses("logits", [3, 1], "`ids` has 2 slots per token, but there are only 1 experts")
            .refuses("ids", [3, 33], TOO_MANY_SLOTS)
            .benchmarks(benchmarks),
        Op::new("router_bwd", |stage, case| with_router(stage, case, backward))
            .small(&["router_bwd"], [1, 1])
            .refuses("logits", [3, 4097], TOO_MANY_LOGITS)
            .refuses("ids", [3, 33], TOO_MANY_SLOTS)
            .no_benchmark(),
    ]
}

pub const SCORES: [Score; 3] = [Score::Softmax, Score::Sigmoid, Score::SqrtSoftplus];

/// The constants are large enough to show, and sums of scores lie on either side of them.
pub const DIVISORS: [Divisor; 4] =
    [Divisor::Usual, Divisor::Plus(0.3), Divisor::AtLeast(0.43), Divisor::AtLeast(1.57)];

/// No mask, or one with scattered padding, with long stretches of it, or with nothing else.
pub fn any_padding(rng: &mut Rng, tokens: usize) -> Option<Array> {
    let (share, stretch) = (pick(rng, &[0.3, 0.3, 0.6, 1.0]), rng.usize(1..=1 + tokens / 4));
    let mut byte = 0;
    rng.bool().then(|| {
        Array::from_fn(U8, [tokens, 1], |t, _| {
            if t % stretch == 0 {
                byte = if rng.f64() < share { rng.u64(1..256) } else { 0 };
            }
            byte
        })
    })
}

/// Adds any mask, and makes the logits of padding NaN.
pub fn padded(rng: &mut Rng, logits: Array) -> Tokens {
    let mut tokens = Tokens { padding: any_padding(rng, logits.rows()), logits };
    let live = tokens.live();
    for (row, _) in tokens.logits.bits.iter_mut().zip(live).filter(|(_, live)| !live) {
        row.fill(f32::NAN.to_bits().into());
    }
    tokens
}

/// [`padded`], or a mask without padding if a probe wants one.
pub fn with_padding(stage: &mut Stage<'_>, logits: Array) -> Tokens {
    if stage.probe.is_none() {
        return padded(&mut stage.rng, logits);
    }
    Tokens { padding: no_padding(stage, logits.rows()), logits }
}

pub fn no_padding(stage: &Stage<'_>, tokens: usize) -> Option<Array> {
    stage.with_optional().then(|| Array::from_fn(U8, [tokens, 1], |_, _| 0))
}

pub fn any_router(rng: &mut Rng, Case { experts, topk, .. }: Case) -> Router {
    let counts: Vec<_> = (1..=experts).filter(|count| experts % count == 0).collect();
    let groups = (experts > 0 && rng.usize(..3) > 0).then(|| {
        let count = pick(rng, &counts);
        let size = experts / count;
        [count, rng.usize(topk.div_ceil(size).max(1)..=count), rng.usize(1..=size.min(5))]
    });
    let shift = if experts < 300 { pick(rng, &[0.0, -1.0]) } else { 0.0 };
    Router {
        score: pick(rng, &SCORES),
        topk,
        bias: rng.bool().then(|| (0..experts).map(|_| 0.1 * signed(rng) + shift).collect()),
        groups,
        normalize: rng.bool(),
        divisor: if rng.bool() { Divisor::Usual } else { pick(rng, &DIVISORS) },
        scale: pick(rng, &[1.0, 2.5]),
    }
}

/// Logits on a grid, so that many tie, drawn until rounding cannot decide the choice.
fn clear_logits(rng: &mut Rng, router: &Router, experts: usize, token: usize) -> Outcome<Vec<f32>> {
    let step = pick(rng, &[1, 1, 64]);
    // An offset keeps sigmoid(z) + sigmoid(-z) = 1 from making ties that only f64 sees.
    let shift = if router.score == Score::Softmax { pick(rng, &[0.0, -300.0, 300.0]) } else { 0.3 };
    let mut logit = |_| match rng.usize(..8) {
        0 if token % 4 == 1 => pick(rng, &[f32::NEG_INFINITY, -1e30]),
        0 if token % 16 == 7 => pick(rng, &[f32::INFINITY, f32::NAN]),
        _ => (rng.i32(-256..256) / step * step) as f32 / 64.0 + shift,
    };
    let mut draws = (0..1000).map(|_| (0..experts).map(&mut logit).collect::<Vec<_>>());
    draws.find(|logits| router.choose(&widen(logits)).1).context("every draw has a near tie")
}

pub fn with_router(
    stage: &mut Stage<'_>,
    case: Case,
    check: fn(&mut Stage<'_>, Case, &Router) -> Outcome,
) -> Outcome {
    let gate = match stage.with_optional() {
        true if case.experts.is_multiple_of(16) => Gate::GROUPED,
        true => Gate::SOFTPLUS,
        false => Gate::SOFTMAX,
    };
    let router = stage.vary(gate.router(case), |rng| any_router(rng, case));
    check(stage, case, &router)
}

fn forward_bytes(case: Case) -> usize {
    4 * case.rows * case.experts + 8 * case.slots()
}

pub fn forward(stage: &mut Stage<'_>, case: Case, router: &Router) -> Outcome {
    let logits = stage.vary(Ok(Array::blank(F32, [case.rows, case.experts])), |rng| {
        let rows = (0..case.rows).map(|token| clear_logits(rng, router, case.experts, token));
        anyhow::Ok(Array::of_floats(F32, case.experts, &rows.collect::<Outcome<Vec<_>>>()?))
    })?;
    let tokens = with_padding(stage, logits);
    stage.least_bytes(forward_bytes(case));
    let [ids, weights] = stage.router(&tokens, router)?;
    stage.verify(|_| {
        let wanted = Reference.router(&tokens, router)?;
        ids.expect(&wanted[0], "ids")?;
        tolerance::router(&weights, &wanted[1], "weights", 1e-9)
    })
}

/// Any ids, with NaN as the `dweights` of empty slots.
pub fn any_slots(stage: &mut Stage<'_>, case: Case) -> [Array; 2] {
    let ids = stage.routing(case).ids;
    let dweights = stage.draw(F32, ids.shape(), |rng, dtype, shape| {
        let experts = ids.ints();
        floats(dtype, shape, |t, k| if experts[t][k] < 0 { f32::NAN } else { signed(rng) })
    });
    [ids, dweights]
}

pub fn backward(stage: &mut Stage<'_>, case: Case, router: &Router) -> Outcome {
    let logits_read = if router.score == Score::Softmax { case.experts } else { case.topk };
    stage.least_bytes(forward_bytes(case) + 4 * case.rows * logits_read);
    let slots = any_slots(stage, case);
    check_gradient(stage, router, &slots, case.experts)
}

/// Compares `router_bwd` on finite logits. Its terms are as large as the scale, and may cancel.
pub fn check_gradient(
    stage: &mut Stage<'_>,
    router: &Router,
    [ids, dweights]: &[Array; 2],
    experts: usize,
) -> Outcome {
    let logits = stage.draw(F32, [ids.rows(), experts], |rng, dtype, shape| {
        floats(dtype, shape, |_, _| 5.0 * signed(rng))
    });
    let tokens = if stage.faults.is_some() { logits.into() } else { with_padding(stage, logits) };
    let dlogits = stage.router_bwd(&tokens, router, ids, dweights)?;
    stage.verify(|_| {
        let wanted = Reference.router_bwd(&tokens, router, ids, dweights)?;
        tolerance::router(&dlogits, &wanted, "dlogits", 3e-7 * router.scale)
    })
}

/// A model's router. Each normalises its weights.
#[derive(Clone, Copy, PartialEq)]
pub struct Gate {
    name: &'static str,
    score: Score,
    biased: bool,
    /// Their number, and how many are kept.
    groups: Option<[usize; 2]>,
    scale: f32,
}

impl Gate {
    pub const SOFTMAX: Self = Self { biased: false, ..Self::biased("softmax", Score::Softmax) };
    pub const GROUPED: Self = Self {
        groups: Some([8, 4]),
        scale: 2.5,
        ..Self::biased("grouped sigmoid", Score::Sigmoid)
    };
    const SOFTPLUS: Self = Self::biased("sqrt softplus", Score::SqrtSoftplus);

    pub const fn biased(name: &'static str, score: Score) -> Self {
        Self { name, score, biased: true, groups: None, scale: 1.0 }
    }

    fn router(self, case: Case) -> Router {
        Router {
            score: self.score,
            bias: self.biased.then(|| vec![0.0; case.experts]),
            groups: self.groups.map(|[count, kept]| [count, kept, 2]),
            scale: self.scale,
            ..Router::plain(case.topk)
        }
    }

    fn peer(self, op: &str, case: Case) -> Value {
        json!({
            "op": op, "tokens": case.rows, "experts": case.experts, "topk": case.topk,
            "biased": self.biased, "score": format!("{:?}", self.score), "groups": self.groups,
            "scale": self.scale
        })
    }
}

fn benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let case = bench.case([F32; 2]);
    let own = bench.sizes.gate;
    let others = [Gate::SOFTMAX, Gate::SOFTPLUS].into_iter().filter(|&gate| gate != own);
    for gate in [own].into_iter().chain(others) {
        let router = &gate.router(case);
        let reach = if gate == own { Reach::AllModels } else { Reach::FirstModel };
        let benchmark = Benchmark::new(format!("router/{}", gate.name)).reach(reach);
        let benchmark = benchmark.peer(gate.peer("router", case));
        bench.run(benchmark, case, |stage, case| forward(stage, case, router))?;
        let benchmark = Benchmark::new(format!("router_bwd/{}", gate.name));
        bench.run(benchmark, case, |stage, case| backward(stage, case, router))?;
    }
    for gate in [Gate::GROUPED, Gate::SOFTMAX] {
        let mut peer = gate.peer("router_and_plan", case);
        peer["alignment"] = ALIGNMENT.into();
        let mut benchmark = Benchmark::new(format!("router and plan/{}", gate.name)).peer(peer);
        if [case.rows, case.experts, case.topk] == [8192, 256, 8] {
            benchmark.h100.most_micros = Some(25.0);
        }
        bench.run(benchmark, case, |stage, case| router_and_plan(stage, case, gate))?;
    }
    Ok(())
}

fn router_and_plan(stage: &mut Stage<'_>, case: Case, gate: Gate) -> Outcome {
    let logits = stage.input(&Array::blank(F32, [case.rows, case.experts]))?;
    let bias = stage.output(F32, [case.experts, 1])?;
    let mut ids = stage.output(I32, [case.rows, case.topk])?;
    let mut weights = stage.output(F32, [case.rows, case.topk])?;
    let options = RouterOptions::new(gate.score).normalized().scale(gate.scale);
    let options = gate.groups.map_or(options, |[count, kept]| options.groups(count, kept, 2));
    let options = if gate.biased { options.bias(bias.view()) } else { options };

    ops::router(stage.ctx, logits.view(), ids.view_mut(), weights.view_mut(), options)?;
    let padded = PlanOptions::new(case.experts).alignment(ALIGNMENT);
    let mut plan = ops::plan(stage.ctx, ids.view::<i32>(), padded)?;
    let rows = plan.read_rows(stage.ctx)?;
    stage.least_bytes(forward_bytes(case) + plan::least_bytes(case.slots(), rows));
    stage.call(|ctx| {
        ops::router(ctx, logits.view(), ids.view_mut(), weights.view_mut(), options)?;
        plan.update(ctx, ids.view::<i32>())
    })
}
