//! A save in progress in a folder. Its files carry its id, so they disturb nothing that is there,
//! and one rename makes them the checkpoint. What is renamed is the draft's [mark](SaveId::mark),
//! so a save is marked as unfinished exactly until it commits.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::lock::Lock;
use super::writer::{BlockSums, FileWriter, write_content};
use crate::checkpoint::data_file::Content;
use crate::checkpoint::error::{OnPath, with_hint};
use crate::checkpoint::files;
use crate::checkpoint::formats::journal::{JOURNAL, RenameJournal};
use crate::checkpoint::formats::native::{self, MANIFEST, Manifest, SaveId};
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

/// Of an attachment, for it to be part of a file's name.
const MAX_NAME_BYTES: usize = 200;

/// Makes the folder's entries durable.
pub(crate) fn sync_folder(folder: &Path) -> Result<()> {
    match cfg!(unix).then(|| File::open(folder)?.sync_all()) {
        // Some network file systems refuse, as they have nothing to flush.
        Some(Err(error))
            if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        result => result.unwrap_or(Ok(())).on("flush", folder),
    }
}

/// Makes a folder durably, and lists in `made` those that were not there, innermost first.
pub(super) fn make_folder(folder: &Path, made: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(folder.is_dir() || !folder.exists(), "{folder:?} is not a folder");
    made.extend(folder.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned));
    fs::create_dir_all(folder).on("create", folder)?;
    made.iter().filter_map(|made| made.parent()).try_for_each(sync_folder)?;
    // Whoever made the folder may not have flushed its name. Its parent may be closed to us.
    folder.parent().iter().for_each(|parent| _ = sync_folder(parent));
    Ok(())
}

/// Deletes what it can, and says what it cannot.
pub(crate) fn remove_files<'a>(
    folder: &Path,
    names: impl IntoIterator<Item = &'a String>,
) -> Vec<String> {
    let remove = |name: &String| {
        let path = folder.join(name);
        let failure =
            fs::remove_file(&path).err().filter(|error| error.kind() != io::ErrorKind::NotFound);
        failure.map(|error| format!("cannot delete {path:?}, which is no longer needed: {error}"))
    };
    names.into_iter().filter_map(remove).collect()
}

/// Deletes the files of the saves that `choose` picks. Marks stay as long as any other file does.
pub(crate) fn remove_saves(folder: &Path, choose: impl Fn(SaveId) -> bool) -> Vec<String> {
    let mut names = match files::list(folder) {
        Ok(names) => names,
        Err(error) => return vec![error.to_string()],
    };
    names.retain(|name| SaveId::of_file(name).is_some_and(&choose));
    let is_mark = |name: &&String| SaveId::of_file(name).is_some_and(|id| **name == id.mark());
    let (marks, others): (Vec<_>, Vec<_>) = names.iter().partition(is_mark);
    let warnings = remove_files(folder, others);
    if warnings.is_empty() { remove_files(folder, marks) } else { warnings }
}

/// Deletes the files of saves that did not finish or were replaced. The caller holds the lock.
fn remove_leftovers(folder: &Path) -> Result<()> {
    let names = files::list(folder)?;
    let ids: HashSet<_> = names.iter().filter_map(|name| SaveId::of_file(name)).collect();
    let has_manifest = names.iter().any(|name| name == MANIFEST);
    if ids.len() > usize::from(has_manifest) {
        let kept = if has_manifest {
            let catalog = native::open(folder)?;
            let used = catalog.files.iter().chain(catalog.attachments.values());
            used.filter_map(|file| SaveId::of_file(file.path.file_name()?.to_str()?)).collect()
        } else {
            SaveId::unmarked(&names)
        };
        sync_folder(folder)?;
        remove_saves(folder, |id| !kept.contains(&id));
    }
    Ok(())
}

/// Makes the moves that are left in the folder's journal, if it has one. The caller holds the lock.
fn finish_renames(folder: &Path) -> Result<()> {
    let Some(journal) = RenameJournal::read(folder)? else { return Ok(()) };
    for step in journal.split(folder)?.1 {
        let [from, to] = step.ends(folder);
        let named = folder.join(&step.name);
        let subfolder = named.parent().filter(|parent| *parent != folder);
        subfolder.map_or(Ok(()), |subfolder| make_folder(subfolder, &mut Vec::new()))?;
        match fs::rename(&from, &to) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !step.is_new => {}
            renamed => renamed.on("replace", &named)?,
        }
        subfolder.into_iter().chain([folder]).try_for_each(sync_folder)?;
    }
    let path = folder.join(JOURNAL);
    fs::remove_file(&path).on("delete", &path)?;
    sync_folder(folder)
}

/// Dropped before it has published anything, it takes its files away.
pub(crate) struct Draft {
    pub folder: PathBuf,
    pub id: SaveId,
    lock: Option<Lock>,
    /// The folders that were made for it, innermost first.
    made: Vec<PathBuf>,
    published: bool,
    /// Whether ranks that are out of reach may still add files, which must not lack their mark.
    pub has_lost_writers: bool,
}

impl Draft {
    pub fn begin(folder: &Path, id: SaveId) -> Result<Self> {
        let mut draft = Self {
            folder: std::path::absolute(folder).on("write in", folder)?,
            id,
            lock: None,
            made: Vec::new(),
            published: false,
            has_lost_writers: false,
        };
        make_folder(&draft.folder, &mut draft.made)?;
        let is_locked = draft.lock.insert(Lock::on_checkpoint(&draft.folder)?).is_held;
        finish_renames(&draft.folder)?;
        if is_locked {
            // They may be what has filled the disk. If this fails, the commit tries again.
            _ = remove_leftovers(&draft.folder);
        }
        File::create_new(draft.mark()).on("create", &draft.mark())?;
        sync_folder(&draft.folder)?;
        Ok(draft)
    }

    fn mark(&self) -> PathBuf {
        self.folder.join(self.id.mark())
    }

    fn path(&self, rest: impl std::fmt::Display) -> PathBuf {
        self.folder.join(self.id.file(rest))
    }

    /// Gives one of the draft's files its final name, durably and after all earlier changes.
    fn publish(&mut self, file: &Path, name: &str) -> Result<()> {
        let target = self.folder.join(name);
        sync_folder(&self.folder)?;
        let renamed = fs::rename(file, &target);
        // NFS can report a failure of a rename that it has made or will make. Only deleting the
        // file rules that out: a look at it may be answered from a cache.
        self.published |= renamed.is_ok() || fs::remove_file(file).is_err();
        renamed.on("replace", &target)?;
        sync_folder(&self.folder)
    }

    /// Ends a conversion to a foreign format whose files are on the disk.
    pub fn commit_renames(&mut self, journal: &RenameJournal) -> Result<()> {
        let text = serde_json::to_vec_pretty(journal).expect("it has only strings and lists");
        let path = self.path("switch");
        write_content(&path, &Content::Bytes(text.into()), None)?;
        self.publish(&path, JOURNAL)?;
        finish_renames(&self.folder)
            .map_err(|error| with_hint(error, "convert again with `--force` to finish"))
    }

    /// Ends a save in this crate's format whose data files are on the disk. Gives any warnings.
    pub fn commit(
        &mut self,
        mut manifest: Manifest,
        attachments: BTreeMap<String, Content<'_>>,
    ) -> Result<Vec<String>> {
        files::refresh(&self.folder);
        for record in &manifest.files {
            let path = self.folder.join(&record.name);
            let rank = record.rank;
            // Opening, unlike `stat`, makes an NFS client fetch the file's length.
            let found = File::open(&path).and_then(|file| file.metadata()).map(|found| found.len());
            if found.on(&format!("find rank {rank}'s file"), &path)? != record.bytes {
                return Err(Error::new(
                    ErrorKind::Io,
                    format!("rank {rank}'s file {path:?} is not whole"),
                ));
            }
        }
        for (number, (name, content)) in attachments.iter().enumerate() {
            let rest = match files::is_plain_name(name) && name.len() <= MAX_NAME_BYTES {
                true => format!("file-{name}"),
                false => format!("file.{number}"),
            };
            let mut sums = BlockSums::new(&self.id.file(&rest), 0, content.len() as usize);
            write_content(&self.path(&rest), content, Some(&mut sums))?;
            manifest.attachments.insert(name.clone(), sums.finish());
        }
        let mut writer = FileWriter::fill_empty(&self.mark())?;
        writer.write(&manifest.to_bytes()?, None)?;
        writer.finish()?;
        self.publish(&self.mark(), MANIFEST)?;
        Ok(remove_saves(&self.folder, |id| id != self.id))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.published {
            remove_saves(&self.folder, |id| id == self.id);
            if self.has_lost_writers {
                _ = File::create_new(self.mark());
            }
            self.lock = None;
            self.made.iter().for_each(|made| _ = fs::remove_dir(made));
        }
    }
}
