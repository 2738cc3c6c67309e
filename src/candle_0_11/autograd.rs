//! Puts a finished result into candle's graph, with any number of inputs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor,
};

use super::backward::divert;
use super::memory::{Output, in_rows};
use super::{argument_error, ensure, lock};

/// One for each input. It may be `None` only if the input does not [track](Tensor::track_op) gradients.
pub(super) type Gradients = Vec<Option<Tensor>>;

type Backward = Box<dyn Fn(&Tensor) -> Result<Gradients> + Send + Sync>;

/// Refuses an argument whose gradient would be lost.
pub(super) fn expect_no_gradient(op: &str, name: &str, tensor: &Tensor) -> Result<()> {
    ensure!(!tensor.track_op(), "{op} has no gradient, but `{name}` needs one: detach it first");
    Ok(())
}

/// Makes `output` a tensor that depends on `inputs`. `backward` gets its gradient, in rows.
pub(super) fn record(
    name: &'static str,
    output: Output,
    inputs: &[Tensor],
    backward: impl Fn(&Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !inputs.iter().any(Tensor::track_op) {
        return output.tensor();
    }
    let mut output = output;
    let mut inputs = inputs;
    let mut backward = Box::new(backward) as Backward;
    // An op has three inputs at most. So a scalar stands for all but the last two, and their
    // gradients wait for its turn, which always comes later. The scalar may need the same again.
    let mut outer = Vec::new();
    while let [rest @ .., second, third] = inputs
        && rest.len() > 1
    {
        let (own, of_rest) = split(backward, rest);
        outer.push((output, [second, third], own));
        (output, inputs, backward) = (scalar_like(&rest[0])?, rest, of_rest);
    }
    let last = |at: usize| &inputs[at.min(inputs.len() - 1)];
    let innermost = Node::apply(name, output, [last(0), last(1), last(2)], backward);
    outer.into_iter().rev().fold(innermost, |scalar, (output, [second, third], backward)| {
        Node::apply(name, output, [&scalar?, second, third], backward)
    })
}

fn scalar_like(tensor: &Tensor) -> Result<Output> {
    Output::new(tensor.device(), DType::F32, ())?.zeroed()
}

/// The backward passes of an op whose first input stands for `rest`, and of that scalar.
fn split(backward: Backward, rest: &[Tensor]) -> (Backward, Backward) {
    // Several threads may walk one graph at once.
    let waiting = Arc::new(Mutex::new(HashMap::<ThreadId, Gradients>::new()));
    let kept = waiting.clone();
    let count = rest.len();
    let first = rest[0].clone();
    let is_tracked = rest.iter().any(Tensor::track_op);
    let own = move |gradient: &Tensor| {
        let mut gradients = backward(gradient)?;
        let own = gradients.split_off(count);
        if is_tracked {
            lock(&kept).insert(thread::current().id(), gradients);
        }
        Ok([vec![Some(scalar_like(&first)?.tensor()?)], own].concat())
    };
    let of_rest = move |_: &Tensor| {
        let gradients = lock(&waiting).remove(&thread::current().id());
        gradients.ok_or_else(|| argument_error("the backward pass skipped a part of an op".into()))
    };
    (Box::new(own), Box::new(of_rest))
}

struct Node {
    name: &'static str,
    result: Mutex<Option<(Storage, Shape)>>,
    backward: Backward,
}

impl Node {
    fn apply(
        name: &'static str,
        output: Output,
        [a, b, c]: [&Tensor; 3],
        backward: Backward,
    ) -> Result<Tensor> {
        a.apply_op3(b, c, Self { name, result: Mutex::new(Some(output.finish()?)), backward })
    }
}

/// Defines the forward pass on one device, which only hands over the finished result.
macro_rules! give_result {
    ($name:ident, $Device:ident, $S:ty) => {
        fn $name(
            &self,
            _: &$S,
            _: &Layout,
            _: &$S,
            _: &Layout,
            _: &$S,
            _: &Layout,
        ) -> Result<($S, Shape)> {
            let Some((Storage::$Device(storage), shape)) = lock(&self.result).take() else {
                return Err(argument_error(format!(
                    "{}: the inputs are on several devices",
                    self.name
                )));
            };
            Ok((storage, shape))
        }
    };
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        self.name
    }

    give_result!(cpu_fwd, Cpu, CpuStorage);
    give_result!(cuda_fwd, Cuda, CudaStorage);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        node: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let mut gradients = (self.backward)(&in_rows(gradient)?)?.into_iter();
        // candle would spend two passes over a gradient that nothing needs.
        let mut next = |input: &Tensor| {
            let gradient = gradients.next().flatten().filter(|_| input.track_op());
            gradient.map_or(Ok(None), |gradient| divert(node, input, gradient))
        };
        Ok((next(a)?, next(b)?, next(c)?))
    }
}
