//! Saves by ranks that each cache names as a client of NFS does. `nfs.c` has the rules.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs, thread};

use anyhow::ensure;
use fused_moe::Context;
use fused_moe::checkpoint::{SaveOptions, Series, save_async};

use super::crash::build_library;
use super::job::Job;
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, Suite, setting, tools};

/// A name, what happens to a folder with step 1 in it, and where step 2 must then be.
type Case = (&'static str, fn(&Path) -> Outcome, &'static str);

const CASES: [Case; 4] = [
    ("a_file_that_was_missed_is_found", save_in_the_background, "."),
    ("a_step_that_was_unfinished_is_found", look_before_and_after, "step-2"),
    (LOST_REPLY, lose_the_reply, "."),
    (RENUMBERED, |folder| Job::save(folder, 2, 1, 8), "."),
];
const RENUMBERED: &str = "inode_numbers_that_change_do_not_stall_a_save";
const LOST_REPLY: &str = "a_rename_that_only_seems_to_fail_loses_nothing";

fn save_in_the_background(folder: &Path) -> Outcome {
    let saved = on_ranks(&Context::cpu(), 2, |ctx, comm| {
        let job = Job::new(comm, 2, 8);
        Ok(save_async(ctx, comm, &job.state()?, folder, &SaveOptions::default())?.wait(comm)?)
    });
    saved.map(drop)
}

fn look_before_and_after(folder: &Path) -> Outcome {
    let series = Series::new(folder);
    let step = series.path(2);
    fs::create_dir(&step)?;
    ensure!(series.steps()?.is_empty());
    thread::spawn(move || Job::save(&step, 2, 1, 8)).join().unwrap()?;
    ensure!(series.steps()? == [2], "another rank would resume from a later step");
    Ok(())
}

fn lose_the_reply(folder: &Path) -> Outcome {
    let result = Job::save(folder, 2, 1, 8);
    ensure!(result.is_err_and(|error| error.to_string().contains("cannot replace")));
    Ok(())
}

/// What this program does in place of its tests when one of those here starts it.
pub fn child() -> Option<ExitCode> {
    let (case, folder) = setting("NFS_CASE").zip(setting("NFS_FOLDER"))?;
    let (_, work, _) = CASES.into_iter().find(|(name, ..)| *name == case)?;
    work(Path::new(&folder)).unwrap();
    Some(ExitCode::SUCCESS)
}

pub fn register(suite: &mut Suite) {
    for (name, _, saved) in CASES {
        suite.no_device(&format!("native::nfs::{name}"), move || {
            let root = tempfile::tempdir()?;
            let mut child = Command::new(env::current_exe()?);
            let folder = &root.path().join("run");
            Job::save(folder, 1, 1, 8)?;
            child.env("LD_PRELOAD", build_library("nfs", root.path())?);
            child.envs((name == LOST_REPLY).then_some(("NFS_LOSES_REPLIES", "1")));
            child.envs((name == RENUMBERED).then_some(("NFS_RENUMBERS", "1")));
            tools::run(child.env("NFS_CASE", name).env("NFS_FOLDER", folder))?;
            ensure!(Job::step_in(&folder.join(saved))? == 2);
            Ok(())
        });
    }
}
