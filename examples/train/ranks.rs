//! A rank's place in the job.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;
use fused_moe::comm::{Communicator, Split};
use fused_moe::optim::deal;
use fused_moe::{Context, View, ViewMut};

use super::text::SHARDS;

/// `dp` replicas of `ep` ranks each. Every replica has all experts.
pub struct Ranks<'a> {
    /// All ranks, for the optimizer and the checkpoints.
    pub world: &'a mut dyn Communicator,
    /// This rank's replica, within which tokens travel.
    pub replica: Box<dyn Communicator + 'a>,
}

impl<'a> Ranks<'a> {
    pub fn new(world: &'a mut impl Split, ep: usize) -> Result<Self> {
        let replica = Box::new(world.split(world.rank() / ep, world.rank())?);
        Ok(Self { world, replica })
    }

    pub fn ep(&self) -> usize {
        self.replica.ranks()
    }

    pub fn dp(&self) -> usize {
        self.world.ranks() / self.ep()
    }

    /// This rank's shards of each batch. There may be none.
    pub fn shards(&self) -> Range<usize> {
        self.shards_of(self.world.rank())
    }

    /// Shards go to the replicas first, so the tokens that an expert sees don't depend on `ep`.
    fn shards_of(&self, rank: usize) -> Range<usize> {
        let of_replica = deal(SHARDS, rank / self.ep(), self.dp());
        let own = deal(of_replica.len(), rank % self.ep(), self.ep());
        of_replica.start + own.start..of_replica.start + own.end
    }

    /// Takes a value for each of this rank's shards, and gives those of all shards, in order.
    pub fn gather_shards<T: Pod>(&mut self, own: &[T]) -> Result<[T; SHARDS]> {
        let counts: Vec<_> = (0..self.world.ranks()).map(|r| self.shards_of(r).len()).collect();
        let host = Context::cpu();
        let mut all = [T::zeroed(); SHARDS];
        let send = View::new(bytemuck::cast_slice(own), [own.len(), size_of::<T>()])?;
        let recv = ViewMut::new(bytemuck::cast_slice_mut(&mut all), [SHARDS, size_of::<T>()])?;
        self.world.all_gather(&host, send, recv, &counts)?;
        self.world.wait(&host)?;
        Ok(all)
    }
}
