//! What all streams of one GPU share: its kernels and its fault records. Made once, never freed.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::fmt;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, result, sys};

use super::fault::FaultPool;
use super::library::{self, unavailable};
use super::{During, Kernel};
use crate::device::{GemmBackend, lock};
use crate::{DType, Error, ErrorKind, Result};

/// The driver reads a fatbin's headers in place.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

/// A module's name, its image, and the names of its kernels.
type Fatbin = (&'static str, &'static Aligned<[u8]>, &'static [&'static CStr]);

/// A version of CUDA, as the driver counts them.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Version(pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

/// How the kernels were built.
pub(super) struct Kernels {
    /// nvcc's full version.
    pub nvcc: &'static str,
    pub toolkit: Version,
    /// Ascending.
    pub archs: &'static [u32],
    pub ptx: u32,
}

// Defines `FATBINS` and `KERNELS`. In a build without nvcc, that is the reason and the cure.
include!(concat!(env!("OUT_DIR"), "/fatbins.rs"));

/// The module that only sm_90 can load.
pub(crate) const WGMMA_MODULE: &str = "gemm_sm90a";
/// The shared memory that a kernel may have without asking.
const USUAL_SHARED_BYTES: u32 = 48 << 10;

static GPUS: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());

pub(super) struct Gpu {
    pub context: Arc<CudaContext>,
    pub name: String,
    /// 90 for sm_90.
    pub arch: u32,
    pub multiprocessors: usize,
    /// The most that a block can ask for.
    pub shared_bytes: u32,
    pub faults: FaultPool,
    /// The tensor-core kernels that have passed their self-test here, by their operands' type.
    pub tested_gemms: Mutex<HashSet<(GemmBackend, DType)>>,
    modules: HashMap<&'static str, sys::CUmodule>,
    /// Each with the shared memory that it may take.
    functions: Mutex<HashMap<Kernel, (sys::CUfunction, u32)>>,
}

// SAFETY: the driver lets any thread use module and function handles, and these are never unloaded.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

fn as_unavailable(error: Error) -> Error {
    Error::new(ErrorKind::Unavailable, error)
}

pub(super) fn init() -> Result<()> {
    result::init().during("starting the CUDA driver").map_err(as_unavailable)
}

/// A driver runs the machine code of any toolkit of its major version.
pub(super) fn check_driver(driver: Version) -> Result<()> {
    match KERNELS {
        Ok(Kernels { toolkit, .. }) if driver.0 / 1000 < toolkit.0 / 1000 => {
            Err(unavailable(format!(
                "the driver supports CUDA {driver}, but the kernels were built with CUDA \
                 {toolkit}: update the driver or build with an older nvcc"
            )))
        }
        _ => Ok(()),
    }
}

/// Checks that this build and this machine can run CUDA at all.
fn start_driver() -> Result<Kernels> {
    let kernels = KERNELS.map_err(|reason| {
        unavailable(format!(
            "fused-moe was built without nvcc, so it has no CUDA kernels: {reason}"
        ))
    })?;
    let driver = Version(library::driver_version()?);
    init().and_then(|()| check_driver(driver)).map(|()| kernels)
}

pub(in crate::device) fn device_count() -> Result<usize> {
    start_driver()?;
    Ok(result::device::get_count().during("counting the GPUs")? as usize)
}

impl Gpu {
    pub fn by_ordinal(ordinal: usize) -> Result<Arc<Self>> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(unavailable(format!("there is no GPU {ordinal}: the driver sees {count}")));
        }
        Self::of_context(&CudaContext::new(ordinal).during(format_args!("opening GPU {ordinal}"))?)
    }

    pub fn of_context(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.context.cu_ctx() == context.cu_ctx()) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Self::load(context)?);
        gpus.push(gpu.clone());
        Ok(gpu)
    }

    fn load(context: &Arc<CudaContext>) -> Result<Self> {
        let archs = start_driver()?.archs;
        context.bind_to_thread().during("making the CUDA context current")?;
        let name = context.name().during("reading the GPU's name")?;
        let (major, minor) =
            context.compute_capability().during("reading the GPU's architecture")?;
        let load = |(module, image, kernels): &Fatbin| {
            // SAFETY: the image is a whole fatbin, as nvcc wrote it, and the context is current.
            let handle = unsafe { result::module::load_data(image.0.as_ptr().cast()) };
            // The driver loads a kernel when it is first asked for, and may then wait for the whole
            // GPU. That must not happen in an op, which may be captured or follow a stuck transfer.
            let handle = handle.and_then(|handle| {
                // SAFETY: the module has just been loaded.
                let find =
                    |&name: &&CStr| unsafe { result::module::get_function(handle, name.into()) };
                kernels.iter().map(find).try_for_each(|found| found.map(drop)).map(|()| handle)
            });
            let action = format!(
                "loading kernels built for sm {archs:?} (see FUSED_MOE_CUDA_ARCHS) \
                 on {name}, which is sm {major}{minor},"
            );
            Ok((*module, handle.during(action).map_err(as_unavailable)?))
        };
        let arch = (10 * major + minor) as u32;
        let usable = FATBINS.iter().filter(|(module, ..)| arch == 90 || *module != WGMMA_MODULE);
        let modules = usable.map(load).collect::<Result<_>>()?;
        let attribute = |which| context.attribute(which).during("reading the GPU's sizes");
        Ok(Self {
            context: context.clone(),
            name,
            arch,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as u32,
            faults: FaultPool::default(),
            tested_gemms: Mutex::default(),
            modules,
            functions: Mutex::default(),
        })
    }

    pub fn has_wgmma(&self) -> bool {
        self.modules.contains_key(WGMMA_MODULE)
    }

    /// The context must be current.
    pub fn function(&self, kernel: Kernel, shared_bytes: u32) -> Result<sys::CUfunction> {
        let mut functions = lock(&self.functions);
        if let Some(&(function, most)) = functions.get(&kernel)
            && shared_bytes <= most
        {
            return Ok(function);
        }
        let name = CString::new(kernel.to_string()).ok();
        let Some((&module, name)) = self.modules.get(kernel.module()).zip(name) else {
            return Err(Error::new(
                ErrorKind::Device,
                format!("this build has no kernel {kernel}"),
            ));
        };
        // SAFETY: modules are never unloaded.
        let function = unsafe { result::module::get_function(module, name) }
            .during(format_args!("finding the kernel {kernel}"))?;
        if shared_bytes > USUAL_SHARED_BYTES {
            let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function has just been found.
            unsafe { sys::cuFuncSetAttribute(function, attribute, shared_bytes as i32) }
                .result()
                .during(format_args!("giving {kernel} {shared_bytes} bytes of shared memory"))?;
        }
        functions.insert(kernel, (function, shared_bytes.max(USUAL_SHARED_BYTES)));
        Ok(function)
    }
}
