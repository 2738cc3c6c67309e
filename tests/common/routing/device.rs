//! The routing ops on a device, through the public API.

use fused_moe::DType::{F32, I32, I64, U8};
use fused_moe::ops::{self, AuxLossOptions, DropOptions, RouterOptions, Scope, ZLossOptions};

use super::{Array, Divisor, Limit, Loss, Outcome, Router, RoutingOps, Tokens};
use crate::common::ops::Routing;
use crate::common::{Placed, Stage, typed};

fn scope(sequence: Option<usize>) -> Scope {
    sequence.map_or(Scope::Batch, Scope::Sequence)
}

impl Stage<'_> {
    /// Runs `op` on the placed logits and the router's options.
    pub fn with_router(
        &mut self,
        tokens: &Tokens,
        router: &Router,
        mut op: impl FnMut(&Placed, RouterOptions<'_>) -> fused_moe::Result<()>,
    ) -> Outcome {
        let logits = self.named("logits").input(&tokens.logits)?;
        let mask = self.optional_input("padding", tokens.padding.as_ref())?;
        let column =
            |bias: &Vec<f32>| Array::from_fn(F32, [bias.len(), 1], |e, _| bias[e].to_bits().into());
        let bias = self.optional_input("bias", router.bias.as_ref().map(column).as_ref())?;
        let options = RouterOptions::new(router.score).scale(router.scale);
        let options = bias.iter().map(Placed::view).fold(options, RouterOptions::bias);
        let options = mask.iter().map(Placed::view).fold(options, RouterOptions::padding);
        let options = router.groups.map_or(options, |[g, kept, n]| options.groups(g, kept, n));
        assert_eq!(options.score(), router.score);
        let options = match router.divisor {
            _ if !router.normalize => options,
            Divisor::Usual => options.normalized(),
            Divisor::Plus(epsilon) => options.norm_epsilon(epsilon).normalized(),
            Divisor::AtLeast(min) => options.norm_min(min),
        };
        self.call(|_| op(&logits, options))
    }

    fn run_loss(
        &mut self,
        tokens: &Tokens,
        loss: &Loss,
        backward: bool,
        mut out: Placed,
    ) -> Outcome<Array> {
        let logits = self.named("logits").input(&tokens.logits)?;
        let mask = self.optional_input("padding", tokens.padding.as_ref())?;
        let logits = logits.view();
        let mask = mask.iter().map(Placed::view);
        if let Some(aux) = &loss.aux {
            let dtype = self.vary(I32, |rng| if rng.bool() { I32 } else { I64 });
            let counts = self.named("counts").input(&match aux.sequence {
                None => Array::column(dtype, &aux.counts[0]),
                Some(_) => Array::of_ints(dtype, tokens.logits.cols, &aux.counts),
            })?;
            let options = AuxLossOptions::new(aux.score, aux.topk, loss.coefficient);
            let options = mask.fold(options.scope(scope(aux.sequence)), AuxLossOptions::padding);
            self.call(|ctx| {
                typed!(index I = dtype => {
                    let op = if backward { ops::aux_loss_bwd } else { ops::aux_loss };
                    op(ctx, logits, counts.view::<I>(), out.view_mut(), options)
                })
            })?;
        } else {
            let options = mask.fold(ZLossOptions::new(loss.coefficient), ZLossOptions::padding);
            self.call(|ctx| {
                let op = if backward { ops::z_loss_bwd } else { ops::z_loss };
                op(ctx, logits, out.view_mut(), options)
            })?;
        }
        out.read()
    }
}

impl RoutingOps for Stage<'_> {
    fn router(&mut self, tokens: &Tokens, router: &Router) -> Outcome<[Array; 2]> {
        let ctx = self.ctx;
        let shape = [tokens.logits.rows(), router.topk];
        let mut ids = self.named("ids").output(I32, shape)?;
        let mut weights = self.named("weights").output(F32, shape)?;
        self.with_router(tokens, router, |logits, options| {
            ops::router(ctx, logits.view(), ids.view_mut(), weights.view_mut(), options)
        })?;
        Ok([ids.read()?, weights.read()?])
    }

    fn router_bwd(
        &mut self,
        tokens: &Tokens,
        router: &Router,
        ids: &Array,
        dweights: &Array,
    ) -> Outcome<Array> {
        let ctx = self.ctx;
        let ids = self.named("ids").input(ids)?;
        let dweights = self.named("dweights").input(dweights)?;
        let mut out = self.named("dlogits").output(F32, tokens.logits.shape())?;
        self.with_router(tokens, router, |logits, options| {
            typed!(index I = ids.dtype => {
                let ids = ids.view::<I>();
                ops::router_bwd(ctx, logits.view(), ids, dweights.view(), out.view_mut(), options)
            })
        })?;
        out.read()
    }

    fn loss(&mut self, tokens: &Tokens, loss: &Loss) -> Outcome<Array> {
        let out = self.named("loss").output(F32, [1, 1])?;
        self.run_loss(tokens, loss, false, out)
    }

    fn loss_bwd(&mut self, tokens: &Tokens, loss: &Loss, dlogits: &Array) -> Outcome<Array> {
        let out = self.named("dlogits").in_place(dlogits)?;
        self.run_loss(tokens, loss, true, out)
    }

    fn count(&mut self, ids: &Array, experts: usize, sequence: Option<usize>) -> Outcome<Array> {
        let shape = sequence.map_or([experts, 1], |len| [ids.rows().div_ceil(len), experts]);
        let ids = self.named("ids").input(ids)?;
        let mut out = self.named("counts").output(I32, shape)?;
        self.call(|ctx| {
            typed!(index I = ids.dtype => {
                ops::count_experts(ctx, ids.view::<I>(), out.view_mut(), scope(sequence))
            })
        })?;
        out.read()
    }

    fn update_bias(&mut self, counts: &Array, bias: &Array, rate: f32) -> Outcome<Array> {
        let counts = self.named("counts").input(counts)?;
        let mut bias = self.named("bias").in_place(bias)?;
        self.call(|ctx| {
            typed!(index I = counts.dtype => {
                ops::update_bias(ctx, counts.view::<I>(), bias.view_mut(), rate)
            })
        })?;
        bias.read()
    }

    fn drop_over(&mut self, ids: &Array, weights: &Array, limit: Limit<'_>) -> Outcome<[Array; 2]> {
        let Limit { experts, percent, by_weight, padding } = limit;
        let alignment = self.vary(128, |rng| rng.usize(1..5));
        let plan =
            self.make_plan(&Routing { ids: ids.clone(), experts, alignment, capacity: None })?;
        let mut ids = self.named("ids").in_place(&Array::of_ints(I32, ids.cols, &ids.ints()))?;
        let mut weights = self.named("weights").in_place(weights)?;
        let mask = self.optional_input("padding", padding)?;
        let policy = if by_weight { DropOptions::by_weight } else { DropOptions::by_position };
        let options = mask
            .iter()
            .map(Placed::view)
            .fold(policy(percent as f64 / 100.0), DropOptions::padding);
        self.call(|ctx| {
            ops::drop_over_capacity(ctx, &plan, ids.view_mut(), weights.view_mut(), options)
        })?;
        Ok([ids.read()?, weights.read()?])
    }

    fn token_ranks(&mut self, ids: &Array, table: &Array, ranks: usize) -> Outcome<[Array; 2]> {
        let mut flags = self.named("token_in_rank").output(U8, [ids.rows(), ranks])?;
        let mut counts = self.named("tokens_per_rank").output(I32, [ranks, 1])?;
        let ids = self.named("ids").input(ids)?;
        let table = self.named("expert_rank").input(table)?;
        self.call(|ctx| typed!(index I = ids.dtype => {
            ops::token_ranks(ctx, ids.view::<I>(), table.view(), flags.view_mut(), counts.view_mut())
        }))?;
        Ok([flags.read()?, counts.read()?])
    }

    fn map_experts(&mut self, ids: &Array, table: &Array) -> Outcome<Array> {
        let mut out = self.named("out").output(I32, ids.shape())?;
        let ids = self.named("ids").input(ids)?;
        let table = self.named("table").input(table)?;
        self.call(|ctx| {
            typed!(index I = ids.dtype => {
                ops::map_experts(ctx, ids.view::<I>(), table.view(), out.view_mut())
            })
        })?;
        out.read()
    }
}
