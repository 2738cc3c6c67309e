//! The control interface that `client.rs` calls, and the per-thread state behind it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

pub use crate::client::{Costs, Counters, Machine, TensorCounters};
use crate::error::{Result, error};
use crate::ptx::Module;

/// Which blocks of a grid run.
#[derive(Clone, Copy)]
enum Selection {
    Between(u64, u64),
    Last(u64),
}

/// How launches run while they are logged.
#[derive(Clone, Copy, PartialEq)]
pub enum Watch {
    Whole,
    /// A block ends as soon as it has work, and the launch when `enough` blocks have had some.
    Probe {
        enough: u64,
    },
}

thread_local! {
    static COUNTERS: Cell<Counters> = Cell::default();
    static MACHINE: Cell<Option<Machine>> = const { Cell::new(None) };
    static SELECTION: Cell<Selection> = const { Cell::new(Selection::Last(u64::MAX)) };
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
    // These have destructors, so they may be gone when another thread-local frees its buffers.
    static REPORT: RefCell<String> = const { RefCell::new(String::new()) };
    static LOG: RefCell<VecDeque<(String, Costs)>> = const { RefCell::new(VecDeque::new()) };
    static SUBSTITUTE: RefCell<Option<Result<Arc<Module>>>> = const { RefCell::new(None) };
}

/// The kernels that any thread has launched.
static LAUNCHED: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());

pub fn note_launch(kernel: &str) {
    LAUNCHED.lock().unwrap().insert(kernel.into());
}

/// The frees, by any thread, of memory that other work may still have used.
static EARLY_FREES: AtomicUsize = AtomicUsize::new(0);

pub fn note_early_free() {
    EARLY_FREES.fetch_add(1, Ordering::Relaxed);
}

pub fn watch() -> Option<Watch> {
    WATCH.get()
}

pub fn log_launch(kernel: &str, costs: Costs) {
    let _ = LOG.try_with(|log| log.borrow_mut().push_back((kernel.into(), costs)));
}

/// Updates this thread's counters.
pub fn count<T>(update: impl FnOnce(&mut Counters) -> T) -> T {
    let mut counters = COUNTERS.get();
    let result = update(&mut counters);
    COUNTERS.set(counters);
    result
}

/// The GPU that the environment asks for, if any.
pub static FROM_ENVIRONMENT: LazyLock<Result<Option<Machine>>> = LazyLock::new(|| {
    let number = |name: &str, is_valid: fn(&u32) -> bool, expected: &str| {
        let Some(text) = std::env::var_os(name) else { return Ok(None) };
        let number = text.to_str().and_then(|text| text.parse().ok()).filter(is_valid);
        number.map(Some).ok_or_else(|| error!(InvalidValue, "{name} is {text:?}, not {expected}"))
    };
    let is_known = |arch: &u32| matches!(arch, 80 | 86 | 89 | 90 | 100 | 120);
    let arch = number("FUSED_MOE_SIM_ARCH", is_known, "80, 86, 89, 90, 100 or 120")?;
    let sms = number("FUSED_MOE_SIM_SMS", |&sms| sms > 0, "a positive number")?;
    Ok(arch.or(sms).map(|_| Machine {
        capability: arch.map_or(Machine::USUAL.capability, |arch| [arch / 10, arch % 10]),
        sms: sms.unwrap_or(Machine::USUAL.sms),
        ..Machine::USUAL
    }))
});

fn pretended() -> Option<Machine> {
    MACHINE.get().or_else(|| *FROM_ENVIRONMENT.as_ref().ok()?)
}

pub fn is_pretending() -> bool {
    pretended().is_some()
}

pub fn machine() -> Machine {
    pretended().unwrap_or(Machine::USUAL)
}

#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_pretend(machine: Machine) {
    MACHINE.set(Some(machine));
}

#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_stop_pretending() {
    MACHINE.set(None);
}

#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_early_frees() -> usize {
    EARLY_FREES.load(Ordering::Relaxed)
}

/// Returns the first of `count` ordinals that have not been given out before.
#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_reserve_gpus(count: usize) -> usize {
    // Tests name the first eight without asking.
    static NEXT: AtomicUsize = AtomicUsize::new(8);
    let first = NEXT.fetch_add(count, Ordering::Relaxed);
    MACHINE.set(Some(Machine { gpus: (first + count) as i32, ..machine() }));
    first
}

pub fn set_report(report: String) {
    let _ = REPORT.try_with(|slot| slot.replace(report));
}

/// The linear indices of the blocks to run, in a grid of `total`.
pub fn selected_blocks(total: u64) -> Range<u64> {
    match SELECTION.get() {
        Selection::Between(start, end) => start..end.min(total),
        Selection::Last(count) => total.saturating_sub(count)..total,
    }
}

/// The module whose kernels run in place of the loaded ones.
pub fn substitute() -> Result<Option<Arc<Module>>> {
    SUBSTITUTE.try_with(|slot| slot.borrow().clone()).unwrap_or(None).transpose()
}

#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_take_counters() -> Counters {
    COUNTERS.take()
}

/// Returns the report's length. If it fits in `capacity`, moves it to `buffer`.
#[unsafe(no_mangle)]
unsafe extern "C" fn fused_moe_sim_take_report(buffer: *mut u8, capacity: usize) -> usize {
    let take = |slot: &RefCell<String>| {
        let len = slot.borrow().len();
        if (1..=capacity).contains(&len) {
            // SAFETY: the caller's buffer holds `capacity` bytes.
            unsafe { buffer.copy_from_nonoverlapping(slot.take().as_ptr(), len) };
        }
        len
    };
    REPORT.try_with(take).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_run_only_blocks(start: u64, end: u64) {
    SELECTION.set(Selection::Between(start, end));
}

#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_run_only_last_blocks(count: u64) {
    SELECTION.set(Selection::Last(count));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fused_moe_sim_was_launched(kernel: *const u8, len: usize) -> bool {
    // SAFETY: the caller passes `len` bytes.
    LAUNCHED.lock().unwrap().contains(unsafe { std::slice::from_raw_parts(kernel, len) })
}

/// Starts a new log. With a positive `enough`, launches are probed.
#[unsafe(no_mangle)]
extern "C" fn fused_moe_sim_watch(enough: u64) {
    WATCH.set(Some(if enough == 0 { Watch::Whole } else { Watch::Probe { enough } }));
    let _ = LOG.try_with(RefCell::take);
}

/// Ends the watch and takes the oldest launch from its log. Returns the length of the kernel's name,
/// cut to `capacity`, or 0 if none is left.
#[unsafe(no_mangle)]
unsafe extern "C" fn fused_moe_sim_take_launch(
    name: *mut u8,
    capacity: usize,
    costs: &mut Costs,
) -> usize {
    WATCH.set(None);
    let Ok(Some(launch)) = LOG.try_with(|log| log.borrow_mut().pop_front()) else { return 0 };
    let len = launch.0.len().min(capacity);
    // SAFETY: the caller's buffer holds `capacity` bytes.
    unsafe { name.copy_from_nonoverlapping(launch.0.as_ptr(), len) };
    *costs = launch.1;
    len
}

/// A null `text` ends the substitution. Text that is not PTX fails the launches that follow.
#[unsafe(no_mangle)]
unsafe extern "C" fn fused_moe_sim_substitute_ptx(text: *const u8, len: usize) {
    crate::error::guard("substitute_ptx", || {
        // SAFETY: the caller passes `len` bytes, if any.
        let text = (!text.is_null()).then(|| unsafe { std::slice::from_raw_parts(text, len) });
        SUBSTITUTE.set(text.map(Module::load));
        Ok(())
    });
}
