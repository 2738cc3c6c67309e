//! The steps of a run.

use std::fs;
use std::os::unix::fs::symlink;

use fused_moe::checkpoint::{Checkpoint, Series};
use fused_moe::comm::ThreadComm;
use fused_moe::{Context, ErrorKind};

use super::job::{Job, MANIFEST, contents, flip, undo_commit};
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, expect_error, tests};

tests! {
    cpu: keeps_the_last_steps, unfinished_steps_do_not_count, an_error_reaches_the_next_call,
        a_link_to_nothing_does_not_pass_for_no_checkpoint;
}

fn keeps_the_last_steps(ctx: &Context) -> Outcome {
    let root = tempfile::tempdir()?;
    let folder = root.path().join("run 1");
    assert!(Series::new(&folder).latest()?.is_none());
    let run = |steps: &[u64]| {
        on_ranks(ctx, 3, |ctx, comm| {
            let mut series = Series::new(&folder).keep_last(2);
            for &step in steps {
                let job = Job::new(comm, step, 8);
                match step % 2 {
                    0 => drop(series.save(ctx, comm, &job.state()?, step)?),
                    _ => drop(series.save_async(ctx, comm, &job.state()?, step)?),
                }
            }
            series.wait(comm)?;
            Ok(series.steps()?)
        })
    };
    assert_eq!(run(&[7, 8])?, [[7, 8]; 3]);
    fs::write(folder.join("step-8/eval.txt"), "0.5")?;
    assert_eq!(run(&[9, 10, 11])?, [[10, 11]; 3]);
    assert!(
        !folder.join("step-7").exists()
            && contents(&folder.join("step-8"))?.into_values().eq([b"0.5"])
    );
    assert_eq!((Series::new(&folder).latest()?.unwrap().0, Job::step_in(&folder)?), (11, 11));
    Ok(())
}

fn unfinished_steps_do_not_count(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let comm = &mut ThreadComm::solo();
    let mut series = Series::new(folder.path()).keep_last(2);
    (1..=2).try_for_each(|step| Job::save(&series.path(step), step, 2, 4))?;
    undo_commit(&series.path(2))?;
    fs::write(series.path(9), "a file")?;
    fs::write(folder.path().join("samples.safetensors"), "")?;
    assert_eq!(series.latest()?.unwrap().0, 1);
    assert!(matches!(Checkpoint::open(&folder)?.notes(), [note] if note.contains("step-2")));
    let job = Job::new(comm, 3, 4);
    series.save(ctx, comm, &job.state()?, 3)?;
    assert!(series.steps()? == [1, 3] && !series.path(2).exists());

    flip(&series.path(3).join(MANIFEST), 50, 0)?;
    expect_error(series.latest(), ErrorKind::Damaged, &["step-3", MANIFEST])?;
    expect_error(Checkpoint::open(&folder), ErrorKind::Damaged, &["step-3", MANIFEST])
}

fn an_error_reaches_the_next_call(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    // Only the rename, which is the last step in the background, fails on this.
    fs::create_dir_all(folder.path().join("step-1").join(MANIFEST).join("in the way"))?;
    on_ranks(ctx, 2, |ctx, comm| {
        let mut series = Series::new(folder.path());
        let job = Job::new(comm, 1, 4);
        series.save_async(ctx, comm, &job.state()?, 1)?;
        expect_error(
            series.save_async(ctx, comm, &job.state()?, 2),
            ErrorKind::Io,
            &["cannot replace", "step-1"],
        )?;
        Ok(series.save(ctx, comm, &job.state()?, 2)?)
    })?;
    assert!(contents(&folder.path().join("step-1"))?.is_empty());
    Ok(())
}

/// As when the disk that the links lead to is not mounted.
fn a_link_to_nothing_does_not_pass_for_no_checkpoint(_: &Context) -> Outcome {
    let root = tempfile::tempdir()?;
    let folder = root.path().join("run");
    let away = root.path().join("away");
    let series = Series::new(&folder);
    symlink(&away, &folder)?;
    for path in ["run", "run/", "run/inner"].map(|path| root.path().join(path)) {
        expect_error(Series::new(path).latest(), ErrorKind::Damaged, &["run\"", "is a link to"])?;
    }

    fs::create_dir(&away)?;
    symlink("gone", series.path(2))?;
    expect_error(series.latest(), ErrorKind::Damaged, &["step-2", "is a link to"])?;
    Job::save(&series.path(1), 1, 1, 4)?;
    expect_error(Checkpoint::open(&folder), ErrorKind::Damaged, &["step-2", "is a link to"])?;
    Job::save(&series.path(3), 3, 1, 4)?;
    assert_eq!((series.latest()?.unwrap().0, series.steps()?), (3, vec![1, 3]));
    Ok(())
}
