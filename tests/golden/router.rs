//! The files `ops/router_*`.

use anyhow::bail;
use fused_moe::DType::{F32, I32};
use fused_moe::ops::Score;

use crate::common::ops::Reference;
use crate::common::routing::{Aux, Divisor, Limit, Loss, Router, RoutingOps, Tokens};
use crate::common::{Array, Outcome, Suite, Tensors, tolerance};
use crate::complete;

/// Each file, and whether it has a bias.
const FILES: [(&str, bool); 7] = [
    ("deepseek_v3", true),
    ("group_max", false),
    ("mixtral", false),
    ("negative_keys", true),
    ("qwen3", false),
    ("softmax_bias", true),
    ("sqrtsoftplus", true),
];

pub fn register(suite: &mut Suite) {
    for (name, biased) in FILES {
        complete::register_file(
            suite,
            &format!("router_{name}"),
            move |file| check(&mut Reference, file, biased),
            move |stage, file| check(stage, file, biased),
        );
    }
}

fn router_of(file: &Tensors, biased: bool) -> Outcome<Router> {
    let [count, kept, rated_by] = ["groups", "groups_kept", "group_top"].map(|n| file.parameter(n));
    Ok(Router {
        score: match file.parameter::<String>("score")?.as_str() {
            "softmax" => Score::Softmax,
            "sigmoid" => Score::Sigmoid,
            "sqrtsoftplus" => Score::SqrtSoftplus,
            other => bail!("there is no score {other}"),
        },
        topk: file.parameter("topk")?,
        bias: if biased { Some(file.get("bias")?.floats().concat()) } else { None },
        groups: Some([count?, kept?, rated_by?]),
        normalize: file.parameter::<u8>("normalize")? == 1,
        divisor: Divisor::Usual,
        scale: file.parameter("scale")?,
    })
}

fn check(ops: &mut dyn RoutingOps, file: &Tensors, biased: bool) -> Outcome {
    let exact = |found: &Array, name: &str| found.expect(&file.get(name)?, name);
    let near = |found: &Array, name: &str| tolerance::router(found, &file.get(name)?, name, 1e-9);
    let (router, tokens) = (router_of(file, biased)?, Tokens::from(file.get("logits")?));
    let (ids, weights, experts) = (file.get("ids")?, file.get("weights")?, tokens.logits.cols);

    let found = ops.router(&tokens, &router)?;
    exact(&found[0], "ids")?;
    near(&found[1], "weights")?;
    exact(&ops.router(&file.get("nan_logits")?.into(), &router)?[0], "nan_ids")?;
    near(&ops.router_bwd(&tokens, &router, &ids, &file.get("dweights")?)?, "dlogits")?;

    exact(&ops.count(&ids, experts, None)?, "counts")?;
    let counts = vec![file.get("counts")?.ints().concat()];
    let aux = Aux { score: router.score, topk: router.topk, sequence: None, counts };
    let loss = Loss { aux: Some(aux), coefficient: file.parameter("aux_coeff")? };
    let zeros = Array::from_fn(F32, tokens.logits.shape(), |_, _| 0);
    near(&ops.loss(&tokens, &loss)?, "aux_loss")?;
    near(&ops.loss_bwd(&tokens, &loss, &zeros)?, "aux_dlogits")?;

    for (name, by_weight) in [("ids_drop_weight", true), ("ids_drop_position", false)] {
        let limit = Limit { experts, percent: 100, by_weight, padding: None };
        exact(&ops.drop_over(&ids, &weights, limit)?[0], name)?;
    }

    let ranks: usize = file.parameter("ranks")?;
    let table = Array::from_fn(I32, [experts, 1], |e, _| (e / (experts / ranks)) as u64);
    let [flags, counts] = ops.token_ranks(&file.get("ids_drop_position")?, &table, ranks)?;
    exact(&flags, "token_in_rank")?;
    exact(&counts, "tokens_per_rank")
}
