//! Which of a framework's variables are a rank's own, and which are copies of one tensor.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use super::Job;
use crate::Result;
use crate::device::lock;
use crate::error::ensure;
use crate::shard::Share;
use crate::shard::layout::experts_in;
use crate::shard::rect::Rect;

const CURE: &str = "before making the optimizer, call `set_share` if it is this rank's own, or \
                    `set_copy` if all ranks have the same";

/// What a framework's tensor is known by.
#[derive(Clone, Debug)]
pub struct TensorId {
    /// Equal for all views of one storage, such as a variable and what is detached from it, and
    /// for no other in the process. An address serves.
    pub storage: usize,
    /// Its shape.
    pub dims: Vec<usize>,
    /// Whether it lies in row-major order from the start of the storage.
    pub is_contiguous: bool,
    /// Keeps the storage alive, so that no other gets its number.
    pub owner: Arc<dyn Any + Send + Sync>,
}

/// What one rank knows of its tensors.
#[derive(Default)]
pub(super) struct Registry {
    tensors: HashMap<usize, KnownTensor>,
    /// This rank's experts in any layer on several ranks, once there is one.
    experts: Option<HashSet<usize>>,
}

#[derive(Clone)]
struct KnownTensor {
    id: TensorId,
    /// A copy has none.
    share: Option<Share>,
    /// Whether it was said to be a share or a copy, and not merely taken for a copy.
    is_declared: bool,
}

/// Those of every job of several ranks in this process.
static REGISTRIES: Mutex<Vec<Weak<Mutex<Registry>>>> = Mutex::new(Vec::new());

impl Registry {
    pub fn new(ranks: usize) -> Arc<Mutex<Self>> {
        let registry = Arc::default();
        let mut all = lock(&REGISTRIES);
        all.retain(|other| other.strong_count() > 0);
        all.extend((ranks > 1).then(|| Arc::downgrade(&registry)));
        registry
    }
}

impl Job {
    /// Says that a variable is no copy, but this rank's own share of a larger tensor. Only its
    /// data-parallel replicas hold it too.
    pub fn set_share(&self, variable: TensorId, share: Share) -> Result<()> {
        let [found, wanted] = [&variable.dims, share.shape()];
        ensure!(
            found == wanted,
            "set_share: `variable` has shape {found:?}, but the share {wanted:?}"
        );
        self.register(KnownTensor { id: variable, share: Some(share), is_declared: true })
    }

    /// Says that every rank has the same variable. That is assumed of any other too, unless it is
    /// named as another rank's experts are, or [experts are made from it](Self::expect_declared).
    pub fn set_copy(&self, variable: TensorId) -> Result<()> {
        self.register(KnownTensor { id: variable, share: None, is_declared: true })
    }

    /// Checks a variable from which the experts' tensor `name` is computed. Were a rank's own
    /// taken for a copy, it would get other experts' values and gradients.
    pub fn expect_declared(&self, name: &str, variable: &TensorId) -> Result<()> {
        ensure!(
            self.expert_ranks() == 1 || self.find(variable).is_some_and(|known| known.is_declared),
            "`{name}` is made from a variable of shape {:?}: {CURE}",
            variable.dims
        );
        Ok(())
    }

    fn register(&self, known: KnownTensor) -> Result<()> {
        ensure!(
            self.find(&known.id).is_none_or(|old| old.share.is_some() == known.share.is_some()),
            "a tensor of shape {:?} cannot be both a copy and a rank's share: make the layers \
             before the optimizer, which overwrites every copy with rank 0's",
            known.id.dims
        );
        lock(self.registry()).tensors.insert(known.id.storage, known);
        Ok(())
    }

    fn find(&self, id: &TensorId) -> Option<KnownTensor> {
        lock(self.registry()).tensors.get(&id.storage).cloned()
    }

    pub(super) fn add_experts(&self, own: &[usize]) {
        lock(self.registry()).experts.get_or_insert_default().extend(own);
    }

    /// A variable's share, unless it is a copy. `owner` is the type that asks.
    pub(super) fn share_of(&self, owner: &str, name: &str, id: &TensorId) -> Result<Option<Share>> {
        let shape = &id.dims;
        let known = self.find(id);
        let jobs = Vec::from_iter(lock(&REGISTRIES).iter().filter_map(Weak::upgrade));
        ensure!(
            known.is_some() || !jobs.iter().any(|job| lock(job).tensors.contains_key(&id.storage)),
            "a variable of shape {shape:?} belongs to a layer on several ranks: use \
             `{owner}::on_ranks` with those ranks"
        );
        let Some(known) = known.filter(|known| known.is_declared) else {
            // Frozen experts that are numbered by rank are given away only by their names.
            let mut named = experts_in(name, &Rect::whole(shape)).unwrap_or_default();
            let own = &lock(self.registry()).experts;
            ensure!(
                own.as_ref().is_none_or(|own| named.all(|expert| own.contains(&expert))),
                "the variable {name:?} is named as experts are that another rank has: {CURE}"
            );
            return Ok(None);
        };
        ensure!(
            known.share.is_none() || (known.id.dims == *shape && known.id.is_contiguous),
            "a variable of shape {shape:?} holds a rank's share in another shape, {:?}",
            known.id.dims
        );
        Ok(known.share)
    }

    /// Whether a variable is a share. If nothing is known of it, it is a copy from now on.
    pub(super) fn settle(&self, name: &str, id: &TensorId) -> Result<bool> {
        let share = self.share_of("AdamW", name, id)?;
        if self.find(id).is_none() {
            self.register(KnownTensor { id: id.clone(), share: None, is_declared: false })?;
        }
        Ok(share.is_some())
    }
}
