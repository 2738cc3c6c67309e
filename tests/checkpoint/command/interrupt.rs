//! A conversion that is stopped leaves nothing behind.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fused_moe::checkpoint::{ConvertOptions, Format, convert};
use fused_moe::{Context, ErrorKind};

use super::Desk;
use crate::common::{Outcome, expect_error, tests};
use crate::native::job::contents;

tests! {
    cpu: a_signal_takes_the_new_folder_away, a_cancelled_conversion_keeps_the_old_checkpoint;
}

fn a_signal_takes_the_new_folder_away(_: &Context) -> Outcome {
    // A sparse file, which takes far longer to copy than a signal takes to arrive.
    const BYTES: u64 = 2 << 30;
    let desk = Desk::new()?;
    let header =
        format!(r#"{{"w":{{"dtype":"U8","shape":[{BYTES}],"data_offsets":[0,{BYTES}]}}}}"#);
    desk.write("big.safetensors", [&header.len().to_le_bytes(), header.as_bytes()].concat())?;
    let file = fs::File::options().write(true).open(desk.path("big.safetensors"))?;
    file.set_len(8 + header.len() as u64 + BYTES)?;
    for (signal, format) in [(libc::SIGINT, "native"), (libc::SIGTERM, "hf")] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fused-moe"));
        command.args(["convert", "big.safetensors", "new/out", "--to", format]);
        let mut child = command.current_dir(desk.path("")).stderr(Stdio::null()).spawn()?;
        while !desk.path("new/out").exists() {
            assert!(child.try_wait()?.is_none(), "it ended before it wrote");
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: the call touches no memory, and the child keeps its id until it is waited for.
        assert_eq!(unsafe { libc::kill(child.id().try_into()?, signal) }, 0);
        assert_eq!(child.wait()?.signal(), Some(signal));
        assert!(!desk.path("new").exists());
    }
    Ok(())
}

fn a_cancelled_conversion_keeps_the_old_checkpoint(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.model("new/model.safetensors", 1, &[("v", &[3]), ("w", &[3])])?;
    desk.write("new/config.json", "{}")?;
    desk.copy("hf_gpt_oss_stacked", "old")?;
    let before = contents(&desk.path("old"))?;
    for format in [Format::Native, Format::HuggingFace, Format::Paddle] {
        let mut source = desk.open("new")?;
        let flag = Arc::new(AtomicBool::new(false));
        source.cancel_on(flag.clone());
        source.on_progress(move |_, _| flag.store(true, Ordering::Relaxed));
        let result =
            convert(&source, desk.path("old"), &ConvertOptions::default().to(format).force());
        expect_error(result, ErrorKind::Io, &["interrupted"])?;
        assert_eq!(contents(&desk.path("old"))?, before);
    }
    Ok(())
}
