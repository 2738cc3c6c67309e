//! The communicators. One table of cases runs over each, and all must give the results of threads.

mod calls;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod threads;
mod users;

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use fused_moe::comm::{Communicator, Split};
use fused_moe::{Context, Matrix, Result};

use crate::common::{Outcome, Suite};
use threads::Threads;

/// A timeout that no sound case reaches, even on a busy machine.
#[cfg(any(feature = "mpi", feature = "nccl"))]
const PATIENT: Duration = Duration::from_secs(60);

/// What each rank has computed.
type Results = Vec<Vec<u8>>;

/// A kind of communicator.
trait Network: Sized + 'static {
    const NAME: &str;
    /// Whether ranks hear why another has gone, and compare their counts on every device.
    const TALKS: bool = true;
    /// What the ranks are started with.
    type Root: Communicator;
    type Comm: Split;

    /// Runs a case of the table on each rank.
    fn launch(ctx: &Context, case: &str, ranks: usize, folder: &Path) -> Outcome<Results>;

    /// A new group of all ranks, whose failure leaves `root` usable.
    fn connect(ctx: &Context, root: &mut Self::Root) -> Result<Self::Comm>;

    fn set_timeout(comm: &mut Self::Comm, timeout: Duration);
}

struct Rank<'a, N: Network> {
    ctx: &'a Context,
    root: &'a mut N::Root,
    /// Shared by the ranks.
    folder: &'a Path,
}

impl<N: Network> Rank<'_, N> {
    fn connect(&mut self) -> Result<N::Comm> {
        N::connect(self.ctx, self.root)
    }

    fn barrier(&mut self) -> Result<()> {
        let counts = vec![1; self.root.ranks()];
        gather(&Context::cpu(), self.root, 1, &counts)
    }
}

/// A name, the numbers of ranks, and what each rank does.
type Case<N> = (&'static str, &'static [usize], fn(&mut Rank<'_, N>) -> Outcome<Vec<u8>>);

struct Table<N>(N);

impl<N: Network> Table<N> {
    const CASES: &[Case<N>] = &[
        ("delivers_every_part", &[1, 11], calls::delivers_every_part),
        ("all_reduces_and_broadcasts", &[1, 3], calls::all_reduces_and_broadcasts),
        ("splits_into_groups", &[6], calls::splits_into_groups),
        ("refuses_bad_calls", &[2], calls::refuses_bad_calls),
        ("never_waits_for_a_lost_rank", &[2], calls::never_waits_for_a_lost_rank),
        ("runs_the_layer", &[3], |rank| users::layer(rank.ctx, &mut rank.connect()?)),
        ("saves_loads_and_reshards", &[3], |rank| {
            users::checkpoints(rank.ctx, &mut rank.connect()?, rank.folder)
        }),
    ];

    fn find(name: &str) -> Case<N> {
        *Self::CASES.iter().find(|case| case.0 == name).expect("a case of the table")
    }

    fn register(suite: &mut Suite) {
        for &(case, counts, _) in Self::CASES {
            suite.every_device(&format!("comm::{}::{case}", N::NAME), move |ctx| {
                for &ranks in counts {
                    let found = N::launch(ctx, case, ranks, tempfile::tempdir()?.path())?;
                    if N::NAME != Threads::NAME && found.iter().any(|bytes| !bytes.is_empty()) {
                        let wanted =
                            Threads::launch(ctx, case, ranks, tempfile::tempdir()?.path())?;
                        ensure!(found == wanted, "the results differ from those over threads");
                    }
                }
                Ok(())
            });
        }
    }
}

/// Sends `rows` rows of one byte, expects these counts, and waits.
fn gather(ctx: &Context, comm: &mut dyn Communicator, rows: usize, counts: &[usize]) -> Result<()> {
    let (send, mut recv) =
        (Matrix::zeros(ctx, [rows, 1])?, Matrix::zeros(ctx, [counts.iter().sum(), 1])?);
    comm.all_gather(ctx, send.view(), recv.view_mut(), counts)?;
    comm.wait(ctx)
}

pub fn register(suite: &mut Suite) {
    Table::<Threads>::register(suite);
    threads::register(suite);
    #[cfg(feature = "mpi")]
    {
        Table::<mpi::Mpi>::register(suite);
        mpi::register(suite);
    }
    #[cfg(feature = "nccl")]
    {
        Table::<nccl::Nccl>::register(suite);
        nccl::register(suite);
    }
    for (feature, built) in [("mpi", cfg!(feature = "mpi")), ("nccl", cfg!(feature = "nccl"))] {
        if !built {
            let reason = format!("the feature {feature} is off");
            suite.no_device(&format!("comm::{feature}"), || Err(crate::common::skip(reason)));
        }
    }
}
