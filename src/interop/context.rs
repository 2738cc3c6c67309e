//! Contexts that a binding's users never see.

use std::cell::RefCell;

use crate::device::Place;
use crate::{Context, Error, ErrorKind, Result};

/// A thread's contexts, which keep their scratch memory from call to call.
struct Contexts(RefCell<Vec<Context>>);

impl Drop for Contexts {
    fn drop(&mut self) {
        // The thread's default stream may be gone already, and would then not order the frees.
        for stream in self.0.get_mut().iter().filter_map(|ctx| Some(ctx.as_cuda()?.stream())) {
            stream.context().record_err(stream.context().synchronize());
        }
    }
}

thread_local! {
    static CONTEXTS: Contexts = const { Contexts(RefCell::new(Vec::new())) };
}

/// This thread's context on the CPU. It keeps its scratch memory until
/// [`release_scratch`](Context::release_scratch) or the end of the thread.
pub fn cpu_context() -> Result<Context> {
    cached_context(Place::Host, || Ok(Context::cpu()))
}

pub(crate) fn cached_context(
    place: Place,
    open: impl FnOnce() -> Result<Context>,
) -> Result<Context> {
    let find = |Contexts(known): &Contexts| {
        if let Some(ctx) = known.borrow().iter().find(|ctx| ctx.place() == place) {
            return Ok(ctx.clone());
        }
        open().inspect(|ctx| known.borrow_mut().push(ctx.clone()))
    };
    CONTEXTS.try_with(find).map_err(|_| Error::new(ErrorKind::Argument, "the thread is ending"))?
}

/// Takes the result of an op that checks indices on the device, and waits for that check. A bad
/// index is then an error of this call alone, and does not stay with the context.
pub fn take_fault<T>(ctx: &Context, result: Result<T>) -> Result<T> {
    forget_fault(ctx, result.and_then(|value| ctx.wait().map(|()| value)))
}

/// Clears the context's fault if `result` reports it.
pub(super) fn forget_fault<T>(ctx: &Context, result: Result<T>) -> Result<T> {
    if let Err(error) = &result
        && matches!(error.kind(), ErrorKind::Index | ErrorKind::Capacity)
    {
        ctx.clear_fault()?;
    }
    result
}
