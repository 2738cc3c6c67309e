//! `aux_loss`, `z_loss` and their gradients.

use fastrand::Rng;
use fused_moe::DType::F32;
use fused_moe::ops::Score;

use super::balance::any_sequence;
use super::router::{SCORES, TOO_MANY_LOGITS, with_padding};
use crate::common::ops::Reference;
use crate::common::routing::{Aux, Loss, RoutingOps, Tokens};
use crate::common::{Array, Outcome, Stage, tolerance};
use crate::table::Op;
use crate::table::cases::Case;
use crate::table::random::{self, pick, signed};

pub fn rows() -> Vec<Op> {
    vec![
        Op::new("aux_loss", |stage, case| with_aux_loss(stage, case, forward))
            .small(&["aux_loss", "count_live", "loss_total"], [2, 3])
            .any_rows("logits")
            .refuses("logits", [3, 4097], TOO_MANY_LOGITS),
        Op::new("z_loss", |stage, case| with_tokens(stage, case, &Z_LOSS, forward))
            .small(&["z_loss"], [2, 3])
            .any_rows("logits")
            .any_cols("logits")
            .refuses(
                "logits",
                [1 << 31, 0],
                "`logits` has 2147483648 tokens, more than 2147483647",
            ),
        Op::new("aux_loss_bwd", |stage, case| with_aux_loss(stage, case, backward))
            .small(&["aux_loss_bwd"], [1, 2]),
        Op::new("z_loss_bwd", |stage, case| with_tokens(stage, case, &Z_LOSS, backward))
            .small(&["z_loss_bwd"], [1, 2]),
    ]
}

type Pass = fn(&mut Stage<'_>, &Tokens, &Loss) -> Outcome;

pub const Z_LOSS: Loss = Loss { aux: None, coefficient: 0.25 };
const MOST_COUNT: i64 = 50;

pub fn aux_loss(rng: &mut Rng, case: Case, score: Score, sequence: Option<usize>) -> Loss {
    let runs = sequence.map_or(1, |length| case.rows.div_ceil(length));
    let run = |_| (0..case.experts).map(|_| rng.i64(0..=MOST_COUNT)).collect();
    let counts = (0..runs).map(run).collect();
    Loss { aux: Some(Aux { score, topk: case.topk, sequence, counts }), coefficient: 0.5 }
}

pub fn any_logits(rng: &mut Rng, case: Case) -> Array {
    random::floats(F32, [case.rows, case.experts], |_, _| 2.0 + 5.0 * signed(rng))
}

fn with_aux_loss(stage: &mut Stage<'_>, case: Case, pass: Pass) -> Outcome {
    let score = stage.vary(Score::Softmax, |rng| pick(rng, &SCORES));
    let sequence = stage.optional(2, |rng| any_sequence(rng, case.rows));
    let loss = aux_loss(&mut stage.rng, case, score, sequence);
    with_tokens(stage, case, &loss, pass)
}

fn with_tokens(stage: &mut Stage<'_>, case: Case, loss: &Loss, pass: Pass) -> Outcome {
    let logits = stage.draw(F32, [case.rows, case.experts], |rng, _, _| any_logits(rng, case));
    let tokens = with_padding(stage, logits);
    pass(stage, &tokens, loss)
}

fn largest_factor(tokens: &Tokens, loss: &Loss) -> f32 {
    loss.factors(tokens.logits.cols, &tokens.live()).into_iter().fold(0.0, f64::max) as f32
}

/// Terms are as large as a count times the factor, and may cancel.
fn floor(tokens: &Tokens, loss: &Loss) -> f32 {
    3e-7 * largest_factor(tokens, loss) * if loss.aux.is_some() { MOST_COUNT as f32 } else { 1.0 }
}

pub fn forward(stage: &mut Stage<'_>, tokens: &Tokens, loss: &Loss) -> Outcome {
    stage.least_bytes(4 * tokens.logits.rows() * tokens.logits.cols);
    let found = stage.loss(tokens, loss)?;
    stage.verify(|_| {
        tolerance::router(&found, &Reference.loss(tokens, loss)?, "loss", floor(tokens, loss))
    })
}

pub fn backward(stage: &mut Stage<'_>, tokens: &Tokens, loss: &Loss) -> Outcome {
    let dlogits = stage.draw(F32, tokens.logits.shape(), |rng, dtype, shape| {
        let size = largest_factor(tokens, loss).max(1e-20);
        random::floats(dtype, shape, |_, _| size * signed(rng))
    });
    stage.least_bytes(12 * dlogits.rows() * dlogits.cols);
    let found = stage.loss_bwd(tokens, loss, &dlogits)?;
    stage.verify(|_| {
        let wanted = Reference.loss_bwd(tokens, loss, &dlogits)?;
        tolerance::router(&found, &wanted, "dlogits", floor(tokens, loss))
    })
}
