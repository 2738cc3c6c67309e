use crate::comm::Communicator;
use crate::error::ensure;
use crate::ops::MAX_TOPK;
use crate::shard::ExpertMap;
use crate::{Block, Context, DType, Error, ErrorKind, Matrix, Recipe, Result, Scheme};

use super::all_to_all::gather_to_host;

/// How activations are quantised in an FP8 layer.
pub(super) const ACTIVATIONS: Scheme = Scheme::new(Block::B1x128, Recipe::PaddlePow2);
/// FP8 GEMMs take an expert's rows in multiples of this, and so do sub-batches.
const FP8_ROWS: usize = 128;
/// Keeps the sizes of rows far from overflow.
const MAX_HIDDEN: usize = 1 << 24;

/// Where the rows of a token's experts are added up. With one rank, both give the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// Every row returns to its token's rank, which adds them in the order of their experts.
    ///
    /// The bits then depend neither on the ranks nor on the sub-batches, provided that the experts
    /// compute a row in the same way whatever rows surround it. This crate's experts do, except
    /// with [cuBLAS](crate::GemmBackend::Cublas), which picks its algorithm by the shape.
    #[default]
    Ordered,
    /// Each rank adds up its own experts and returns one row per token. That is less traffic and
    /// memory, but the low bits depend on which experts share a rank.
    PerRank,
}

/// The sizes and choices of a [`MoeLayer`](super::MoeLayer).
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerConfig {
    pub(crate) hidden: usize,
    pub(crate) topk: usize,
    pub(crate) experts: ExpertMap,
    pub(crate) fp8: bool,
    pub(super) combine: Combine,
    pub(super) subbatch_rows: Option<usize>,
    pub(super) keep_activations: bool,
    alignment: Option<usize>,
}

impl LayerConfig {
    /// Tokens of `hidden` values each go to `topk` of these experts.
    pub fn new(hidden: usize, topk: usize, experts: ExpertMap) -> Self {
        Self {
            hidden,
            topk,
            experts,
            fp8: false,
            combine: Combine::default(),
            subbatch_rows: None,
            keep_activations: false,
            alignment: None,
        }
    }

    /// Tokens travel and reach the experts as e4m3, in 1x128 blocks with power-of-two scales.
    pub fn fp8(self) -> Self {
        Self { fp8: true, ..self }
    }

    /// Where rows are added up. The default is [`Combine::Ordered`].
    pub fn combine(self, combine: Combine) -> Self {
        Self { combine, ..self }
    }

    /// Runs one expert at a time, on at most `rows` rows, a multiple of 128. The experts'
    /// intermediate values then take memory for that many rows, however skewed the routing is.
    pub fn subbatch_rows(self, rows: usize) -> Self {
        Self { subbatch_rows: Some(rows), ..self }
    }

    /// Asks the experts to keep what their backward pass would otherwise compute again.
    ///
    /// This crate's experts then hold 2I values for every row, sub-batches or not, and save a
    /// quarter of the backward pass's arithmetic. The bits stay the same.
    #[doc(alias("recompute"))]
    pub fn keep_activations(self) -> Self {
        Self { keep_activations: true, ..self }
    }

    /// Pads each expert's rows to a multiple of `rows`. The default is 128 in FP8, and else 1.
    pub fn alignment(self, rows: usize) -> Self {
        Self { alignment: Some(rows), ..self }
    }

    /// For one expert of this rank alone, with the same sub-batches, and never in FP8.
    pub(crate) fn for_shared_expert(&self, hidden: usize) -> Result<Self> {
        let Self { subbatch_rows, keep_activations, .. } = *self;
        Ok(Self {
            subbatch_rows,
            keep_activations,
            ..Self::new(hidden, 1, ExpertMap::blocks(1, 1)?)
        })
    }

    pub(super) fn row_alignment(&self) -> usize {
        self.alignment.unwrap_or(if self.fp8 { FP8_ROWS } else { 1 })
    }

    pub(super) fn check(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        dtype: DType,
    ) -> Result<()> {
        let Self { hidden, topk, .. } = *self;
        let alignment = self.row_alignment();
        let most_topk = MAX_TOPK.min(self.experts.experts());
        ensure!(
            (1..=MAX_HIDDEN).contains(&hidden),
            "MoeLayer: `hidden` is {hidden}, expected 1 to {MAX_HIDDEN}"
        );
        ensure!(
            (1..=most_topk).contains(&topk),
            "MoeLayer: `topk` is {topk}, expected 1 to {most_topk}"
        );
        ensure!(
            (1..=1 << 16).contains(&alignment),
            "MoeLayer: `alignment` is {alignment}, expected 1 to 65536"
        );
        if let Some(rows) = self.subbatch_rows {
            for step in [FP8_ROWS, alignment] {
                ensure!(
                    rows > 0 && rows.is_multiple_of(step),
                    "MoeLayer: `subbatch_rows` is {rows}, expected a positive multiple of {step}"
                );
            }
        }
        let ranks = self.experts.ranks();
        let rank = comm.rank();
        ensure!(
            ranks == comm.ranks() && rank < ranks,
            "MoeLayer: the experts are on {ranks} ranks, but the communicator is rank {rank} of {}",
            comm.ranks()
        );

        // Ranks that disagree would misread each other's bytes, or send tokens to the wrong expert.
        let settings = [
            ("`hidden`", hidden),
            ("`topk`", topk),
            ("the number of experts", self.experts.experts()),
            ("the bytes of an activation", dtype.size()),
            ("`fp8`", self.fp8.into()),
            ("`combine`", self.combine as usize),
        ];
        expect_equal(ctx, comm, &settings.map(|(_, value)| value), |i| settings[i].0.to_owned())?;
        expect_equal(ctx, comm, self.experts.table(), |expert| {
            format!("the rank of expert {expert}")
        })
    }
}

/// Fails, on every rank, unless all have the same values.
fn expect_equal(
    ctx: &Context,
    comm: &mut dyn Communicator,
    values: &[usize],
    name: impl Fn(usize) -> String,
) -> Result<()> {
    if comm.ranks() == 1 {
        return Ok(());
    }
    let own: Vec<i32> = values.iter().map(|&value| value as i32).collect();
    let all = gather_to_host(ctx, comm, Matrix::from_slice(ctx, &own, [1, own.len()])?.view())?;
    for (rank, theirs) in all.iter().enumerate() {
        if let Some(i) = (0..values.len()).find(|&i| theirs[i] != all[0][i]) {
            let message = format!(
                "MoeLayer: {} is {} on rank 0, but {} on rank {rank}",
                name(i),
                all[0][i],
                theirs[i]
            );
            return Err(Error::new(ErrorKind::Comm, message));
        }
    }
    Ok(())
}
