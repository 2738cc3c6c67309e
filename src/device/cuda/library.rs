//! Finds NVIDIA's libraries. The driver is opened before cudarc opens it, since cudarc panics when
//! it is missing. cuBLAS is called only through the handles here.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUDA_VERSION, CUevent, CUresult};
use libloading::Library;

use super::During;
use crate::{Error, ErrorKind, Result};

static DRIVER: LazyLock<Option<Library>> =
    LazyLock::new(|| open([file("cuda", ""), file("cuda", ".1"), file("nvcuda", "")]));

static CUBLAS: LazyLock<Option<Library>> = LazyLock::new(|| open_from_toolkit("cublas"));
static CUBLAS_LT: LazyLock<Option<Library>> = LazyLock::new(|| open_from_toolkit("cublasLt"));

const TOOLKIT_CURE: &str = "install it with the CUDA toolkit, set CUDA_HOME to the toolkit's \
                            folder, or add its own folder to the library path";

const OLDEST_MAJOR: i32 = 12;

/// Tries the loader's path, and then the toolkit's folders.
fn open_from_toolkit(stem: &str) -> Option<Library> {
    // A library needs a driver of at least its major version.
    let assumed = CUDA_VERSION as i32;
    let newest = driver_version().unwrap_or(assumed) / 1000;
    // cudarc's version comes first, since a framework in this process may have loaded that one.
    let mut majors = Vec::from_iter((OLDEST_MAJOR..=newest).rev());
    majors.sort_by_key(|&major| major != assumed / 1000);
    let versioned = majors.iter().map(|major| match cfg!(windows) {
        true => file(&format!("{stem}64_{major}"), ""),
        false => file(stem, &format!(".{major}")),
    });
    let names = Vec::from_iter([file(stem, "")].into_iter().chain(versioned));

    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let toolkits = toolkits.filter(|toolkit| !toolkit.is_empty()).chain(["/usr/local/cuda".into()]);
    let folders =
        toolkits.flat_map(|toolkit| ["lib64", "lib"].map(|lib| Path::new(&toolkit).join(lib)));
    let mut folders = [PathBuf::new()].into_iter().chain(folders);
    folders.find_map(|folder| open(names.iter().map(|name| folder.join(name))))
}

fn file(stem: &str, version: &str) -> PathBuf {
    format!("{DLL_PREFIX}{stem}{DLL_SUFFIX}{version}").into()
}

fn open(files: impl IntoIterator<Item = PathBuf>) -> Option<Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers are harmless.
    files.into_iter().find_map(|file| unsafe { Library::new(file) }.ok())
}

pub(super) fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message.into())
}

fn require(library: &Option<Library>, what: &str, cure: &str, symbols: &[&str]) -> Result<()> {
    let library =
        library.as_ref().ok_or_else(|| unavailable(format!("{what} was not found: {cure}")))?;
    // SAFETY: the symbol is only looked up, never used.
    let missing = symbols.iter().find(|&&name| unsafe { library.get::<*const ()>(name) }.is_err());
    let too_old = |name| unavailable(format!("{what} is too old: it has no {name}; update it"));
    missing.map_or(Ok(()), |name| Err(too_old(name)))
}

/// The newest CUDA that the driver supports, as 1000 · major + 10 · minor.
pub(super) fn driver_version() -> Result<i32> {
    let cure = "install NVIDIA's driver, or add its folder to the library path";
    let symbols = ["cuInit", "cuDriverGetVersion", "cuGetErrorString", "cuMemAllocAsync"];
    require(&DRIVER, "the CUDA driver (libcuda)", cure, &symbols)?;
    let mut version = 0;
    // SAFETY: the symbol exists, and the pointer is to a live integer.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) }.result();
    let status = status.during("starting the CUDA driver");
    let with_cure =
        |error| Error::with_source(ErrorKind::Unavailable, format!("{error}: {cure}"), error);
    status.map(|()| version).map_err(with_cure)
}

type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;

/// cudarc picks this function by the CUDA version that it assumes, which the driver may not have.
pub(super) fn event_elapsed_time() -> Result<ElapsedTime> {
    // SAFETY: both versions have this signature, and the library is never closed.
    let find = |name: &str| Some(*unsafe { DRIVER.as_ref()?.get::<ElapsedTime>(name) }.ok()?);
    let found = find("cuEventElapsedTime_v2").or_else(|| find("cuEventElapsedTime"));
    found.ok_or_else(|| unavailable("the CUDA driver has no cuEventElapsedTime"))
}

/// # Safety
/// `F` must be the function's type.
pub(super) unsafe fn driver_function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { function(&DRIVER, "the CUDA driver (libcuda)", name) }
}

pub(super) fn require_cublas() -> Result<()> {
    require(&CUBLAS, "cuBLAS (libcublas)", TOOLKIT_CURE, &["cublasCreate_v2", "cublasGemmEx"])
}

/// # Safety
/// `F` must be the function's type.
pub(super) unsafe fn cublas_function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    require_cublas().and_then(|()| unsafe { function(&CUBLAS, "cuBLAS (libcublas)", name) })
}

/// # Safety
/// `F` must be the function's type.
pub(super) unsafe fn cublas_lt_function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { function(&CUBLAS_LT, "cuBLASLt (libcublasLt)", name) }
}

unsafe fn function<F: Copy>(
    library: &'static Option<Library>,
    what: &str,
    name: &str,
) -> Result<F> {
    require(library, what, TOOLKIT_CURE, &[name])?;
    // SAFETY: the caller vouches for the type, and the library is never closed.
    let found = library.as_ref().and_then(|library| unsafe { library.get::<F>(name) }.ok());
    found.map(|function| *function).ok_or_else(|| unavailable(format!("{what} has no {name}")))
}

pub(super) fn cublas_version() -> Result<String> {
    require_cublas().map(|()| version(&CUBLAS, "cublasGetProperty"))
}

pub(super) fn cublas_lt_version() -> Result<String> {
    require(&CUBLAS_LT, "cuBLASLt (libcublasLt)", TOOLKIT_CURE, &[])?;
    Ok(version(&CUBLAS_LT, "cublasLtGetProperty"))
}

/// Asks a function that gives a library's major, minor and patch number, and needs no GPU.
fn version(library: &Option<Library>, function: &str) -> String {
    type GetProperty = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
    let number = |property| {
        let mut value = 0;
        // SAFETY: both libraries' functions have this signature, and `value` is live.
        let status =
            unsafe { library.as_ref()?.get::<GetProperty>(function).ok()?(property, &mut value) };
        (status == 0).then(|| value.to_string())
    };
    let numbers: Option<Vec<_>> = (0..3).map(number).collect();
    numbers.map_or("of an unknown version".to_owned(), |numbers| numbers.join("."))
}
