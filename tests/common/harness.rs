//! Finds the devices, and runs each test on those that it asks for.

use std::fmt;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use fused_moe::{Context, ErrorKind};
use libtest_mimic::{Arguments, Completion, Trial};

use super::{Sim, cases_setting, setting};

/// What a test returns. It may also panic.
pub type Outcome<T = ()> = anyhow::Result<T>;

/// Defines a module's `register` from lists of its functions, each under a method of [`Suite`].
///
/// ```ignore
/// tests! {
///     every_device: matches_the_reference, refuses_wrong_shapes;
///     sim: never_waits;
/// }
/// ```
macro_rules! tests {
    ($($place:ident: $($test:ident),+;)+) => {
        pub fn register(suite: &mut $crate::common::Suite) {
            let module = module_path!().split_once("::").map_or("", |(_, module)| module);
            $($(suite.$place(&format!("{module}::{}", stringify!($test)), $test);)+)+
        }
    };
}
pub(crate) use tests;

#[derive(Debug)]
struct Skipped(String);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The error that makes a test count as ignored.
pub fn skip(reason: impl fmt::Display) -> anyhow::Error {
    anyhow::Error::msg(Skipped(reason.to_string()))
}

/// The tests of one binary. A test's name ends in its device: `::cpu`, `::sim` or `::gpu`.
///
/// Each test gets a context of its own, and fails if it leaves a fault there.
pub struct Suite {
    trials: Vec<Trial>,
    /// The name of GPU 0, or why there is none.
    cuda: Result<String, String>,
    simulated: bool,
    /// Every test holds a clone until it is done.
    pending: mpsc::Sender<()>,
    closing: Option<(String, fn() -> Outcome)>,
}

impl Suite {
    /// Adds a test for the CPU and one for CUDA.
    pub fn every_device(
        &mut self,
        name: &str,
        test: impl Fn(&Context) -> Outcome + Send + Sync + 'static,
    ) {
        let test = Arc::new(test);
        let twin = test.clone();
        self.cpu(name, move |ctx| test(ctx));
        self.cuda(name, move |ctx| twin(ctx));
    }

    /// Adds a test for the CPU.
    pub fn cpu(&mut self, name: &str, test: impl FnOnce(&Context) -> Outcome + Send + 'static) {
        self.no_device(&format!("{name}::cpu"), || test(&Context::cpu()));
    }

    /// Adds a test for whatever driver there is, real or simulated.
    pub fn cuda(&mut self, name: &str, test: impl FnOnce(&Context) -> Outcome + Send + 'static) {
        let (cuda, device) = (self.cuda.clone(), self.cuda_label());
        self.no_device(&format!("{name}::{device}"), || {
            cuda.map_err(skip)?;
            on_cuda(test)
        });
    }

    /// Adds a CUDA test that takes most of a GPU's memory. One runs at a time, where there is room.
    pub fn huge(&mut self, name: &str, test: fn(&Context) -> Outcome) {
        static TURN: Mutex<()> = Mutex::new(());
        let simulated = self.simulated;
        self.cuda(name, move |ctx| {
            let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
            let outcome = test(ctx);
            ctx.release_scratch();
            outcome.map_err(|error| match error.downcast_ref().map(fused_moe::Error::kind) {
                Some(ErrorKind::OutOfMemory) if !simulated => skip(error),
                _ => error,
            })
        });
    }

    /// Adds a test that uses the simulator's counters or controls.
    pub fn sim(
        &mut self,
        name: &str,
        test: impl FnOnce(&Context, &Sim) -> Outcome + Send + 'static,
    ) {
        let cuda = self.cuda.clone();
        self.no_device(&format!("{name}::sim"), || {
            let sim = Sim::find().ok_or_else(|| skip("needs the simulator: use scripts/sim"))?;
            cuda.map_err(skip)?;
            on_cuda(|ctx| test(ctx, &sim))
        });
    }

    /// Adds a test that opens no device.
    pub fn no_device(&mut self, name: &str, test: impl FnOnce() -> Outcome + Send + 'static) {
        let pending = self.pending.clone();
        self.trials.push(trial(name, move || {
            let _until_done = pending;
            test()
        }));
    }

    /// Sets the test that starts when all others are done. It needs a run of every test.
    pub fn closing(&mut self, name: &str, test: fn() -> Outcome) {
        self.closing = Some((name.to_owned(), test));
    }

    /// The names of the tests that have been added.
    pub fn names(&self) -> Vec<String> {
        self.trials.iter().map(|trial| trial.name().to_owned()).collect()
    }

    fn cuda_label(&self) -> &'static str {
        if self.simulated { "sim" } else { "gpu" }
    }

    fn new(pending: mpsc::Sender<()>) -> Result<Self, String> {
        cases_setting()?;
        let cuda = match Context::cuda(0) {
            Ok(ctx) => Ok(ctx.device_name().to_owned()),
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error.to_string()),
            Err(error) => return Err(error.to_string()),
        };
        let simulated = Sim::find().is_some();
        let suite = Self { trials: Vec::new(), cuda, simulated, pending, closing: None };
        let Some(required) = setting("FUSED_MOE_TEST_REQUIRE") else { return Ok(suite) };
        let obstacle = match &suite.cuda {
            _ if required != "sim" && required != "gpu" => "it can be sim or gpu".to_owned(),
            Ok(_) if required == suite.cuda_label() => return Ok(suite),
            Ok(name) => format!("the driver offers {name} ({})", suite.cuda_label()),
            Err(reason) => reason.clone(),
        };
        Err(format!("FUSED_MOE_TEST_REQUIRE is {required}, but {obstacle}"))
    }
}

fn trial(name: &str, test: impl FnOnce() -> Outcome + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || match test() {
        Ok(()) => Ok(Completion::Completed),
        Err(error) => match error.downcast_ref::<Skipped>() {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => Err(format!("{error:#}").into()),
        },
    })
}

fn on_cuda(test: impl FnOnce(&Context) -> Outcome) -> Outcome {
    // The simulator's settings belong to the thread, which has run other tests before.
    let sim = Sim::find();
    if let Some(sim) = &sim {
        sim.run_only_blocks(None);
        sim.substitute_ptx(None);
        sim.stop_pretending();
        sim.take_report();
    }
    let ctx = Context::cuda(0)?;
    let outcome = test(&ctx).and_then(|()| Ok(ctx.wait()?));
    match sim.and_then(|sim| sim.take_report()) {
        Some(report) => outcome.map_err(|error| error.context(report)),
        None => outcome,
    }
}

/// Runs the tests of these modules, as the command line says.
pub fn main(modules: &[fn(&mut Suite)]) -> ExitCode {
    let arguments = Arguments::from_args();
    let (pending, all_done) = mpsc::channel();
    let mut suite = match Suite::new(pending) {
        Ok(suite) => suite,
        Err(message) => {
            eprintln!("error: {message}");
            return ExitCode::FAILURE;
        }
    };
    if !arguments.list {
        println!("cpu: {}, {} threads", std::env::consts::ARCH, rayon::current_num_threads());
        match &suite.cuda {
            Ok(name) => println!("{}: {name}", suite.cuda_label()),
            Err(reason) => println!("{}: none, because {reason}", suite.cuda_label()),
        }
    }
    modules.iter().for_each(|register| register(&mut suite));
    let Suite { mut trials, closing, pending, .. } = suite;
    drop(pending);
    let mut hidden = None;
    if let Some((name, test)) = closing {
        let left_out = trials.iter().filter(|trial| arguments.is_filtered_out(trial)).count();
        let is_alone = left_out == trials.len();
        let reason = format!("it needs a run of every test, and {left_out} are filtered out");
        hidden = (left_out > 0).then(|| format!("note: {name} was NOT checked: {reason}"));
        trials.push(trial(&name, move || {
            all_done.iter().for_each(drop);
            match left_out {
                0 => test(),
                // Whoever asks for this test alone must not read "ok".
                _ if is_alone => Err(anyhow::anyhow!(reason)),
                _ => Err(skip(reason)),
            }
        }));
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    if !arguments.list {
        if conclusion.num_passed + conclusion.num_failed == 0 {
            println!("note: NO test of this program has run");
        }
        hidden.iter().for_each(|note| println!("{note}"));
    }
    // Frees are in destructors, which give their errors to no test.
    if let Some(count @ 1..) = Sim::find().map(|sim| sim.early_frees()) {
        eprintln!("error: {count} frees did not wait for another stream: see the reports above");
        return ExitCode::FAILURE;
    }
    conclusion.exit_code()
}
