//! The degrees of parallelism and the other settings of a layout.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::rule::TensorRule;
use crate::Result;
use crate::error::ensure;
use crate::shard::mesh::count_ranks;
use crate::shard::{ExpertMap, Sharding};

/// Every rule is tried on every parameter.
const MAX_RULES: usize = 1024;

/// How a model and its optimizer state are spread over ranks.
///
/// ```
/// # use fused_moe::DType::{BF16, F32};
/// # use fused_moe::shard::{Layout, TensorSpec};
/// let tensors = [
///     TensorSpec::new("layers.0.mlp.experts.down_proj", BF16, [8, 16, 64]),
///     TensorSpec::new("layers.0.mlp.experts.down_proj.moment1_0", F32, [8, 16, 64]),
/// ];
/// let layout = Layout::builder().tensor_parallel(2).data_parallel(2).expert_parallel(4).build()?;
/// let moment = layout.assign(&tensors)?.share(1, 3).unwrap();
/// assert_eq!(moment.ranges(0), [6..8]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
///
#[doc = include_str!("reference.md")]
#[doc(alias("ParallelConfig", "hybrid_configs", "parallel_state"))]
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub(super) pp: usize,
    pub(super) layers: Option<Vec<usize>>,
    pub(super) tp: usize,
    pub(super) dp: usize,
    pub(super) ep: usize,
    pub(super) table: Option<Arc<ExpertMap>>,
    pub(super) sharding: Sharding,
    pub(super) whole_blocks: bool,
    pub(super) transposed: Option<bool>,
    pub(super) rules: Vec<TensorRule>,
    /// The tensors whose gate and up alternate by shard already, each with that axis.
    pub(crate) interleaved: BTreeMap<String, usize>,
}

impl Layout {
    /// Starts from one rank that holds everything.
    pub fn builder() -> LayoutBuilder {
        let layout = Self {
            pp: 1,
            layers: None,
            tp: 1,
            dp: 1,
            ep: 1,
            table: None,
            sharding: Sharding::None,
            whole_blocks: false,
            transposed: None,
            rules: Vec::new(),
            interleaved: BTreeMap::new(),
        };
        LayoutBuilder { layout, dp: None }
    }

    /// Assigns the experts to this many ranks in blocks. Every rank holds all other tensors whole.
    pub fn expert_parallel(ranks: usize) -> Result<Self> {
        Self::builder().expert_parallel(ranks).build()
    }

    /// The number of ranks: stages × tensor-parallel × data-parallel.
    pub fn ranks(&self) -> usize {
        self.pp * self.tp * self.dp
    }

    #[cfg(feature = "checkpoint")]
    pub(crate) fn tensor_parallel(&self) -> usize {
        self.tp
    }
}

/// The settings of a [`Layout`]. A later call replaces what an earlier one set, but rules add up.
#[derive(Clone, Debug)]
#[must_use]
pub struct LayoutBuilder {
    layout: Layout,
    dp: Option<usize>,
}

impl LayoutBuilder {
    /// Pipeline stages with equally many layers. The first stages take those left over.
    #[doc(alias("pipeline_parallel", "pipeline_model_parallel_size", "pp_degree"))]
    pub fn stages(mut self, stages: usize) -> Self {
        self.layout.pp = stages;
        self.layout.layers = None;
        self
    }

    /// Pipeline stages with these numbers of layers.
    pub fn layers_per_stage(mut self, layers: impl Into<Vec<usize>>) -> Self {
        let layers = layers.into();
        self.layout.pp = layers.len();
        self.layout.layers = Some(layers);
        self
    }

    /// The ranks among which linear weights and embeddings are cut.
    #[doc(alias("tensor_model_parallel_size", "mp_degree"))]
    pub fn tensor_parallel(mut self, ranks: usize) -> Self {
        self.layout.tp = ranks;
        self
    }

    /// The copies of each tensor-parallel group: by default, just enough for the experts' ranks.
    #[doc(alias("dp_degree"))]
    pub fn data_parallel(mut self, ranks: usize) -> Self {
        self.dp = Some(ranks);
        self
    }

    /// The ranks to which experts are assigned whole, in blocks. It must divide the ranks of a
    /// stage. With 1, experts are cut like any other weights.
    #[doc(alias("expert_model_parallel_size", "ep_degree"))]
    pub fn expert_parallel(mut self, ranks: usize) -> Self {
        self.layout.ep = ranks;
        self.layout.table = None;
        self
    }

    /// As [`expert_parallel`](Self::expert_parallel), by any table.
    pub fn expert_map(mut self, map: ExpertMap) -> Self {
        self.layout.ep = map.ranks();
        self.layout.table = Some(Arc::new(map));
        self
    }

    /// How optimizer state is sharded over the copies of a parameter.
    pub fn sharding(mut self, sharding: impl Into<Sharding>) -> Self {
        self.layout.sharding = sharding.into();
        self
    }

    /// Whether FP8 codes are cut in whole blocks, however uneven that is. Otherwise a cut inside a
    /// block is an error.
    pub fn whole_blocks(mut self, whole_blocks: bool) -> Self {
        self.layout.whole_blocks = whole_blocks;
        self
    }

    /// Whether linear weights are `[in, out]`, as Paddle's are. By default the shapes of a fused gate
    /// and up weight and its down weight tell, and without such a pair they are `[out, in]`.
    pub fn transposed(mut self, transposed: bool) -> Self {
        self.layout.transposed = Some(transposed);
        self
    }

    /// Adds a rule, up to 1,024. A parameter takes the first that matches it.
    pub fn rule(mut self, rule: TensorRule) -> Self {
        self.layout.rules.push(rule);
        self
    }

    /// Checks that the settings fit together, on at most 2²⁰ ranks.
    pub fn build(self) -> Result<Layout> {
        let Layout { pp, tp, ep, ref rules, .. } = self.layout;
        for (name, degree) in [("pp", pp), ("tp", tp), ("dp", self.dp.unwrap_or(1)), ("ep", ep)] {
            count_ranks(&[degree]).map_err(|error| error.about(name))?;
        }
        let dp = self.dp.unwrap_or(ep.div_ceil(tp));
        count_ranks(&[pp, tp, dp]).map_err(|error| error.about("pp x tp x dp"))?;
        ensure!(
            (tp * dp).is_multiple_of(ep),
            "ep = {ep} does not divide the ranks of a stage, tp x dp = {tp} x {dp}"
        );
        ensure!(
            rules.len() <= MAX_RULES,
            "expected at most {MAX_RULES} rules, not {}",
            rules.len()
        );
        rules.iter().try_for_each(|rule| rule.check(pp))?;
        Ok(Layout { dp, ..self.layout })
    }
}
