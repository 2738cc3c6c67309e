//! Expert-parallel training, with a thread for each rank.

use std::path::Path;
use std::thread;

use anyhow::ensure;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use fused_moe::ErrorKind::{Argument, Comm};
use fused_moe::candle_0_11::{AdamW, MoeLayer, Ranks, RouterOptions, State, Weights, var_builder};
use fused_moe::checkpoint::Checkpoint;
use fused_moe::optim::deal;
use fused_moe::shard::{ExpertMap, Share};

use crate::common::{Outcome, tests};
use crate::layer::{EXPERTS, HIDDEN, INNER, config, inputs};
use crate::optim::{params, store};
use crate::tensors::{CPU, backward, expect_error, expect_near, noise, values, variable};

tests! {
    every_candle_device: training_moves_between_numbers_of_ranks, balance_is_that_of_all_tokens;
    no_device: copies_start_equal, replicas_share_out_their_state, own_variables_with_one_name_stay_apart,
         the_first_failure_is_the_one_given, a_failure_reaches_the_other_ranks, experts_are_never_taken_for_copies,
        backward_passes_are_never_mixed_up, variables_of_single_experts_are_declared;
}

const KEYS: [&str; 3] = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"];

/// Each rank draws other weights.
fn weights(ranks: &Ranks, map: &VarMap, device: &Device) -> Outcome<Weights> {
    let own =
        ExpertMap::blocks(EXPERTS, ranks.expert_ranks())?.experts_of(ranks.expert_rank()).len();
    let shapes = [vec![EXPERTS, HIDDEN], vec![own, 2 * INNER, HIDDEN], vec![own, HIDDEN, INNER]];
    for (key, shape) in KEYS.into_iter().zip(shapes) {
        let var = variable(&(noise(ranks.rank() as u64, shape)? / 4.0)?, DType::F32, device)?;
        map.data().lock().unwrap().insert(key.into(), var);
    }
    Ok(Weights::part_from_builder(
        EXPERTS,
        own,
        HIDDEN,
        INNER,
        VarBuilder::from_varmap(map, DType::F32, device),
    )?)
}

fn layer(ranks: &Ranks, weights: Weights) -> candle_core::Result<MoeLayer> {
    MoeLayer::on_ranks(
        ranks,
        config(ranks.expert_ranks()).unwrap(),
        weights,
        RouterOptions::softmax(),
    )
}

/// Takes two steps between two checkpoints, and gives the last gradient norm.
fn train(
    count: usize,
    expert_ranks: usize,
    device: &Device,
    from: Option<&Path>,
    to: &Path,
) -> Outcome<f32> {
    let norms = Ranks::run_with_replicas(count, expert_ranks, |ranks| -> Outcome<_> {
        let map = VarMap::new();
        let layer = layer(ranks, weights(ranks, &map, device)?)?;
        let mut optimizer = AdamW::on_ranks(ranks, &map, params())?.max_norm(1.0)?;
        from.map(|from| State::on_ranks(ranks, &map).optimizer(&optimizer).load(from))
            .transpose()?;
        let [x, ..] = inputs()?;
        let own = deal(x.dim(0)?, ranks.rank(), ranks.count());
        let x = x.narrow(0, own.start, own.len())?;
        for _ in 0..2 {
            optimizer.step(&backward(
                &layer.forward(&x.force_contiguous()?.to_device(device)?)?,
                &x.force_contiguous()?,
            )?)?;
        }
        State::on_ranks(ranks, &map).optimizer(&optimizer).save(to)?;
        Ok(optimizer.report()?.gradient_norm)
    })?;
    ensure!(norms.iter().all(|&norm| norm == norms[0] && norm > 1.0), "{norms:?}");
    Ok(norms[0])
}

fn training_moves_between_numbers_of_ranks(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name);
    train(2, 2, device, None, &path("start"))?;
    let alone = train(1, 1, device, Some(&path("start")), &path("one"))?;
    for (name, expert_ranks) in [("four", 4), ("two replicas", 2), ("four replicas", 1)] {
        let together = train(4, expert_ranks, device, Some(&path("start")), &path(name))?;
        ensure!((together / alone - 1.0).abs() < 1e-5, "{together} and {alone}");
    }
    let read = |name, key| {
        Ok::<_, anyhow::Error>(
            var_builder(Checkpoint::open(path(name))?, DType::F32, CPU).get_unchecked(key)?,
        )
    };
    for key in KEYS {
        let change = |name| Ok::<_, anyhow::Error>((read(name, key)? - read("start", key)?)?);
        for name in ["four", "two replicas", "four replicas"] {
            expect_near(key, &change(name)?, &change("one")?, 1e-4)?;
        }
    }
    Ok(())
}

fn copies_start_equal() -> Outcome {
    let found = Ranks::run(3, |ranks| -> Outcome<_> {
        let map = VarMap::new();
        let layer = layer(ranks, weights(ranks, &map, CPU)?)?;
        AdamW::on_ranks(ranks, &map, params())?;
        let sum = ranks.sum(&Tensor::new(&[1, ranks.rank() as u32], CPU)?)?;
        ensure!(sum.to_vec1::<u32>()? == [3, 3]);
        Ok([values(&layer.weights().router)?, values(&layer.weights().down)?])
    })?;
    ensure!(found[1..].iter().all(|[router, down]| *router == found[0][0] && *down != found[0][1]));
    Ok(())
}

fn replicas_share_out_their_state() -> Outcome {
    let found = Ranks::run_with_replicas(4, 2, |ranks| -> Outcome<_> {
        let map = VarMap::new();
        let layer = layer(ranks, weights(ranks, &map, CPU)?)?;
        let optimizer = AdamW::on_ranks(ranks, &map, params())?;
        let moments = State::on_ranks(ranks, &map).optimizer(&optimizer).lend(|_, _, state| {
            let moments = state.shares().filter(|(key, _)| key.ends_with(".moment1_0"));
            Ok(moments.map(|(_, share)| share.len()).sum::<usize>())
        })?;
        Ok((moments, values(&layer.weights().down)?))
    })?;
    let moments = Vec::from_iter(found.iter().map(|(moments, _)| *moments));
    let whole = EXPERTS * HIDDEN * (1 + 3 * INNER);
    ensure!(moments.iter().sum::<usize>() == whole, "{moments:?}");
    ensure!(moments.iter().all(|&own| own < whole / 3), "{moments:?}");
    ensure!(found[0].1 == found[2].1 && found[1].1 == found[3].1 && found[0].1 != found[1].1);
    let uneven = Ranks::run_with_replicas(4, 3, |_| Outcome::Ok(()));
    ensure!(uneven.is_err_and(|error| error.to_string().contains("equal expert-parallel groups")));
    Ok(())
}

fn own_variables_with_one_name_stay_apart() -> Outcome {
    let after_a_step = |ranks: &Ranks, seed: usize| -> Outcome<_> {
        let map = VarMap::new();
        let own = variable(&noise(seed as u64, 4)?, DType::F32, CPU)?;
        map.data().lock().unwrap().insert("own".into(), own.clone());
        ranks.set_share(&own, Share::whole([4])?)?;
        let mut optimizer = AdamW::on_ranks(ranks, &map, params())?;
        optimizer.step(&store([(&own, noise(10 + seed as u64, 4)?)])?)?;
        values(&own)
    };
    let together = Ranks::run(2, |ranks| after_a_step(ranks, ranks.rank()))?;
    ensure!(together == [after_a_step(&Ranks::solo(), 0)?, after_a_step(&Ranks::solo(), 1)?]);
    Ok(())
}

fn a_failure_reaches_the_other_ranks() -> Outcome {
    // The communicators outlive the calls, so only being told can end the wait.
    let done = std::sync::Barrier::new(2);
    let run = |ranks: &Ranks| {
        let layer = layer(ranks, weights(ranks, &VarMap::new(), CPU)?)?;
        let elsewhere =
            thread::scope(|scope| scope.spawn(|| ranks.with_comm(|_| Ok(()))).join().unwrap());
        done.wait();
        let result = layer.forward(&noise(1, (4, HIDDEN + ranks.rank()))?);
        done.wait();
        expect_error(elsewhere, Argument, &["belongs to the thread"])?;
        expect_error(result, [Comm, Argument][ranks.rank()], &["[4, 33]"])
    };
    Ranks::run(2, run).map(drop)
}

fn experts_are_never_taken_for_copies() -> Outcome {
    Ranks::run(2, |ranks| -> Outcome<_> {
        let map = VarMap::new();
        let weights = weights(ranks, &map, CPU)?;
        AdamW::on_ranks(ranks, &map, params())?;
        let made = layer(ranks, weights);
        ensure!(made.is_err_and(|error| error.to_string().contains("make the layers before")));
        Ok(())
    })?;
    Ranks::run(2, |ranks| -> Outcome<_> {
        let map = VarMap::new();
        let mut weights = weights(ranks, &map, CPU)?;
        weights.down = weights.down.detach();
        let (before, layer) = (values(&weights.down)?, layer(ranks, weights)?);
        AdamW::on_ranks(ranks, &map, params())?;
        ensure!(values(&layer.weights().down)? == before);
        let router = map.data().lock().unwrap()[KEYS[0]].clone();
        expect_error(AdamW::new(vec![router], params()), Argument, &["`AdamW::on_ranks`"])?;
        expect_error(State::new(&map).lend(|_, _, _| Ok(())), Argument, &["`State::on_ranks`"])?;
        // An error that all ranks share leaves the communicator usable.
        ensure!(State::on_ranks(ranks, &map).load("no such folder").is_err());
        Ok(ranks.sum(&noise(1, 1)?).map(drop)?)
    })
    .map(drop)
}

/// Takes a step with experts that are stacked from a variable each and scaled by one of all, and
/// gives the variables' values by expert.
fn train_single_experts(
    count: usize,
    key: fn(usize, usize) -> String,
    declares: bool,
) -> Outcome<Vec<f32>> {
    let folder = tempfile::tempdir()?;
    Ranks::run(count, |ranks| -> Outcome {
        let map = VarMap::new();
        let new = |name: String, value: Tensor| -> Outcome<Tensor> {
            let var = variable(&value, DType::F32, CPU)?;
            map.data().lock().unwrap().insert(name, var.clone());
            Ok(var.as_tensor().clone())
        };
        let own = deal(EXPERTS, ranks.rank(), count);
        let scale = new("scale".into(), Tensor::new(&[0.5f32], CPU)?)?;
        let mut downs = Vec::new();
        for (local, expert) in own.clone().enumerate() {
            downs.push(new(key(local, expert), noise(expert as u64, (HIDDEN, INNER))?)?);
        }
        if declares {
            ranks.set_copy(&scale)?;
            for down in &downs {
                ranks.set_share(down, Share::whole(down.dims())?)?;
            }
        }
        let router = noise(20, (EXPERTS, HIDDEN))?;
        let gate_up = noise(21, (EXPERTS, 2 * INNER, HIDDEN))?.narrow(0, own.start, own.len())?;
        let gate_up = gate_up.force_contiguous()?;
        let down = Tensor::stack(&downs, 0)?.broadcast_mul(&scale)?;
        let layer = layer(ranks, Weights::new(&router, &gate_up, &down.detach()))?;
        let mut optimizer = AdamW::on_ranks(ranks, &map, params())?;
        let layer = layer.with_weights(Weights::new(&router, &gate_up, &down))?;

        let tokens = deal(32, ranks.rank(), count);
        let x =
            noise(22, (32, HIDDEN))?.narrow(0, tokens.start, tokens.len())?.force_contiguous()?;
        optimizer.step(&backward(&layer.forward(&x)?, &x)?)?;
        State::on_ranks(ranks, &map).save(folder.path())?;
        Ok(())
    })?;
    let saved = var_builder(Checkpoint::open(folder.path())?, DType::F32, CPU);
    let mut found = Vec::new();
    for name in (0..EXPERTS).map(|expert| key(expert, expert)).chain(["scale".into()]) {
        found.extend(values(&saved.get_unchecked(&name)?)?);
    }
    Ok(found)
}

fn variables_of_single_experts_are_declared() -> Outcome {
    let global = |_, expert| format!("experts.{expert}.down_proj.weight");
    let alone = train_single_experts(1, global, false)?;
    let together = train_single_experts(2, global, true)?;
    ensure!(alone.iter().zip(together).all(|(a, b)| (a - b).abs() < 1e-5));

    let refusal = |key| train_single_experts(2, key, false).unwrap_err().to_string();
    let by_name = refusal(|local, _| format!("experts.{local}.down_proj.weight"));
    let by_graph = refusal(|local, _| format!("down.{local}"));
    ensure!(by_name.contains("is named as experts") && by_name.contains("set_share"), "{by_name}");
    ensure!(by_graph.contains("`down` is made from a variable"), "{by_graph}");
    Ok(())
}

fn backward_passes_are_never_mixed_up() -> Outcome {
    let errors = Ranks::run(2, |ranks| -> Outcome<_> {
        let layer = layer(ranks, weights(ranks, &VarMap::new(), CPU)?)?;
        let x = noise(1, (4, HIDDEN))?;
        let outputs = [layer.forward(&x)?, layer.forward(&x)?];
        Ok(outputs[ranks.rank()].backward().map(drop).map_err(|error| error.to_string()))
    })?;
    let is_told = |result: &Result<(), String>| {
        result.as_ref().is_err_and(|error| error.contains("graphs differ"))
    };
    ensure!(errors.iter().all(is_told), "{errors:?}");
    Ok(())
}

fn the_first_failure_is_the_one_given() -> Outcome {
    let result = Ranks::run(3, |ranks| {
        ensure!(ranks.rank() != 2, "the cause");
        Ok(ranks.sum(&noise(1, 1)?)?)
    });
    ensure!(result.unwrap_err().to_string() == "the cause");
    Ok(())
}

/// The ranks have 3, 8 and 8 tokens that are not padding.
fn balance_is_that_of_all_tokens(device: &Device) -> Outcome {
    let [x, router, ..] = inputs()?;
    let padding = Tensor::from_iter((0..24).map(|token| u8::from(token < 5)), CPU)?;
    let balance = |ranks: &Ranks| -> Outcome<_> {
        let mut weights = weights(ranks, &VarMap::new(), device)?;
        weights.router = router.to_device(device)?;
        let bias = Tensor::new(&[0f32; EXPERTS], device)?;
        let options = RouterOptions::sigmoid().bias(&bias);
        let layer = MoeLayer::on_ranks(ranks, config(ranks.count())?, weights, options)?;
        let own = deal(24, ranks.rank(), ranks.count());
        let part = |all: &Tensor| {
            all.narrow(0, own.start, own.len())?.force_contiguous()?.to_device(device)
        };
        let routing = layer.route(&part(&x)?, Some(&part(&padding)?))?;
        let loss = ranks.sum(&layer.aux_loss(&routing, 0.5)?)?;
        layer.update_bias([&routing, &routing], 0.25)?;
        let counts = layer.count_experts([&routing, &routing])?;
        Ok((loss.to_device(CPU)?, values(&bias)?, values(&counts)?))
    };
    let (alone, together) = (balance(&Ranks::solo())?, Ranks::run(3, balance)?);
    let scores = candle_nn::ops::sigmoid(&x.narrow(0, 5, 19)?.matmul(&router.t()?)?)?;
    let counts = (Tensor::new(&alone.2[..], CPU)? / 2.0)?;
    let sum = scores.broadcast_div(&scores.sum_keepdim(1)?)?.broadcast_mul(&counts)?.sum_all()?;
    let expected = (sum * (0.5 * EXPERTS as f64 / (2.0 * 19.0 * 19.0)))?;
    ensure!(
        alone.2.iter().sum::<f32>() == 76.0 && alone.1.contains(&0.25) && alone.1.contains(&-0.25)
    );
    for (loss, bias, counts) in together.iter().chain([&alone]) {
        expect_near("the loss", loss, &expected, 1e-5)?;
        ensure!((bias, counts) == (&alone.1, &alone.2));
    }
    Ok(())
}
