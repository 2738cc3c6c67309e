//! A weight and its f32 master are one value. If a load filled only one, the next step would undo it.

use std::collections::{HashMap, HashSet};

use super::resolve::Task;
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::optim::keys::MASTER;
use crate::shard::local_tensor::LocalTensor;
use crate::{DType, Result};

/// Fills each `untouched` master from its weight, and each such weight from its master.
pub(super) fn complete<'a>(
    entries: &'a [LocalTensor],
    untouched: &mut Vec<String>,
    tasks: &mut Vec<Task<'a>>,
) -> Result<()> {
    if untouched.is_empty() {
        return Ok(());
    }
    let values: HashMap<_, _> = tasks.iter().map(|task| (&*task.entry.key, &task.expr)).collect();
    let lacking: HashSet<_> = untouched.iter().collect();
    let mut added = Vec::new();
    for entry in entries.iter().filter(|entry| lacking.contains(&entry.key)) {
        if let Some(value) = counterpart(entry, &values) {
            added.push(Task::copy(entry, value.cast(entry.dtype())?));
        }
    }
    let filled: HashSet<_> = added.iter().map(|task| &task.entry.key).collect();
    untouched.retain(|key| !filled.contains(key));
    tasks.extend(added);
    Ok(())
}

fn counterpart<'a>(entry: &LocalTensor, values: &HashMap<&str, &'a Expr>) -> Option<&'a Expr> {
    let is_narrow = |dtype| matches!(dtype, DType::F16 | DType::BF16);
    let value = if is_narrow(entry.dtype()) {
        let master = *values.get(&*format!("{}{MASTER}", entry.key))?;
        (master.dtype == DType::F32).then_some(master)
    } else {
        let weight = *values.get(entry.key.strip_suffix(MASTER)?)?;
        (entry.dtype() == DType::F32 && is_narrow(weight.dtype)).then(|| before_rounding(weight))
    };
    value.filter(|value| value.shape[..] == *entry.share.global_shape())
}

fn before_rounding(weight: &Expr) -> &Expr {
    if matches!(weight.op, ExprOp::Cast { .. }) { &weight.inputs[0] } else { weight }
}
