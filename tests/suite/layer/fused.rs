//! A layer of one rank on our own GEMM kernels: what it asks of the device, and its CUDA graph.

use fastrand::Rng;
use fused_moe::comm::ThreadComm;
use fused_moe::layer::{
    Batch, ExpertGrads, Experts, ExpertsBackward, Fp8Experts, Gradients, LayerConfig, MoeLayer,
    Router, Saved, SwigluExperts, SwigluPartials, SwigluSaved, WeightGrads, WeightPass,
};
use fused_moe::ops::RouterOptions;
use fused_moe::shard::ExpertMap;
use fused_moe::{Context, ErrorKind, GemmBackend, Graph, Matrix, Result, View, ViewMut, bf16};

use super::{random, upload};
use crate::common::sim::{Counters, Launches};
use crate::common::{Outcome, Sim, expect_error, tests};
use crate::gemm::{OWN_KERNELS, on_backends};

tests! {
    sim: never_waits_and_launches_little, refreshing_fp8_weights_takes_two_launches,
        keeps_only_what_the_backward_pass_needs, a_graph_replays_other_routing,
        a_graph_keeps_its_scratch_memory, a_capture_that_would_wait_says_why;
    every_device: experts_that_wrap_ours_get_the_same_bits;
}

const HIDDEN: usize = 64;
const INNER: usize = 64;
const TOPK: usize = 4;
const TOKENS: usize = 12;

type AnyExperts<'a> =
    dyn ExpertsBackward<bf16, Saved = SwigluSaved, Partials = SwigluPartials<bf16>> + 'a;

/// The inputs of a training step. The router is f32, which takes the most launches.
struct Model {
    layer: MoeLayer<bf16>,
    router: Matrix<f32>,
    gate_up: Matrix<bf16>,
    down: Matrix<bf16>,
    fp8: Option<Fp8Experts>,
    x: Matrix<bf16>,
}

/// The outputs of a step, and its gradients.
struct Results {
    out: Matrix<bf16>,
    dx: Matrix<bf16>,
    /// Of the router, `gate_up` and `down`.
    dweights: [Matrix<f32>; 3],
}

fn noise<T: fused_moe::Float>(ctx: &Context, seed: u64, shape: [usize; 2]) -> Outcome<Matrix<T>> {
    upload(ctx, shape[1], &random(&mut Rng::with_seed(seed), shape, 0.5))
}

impl Model {
    fn new(ctx: &Context, experts: usize, fp8: bool, keep: bool) -> Outcome<Self> {
        let config = LayerConfig::new(HIDDEN, TOPK, ExpertMap::blocks(experts, 1)?);
        let config = if fp8 { config.fp8() } else { config };
        let config = if keep { config.keep_activations() } else { config };
        let gate_up = noise(ctx, 1, [experts * 2 * INNER, HIDDEN])?;
        let down = noise(ctx, 2, [experts * HIDDEN, INNER])?;
        let plain = SwigluExperts::new(&gate_up, &down)?;
        Ok(Self {
            layer: MoeLayer::new(ctx, &mut ThreadComm::solo(), config)?,
            router: noise(ctx, 3, [experts, HIDDEN])?,
            fp8: fp8.then(|| Fp8Experts::new(ctx, &plain)).transpose()?,
            gate_up,
            down,
            x: noise(ctx, 4, [TOKENS, HIDDEN])?,
        })
    }

    fn results(&self, ctx: &Context) -> Result<Results> {
        let zeros = |shape| Matrix::zeros(ctx, shape);
        Ok(Results {
            out: Matrix::zeros(ctx, self.x.shape())?,
            dx: Matrix::zeros(ctx, self.x.shape())?,
            dweights: [
                zeros(self.router.shape())?,
                zeros(self.gate_up.shape())?,
                zeros(self.down.shape())?,
            ],
        })
    }

    fn with_experts<R>(&self, work: impl FnOnce(&AnyExperts<'_>) -> Result<R>) -> Result<R> {
        match &self.fp8 {
            Some(fp8) => work(fp8),
            None => work(&SwigluExperts::new(&self.gate_up, &self.down)?),
        }
    }

    fn router(&self) -> Router<'_, f32> {
        Router::new(&self.router, RouterOptions::softmax().normalized())
    }

    fn forward(
        &self,
        ctx: &Context,
        experts: &AnyExperts<'_>,
        to: &mut Results,
    ) -> Result<Saved<bf16, SwigluSaved>> {
        self.layer.forward(
            ctx,
            &mut ThreadComm::solo(),
            &self.router(),
            experts,
            &self.x,
            &mut to.out,
        )
    }

    /// Both passes, for the loss ½‖out‖². `wrap` says whether a user's type adds the weight gradients.
    fn step_with(
        &self,
        ctx: &Context,
        experts: &AnyExperts<'_>,
        wrap: bool,
        to: &mut Results,
    ) -> Result<Saved<bf16, SwigluSaved>> {
        let saved = self.forward(ctx, experts, to)?;
        let [drouter, dgate_up, ddown] = &mut to.dweights;
        let mut grads = Wrapper(ExpertGrads::new(dgate_up, ddown)?);
        let pass = if wrap { WeightPass::Now(&mut grads) } else { WeightPass::Now(&mut grads.0) };
        let gradients = Gradients::new(&to.out, &mut to.dx, pass);
        let comm = &mut ThreadComm::solo();
        let dlogits = self.layer.backward(ctx, comm, &self.router(), experts, &saved, gradients)?;
        self.layer.add_router_grads(ctx, &self.x, &dlogits, drouter).map(|()| saved)
    }

    fn step(&self, ctx: &Context, to: &mut Results) -> Result<Saved<bf16, SwigluSaved>> {
        self.with_experts(|experts| self.step_with(ctx, experts, false, to))
    }

    /// What the second of two steps takes.
    fn count(&self, ctx: &Context, sim: &Sim) -> Outcome<(Counters, Launches)> {
        let results = &mut self.results(ctx)?;
        self.step(ctx, results)?;
        sim.take_counters();
        let (stepped, launches) = sim.watch(|| self.step(ctx, results));
        Ok(stepped.map(|_| (sim.take_counters(), launches))?)
    }
}

impl Results {
    fn bits(&self, ctx: &Context) -> Result<Vec<Vec<u8>>> {
        let narrow = [&self.out, &self.dx].map(|matrix| matrix.view().erase());
        let all =
            narrow.into_iter().chain(self.dweights.iter().map(|matrix| matrix.view().erase()));
        all.map(|view| view.reinterpret::<u8>()?.to_vec(ctx)).collect()
    }
}

fn never_waits_and_launches_little(ctx: &Context, sim: &Sim) -> Outcome {
    on_backends(ctx, OWN_KERNELS, || {
        for (fp8, most) in [(false, 24), (true, 31)] {
            let mut totals = Vec::new();
            for (experts, keep) in [(8, true), (8, false), (264, false)] {
                let (counted, launches) = Model::new(ctx, experts, fp8, keep)?.count(ctx, sim)?;
                let names = Vec::from_iter(launches.iter().map(|(name, _)| &name[..]));
                let stalls = [counted.host_waits, counted.copies_to_host, counted.copies_to_device];
                assert_eq!((stalls, counted.allocations, counted.gemm_calls), ([0; 3], 0, 0));
                assert!(counted.launches <= most, "{names:?}");
                totals.push(counted.launches);

                // The experts have six GEMMs and the router three, all on tensor cores.
                let named = |part: &str| names.iter().filter(|name| name.contains(part)).count();
                assert_eq!(
                    named("gemm_") - named("sum_gemm_"),
                    if keep { 9 } else { 10 },
                    "{names:?}"
                );
                assert_eq!([named("gemm_plain"), named("unzip")], [0, 0], "{names:?}");
                let gemms = launches.iter().filter(|(name, _)| name.starts_with("gemm_"));
                for (name, costs) in gemms {
                    let conflicts = costs.bank_conflicts + costs.tensor.main_loop_bank_conflicts;
                    assert!(costs.tensor.flop > 0 && conflicts == 0, "{name}: {costs:?}");
                }
            }
            assert_eq!(totals, [most - 1, most, most]);
        }
        Ok(())
    })
}

fn refreshing_fp8_weights_takes_two_launches(ctx: &Context, sim: &Sim) -> Outcome {
    let experts = 600;
    let gate_up = noise::<bf16>(ctx, 1, [experts * 2, 16])?;
    let down = noise::<bf16>(ctx, 2, [experts * 16, 1])?;
    let weights = SwigluExperts::new(&gate_up, &down)?;
    // Only the last experts, which a list of addresses in the arguments could not reach.
    sim.run_only_last_blocks(Some(2));
    let mut fp8 = Fp8Experts::new(ctx, &weights)?;
    sim.take_counters();
    fp8.refresh(ctx, &weights)?;
    sim.run_only_last_blocks(None);
    let counted = sim.take_counters();
    assert_eq!([counted.launches, counted.host_waits, counted.allocations], [2, 0, 0]);
    Ok(())
}

/// With every pass's scratch memory at hand, one more pass in flight allocates only what it keeps.
fn keeps_only_what_the_backward_pass_needs(ctx: &Context, sim: &Sim) -> Outcome {
    const PASSES: usize = 8;
    let (experts, rows) = (8, TOKENS * TOPK);
    let model = Model::new(ctx, experts, false, true)?;
    let results = &mut model.results(ctx)?;
    let mut forward = |_| model.with_experts(|experts| model.forward(ctx, experts, results));
    let _earlier = (0..PASSES).map(&mut forward).collect::<Result<Vec<_>>>()?;
    sim.take_counters();
    let _later = (0..PASSES).map(&mut forward).collect::<Result<Vec<_>>>()?;
    let kept = sim.take_counters().bytes_allocated as usize / PASSES;

    let activations = 2 * (TOKENS * HIDDEN + rows * 2 * INNER);
    // Logits; ids, weights and four tables for each slot; and the plan's small tables.
    let routing = 4 * (TOKENS * experts + 6 * rows) + 6 * 128;
    assert!((activations..=activations + routing).contains(&kept), "{kept} bytes");
    Ok(())
}

fn capture<R>(ctx: &Context, work: impl FnOnce() -> Result<R>) -> Result<(Graph, R)> {
    // SAFETY: these tests use the results only after a replay.
    unsafe { ctx.capture(work) }
}

fn a_graph_replays_other_routing(ctx: &Context, sim: &Sim) -> Outcome {
    on_backends(ctx, OWN_KERNELS, || {
        for fp8 in [false, true] {
            let mut model = Model::new(ctx, 8, fp8, fp8)?;
            let (mut replayed, mut direct) = (model.results(ctx)?, model.results(ctx)?);
            ctx.release_scratch();
            let (graph, saved) = capture(ctx, || model.step(ctx, &mut replayed))?;
            let mut seen = Vec::new();
            // In the last round, all tokens choose the same experts.
            let alike = vec![random(&mut Rng::with_seed(7), [1, HIDDEN], 0.5).remove(0); TOKENS];
            for x in [
                noise(ctx, 5, model.x.shape())?,
                noise(ctx, 6, model.x.shape())?,
                upload(ctx, HIDDEN, &alike)?,
            ] {
                ctx.copy(&x, &mut model.x)?;
                sim.take_counters();
                // SAFETY: the model and the results are alive.
                unsafe { graph.replay() }?;
                assert_eq!(sim.take_counters().host_waits, 0);
                let counts = model.step(ctx, &mut direct)?.dispatched.expert_tokens().to_vec();
                assert!(replayed.bits(ctx)? == direct.bits(ctx)?);
                let on_device = saved.dispatched.device_expert_tokens().to_vec(ctx)?;
                assert!(on_device.iter().map(|&count| count as usize).eq(counts.iter().copied()));
                assert_eq!(saved.dispatched.global_expert_tokens(), counts);
                // These are never those of an earlier replay.
                let once = saved.dispatched.expert_tokens();
                assert_eq!(once, if seen.is_empty() { &counts[..] } else { &[] });
                assert!(!seen.contains(&counts));
                seen.push(counts);
            }
        }
        Ok(())
    })
}

fn a_graph_keeps_its_scratch_memory(ctx: &Context, _: &Sim) -> Outcome {
    let model = Model::new(ctx, 8, false, true)?;
    let (mut replayed, mut direct) = (model.results(ctx)?, model.results(ctx)?);
    // The capture finds all that it needs in the pool, and gives all of it back.
    model.step(ctx, &mut model.results(ctx)?)?;
    let (graph, ()) = capture(ctx, || model.step(ctx, &mut replayed).map(drop))?;
    let marks = vec![0x5Au8; 1 << 15];
    let take = |bytes: usize| {
        let mut taken = Matrix::scratch(ctx, [1, bytes])?;
        ctx.copy(View::new(&marks[..bytes], [1, bytes])?, &mut taken).map(|()| taken)
    };
    let taken = (6..=15).flat_map(|log| [1 << log; 4]).map(take).collect::<Result<Vec<_>>>()?;
    ctx.release_scratch();
    // SAFETY: the model and the results are alive.
    unsafe { graph.replay() }?;
    for matrix in taken {
        assert!(matrix.to_vec(ctx)? == marks[..matrix.cols()]);
    }
    model.step(ctx, &mut direct)?;
    assert!(replayed.bits(ctx)? == direct.bits(ctx)?);
    Ok(())
}

fn a_capture_that_would_wait_says_why(ctx: &Context, _: &Sim) -> Outcome {
    let model = Model::new(ctx, 8, false, true)?;
    let results = &mut model.results(ctx)?;
    let captured = capture(ctx, || Ok(model.step(ctx, results)?.dispatched.global_expert_tokens()));
    expect_error(captured, ErrorKind::Device, &["a graph cannot wait"])?;
    ctx.set_gemm_backend(GemmBackend::Cublas)?;
    let captured = capture(ctx, || {
        model.layer.dispatch(
            ctx,
            &mut ThreadComm::solo(),
            &model.x,
            &Matrix::scratch(ctx, [TOKENS, TOPK])?,
            &Matrix::scratch(ctx, [TOKENS, TOPK])?,
        )
    });
    expect_error(captured, ErrorKind::Device, &["a graph cannot wait"])?;
    Ok(model.step(ctx, results).map(drop)?)
}

/// A user's type that has only the methods which the traits require.
struct Wrapper<E>(E);

impl Experts<bf16> for Wrapper<&AnyExperts<'_>> {
    type Saved = SwigluSaved;

    fn count(&self) -> usize {
        self.0.count()
    }

    fn forward(
        &self,
        ctx: &Context,
        batch: &Batch<'_, bf16>,
        out: ViewMut<'_, bf16>,
    ) -> Result<SwigluSaved> {
        assert_eq!(batch.groups.iter().map(|group| group.rows.len()).sum::<usize>(), TOKENS * TOPK);
        self.0.forward(ctx, batch, out)
    }
}

impl ExpertsBackward<bf16> for Wrapper<&AnyExperts<'_>> {
    type Partials = SwigluPartials<bf16>;

    fn partials(
        &self,
        ctx: &Context,
        batch: &Batch<'_, bf16>,
        saved: &SwigluSaved,
        dout: View<'_, bf16>,
        dweights: ViewMut<'_, f32>,
    ) -> Result<Self::Partials> {
        self.0.partials(ctx, batch, saved, dout, dweights)
    }

    fn input_grads(
        &self,
        ctx: &Context,
        batch: &Batch<'_, bf16>,
        partials: &Self::Partials,
        dx: ViewMut<'_, bf16>,
    ) -> Result<()> {
        self.0.input_grads(ctx, batch, partials, dx)
    }
}

impl WeightGrads<bf16, SwigluPartials<bf16>> for Wrapper<ExpertGrads<'_>> {
    fn count(&self) -> usize {
        WeightGrads::<bf16, _>::count(&self.0)
    }

    fn add(
        &mut self,
        ctx: &Context,
        batch: &Batch<'_, bf16>,
        dout: View<'_, bf16>,
        partials: &SwigluPartials<bf16>,
    ) -> Result<()> {
        self.0.add(ctx, batch, dout, partials)
    }
}

/// With 64 experts some have no token, so in FP8 a gathered batch has fewer rows than a routed one.
fn experts_that_wrap_ours_get_the_same_bits(ctx: &Context) -> Outcome {
    for (experts, fp8, keep) in [(8, false, false), (64, true, true)] {
        let model = Model::new(ctx, experts, fp8, keep)?;
        let run = |wrap_experts: bool, wrap_grads: bool| {
            let results = &mut model.results(ctx)?;
            model.with_experts(|ours| match wrap_experts {
                true => model.step_with(ctx, &Wrapper(ours), wrap_grads, results),
                false => model.step_with(ctx, ours, wrap_grads, results),
            })?;
            results.bits(ctx)
        };
        let ours = run(false, false)?;
        assert!(ours == run(true, false)? && ours == run(false, true)?, "FP8: {fp8}");
    }
    Ok(())
}
