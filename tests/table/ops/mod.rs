//! The rows of the table, in the order in which the benchmarks run.

pub mod adamw;
pub mod balance;
pub mod bias;
pub mod dispatch;
pub mod gemm;
pub mod loss;
pub mod placement;
pub mod plan;
pub mod quantize;
pub mod replay;
pub mod rms_norm;
pub mod router;
pub mod subbatch;
pub mod swiglu;

use super::Op;

const TOO_MANY_SLOTS: &str = "`ids` has 33 slots per token, more than 32";

pub fn all() -> Vec<Op> {
    let families = [
        rms_norm::rows(),
        router::rows(),
        replay::rows(),
        plan::rows(),
        dispatch::rows(),
        subbatch::rows(),
        quantize::rows(),
        swiglu::rows(),
        gemm::rows(),
        bias::rows(),
        adamw::rows(),
        loss::rows(),
        balance::rows(),
        placement::rows(),
    ];
    families.concat()
}
