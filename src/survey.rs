//! What this build contains, and what it finds on this machine.

pub use crate::device::Finding;
use crate::device::{cpu, cuda};
use crate::{Error, ErrorKind, Result};

/// Describes this build, the CPU, the CUDA driver, its GPUs and the libraries, as
/// `fused-moe doctor` does. It loads them to ask for their versions, but makes no CUDA context and
/// does not start MPI.
///
/// ```
/// for finding in fused_moe::survey() {
///     println!("{}: {}", finding.subject, finding.found.unwrap_or_else(|lack| lack.to_string()));
/// }
/// ```
#[doc(hidden)]
pub fn survey() -> Vec<Finding> {
    let build = concat!(env!("CARGO_PKG_VERSION"), " for ", env!("FUSED_MOE_BUILT_FOR"));
    let mut findings = vec![
        Finding::new("fused-moe", Ok(build.into())),
        Finding::new("features", Ok(env!("FUSED_MOE_FEATURES").into())),
        Finding::new("CPU", processor()),
        Finding::new("SIMD", Ok(format!("{} can be {}", cpu::LEVEL_VARIABLE, cpu::level_names()))),
    ];
    findings.extend(cuda::survey());
    findings.extend([Finding::new("NCCL", nccl()), Finding::new("MPI", mpi())]);
    findings
}

fn processor() -> Result<String> {
    let level = cpu::level_name(cpu::chosen_level()?);
    Ok(format!("SIMD level {level}, threads: {}", rayon::current_num_threads()))
}

#[cfg(feature = "nccl")]
use crate::comm::nccl_version as nccl;

#[cfg(not(feature = "nccl"))]
fn nccl() -> Result<String> {
    let cure = "to join GPUs by NCCL, install it and build with `--features nccl`";
    Err(Error::new(ErrorKind::Unavailable, format!("not in this build: {cure}")))
}

#[cfg(feature = "mpi")]
fn mpi() -> Result<String> {
    let text =
        mpi::environment::library_version().map_err(|error| Error::new(ErrorKind::Comm, error))?;
    // Pages of build options may follow.
    let name = text.split(['\n', ',', '\0']).next().unwrap_or_default();
    Ok(Vec::from_iter(name.split_whitespace()).join(" "))
}

#[cfg(not(feature = "mpi"))]
fn mpi() -> Result<String> {
    Err(Error::new(
        ErrorKind::Unavailable,
        "not in this build: to join processes by MPI, install Open MPI or MPICH, and libclang, \
         and build with `--features mpi`",
    ))
}
