//! Opening and listing files that anyone may have written.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;

use super::error::{OnPath, caused_by, damaged, unsupported};
use crate::Result;
use crate::device::zeroed_vec;

const LFS_POINTER: &[u8] = b"version https://git-lfs";
const IS_POINTER: &str = "it is a Git LFS pointer, not the file itself: run `git lfs pull`";
const BOM: &[u8] = "\u{FEFF}".as_bytes();

/// Opens a file of a checkpoint, and gives its length. It refuses a pipe, which would block.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).reading(path)?;
    if !metadata.is_file() {
        return Err(unsupported(path, "it is not a file"));
    }
    let file = File::open(path).reading(path)?;
    let mut start = [0; LFS_POINTER.len()];
    if metadata.len() < 1024 && read_at(&file, &mut start, 0).is_ok() && start == LFS_POINTER {
        return Err(damaged(path, IS_POINTER));
    }
    Ok((file, metadata.len()))
}

/// When a file was last written, if its file system knows. Opening it makes an NFS client ask the
/// server, and asking twice shows up a file system that gives the present time.
pub(crate) fn modified(path: &Path) -> Option<SystemTime> {
    let ask = || open(path).ok()?.0.metadata().ok()?.modified().ok();
    ask().filter(|&first| ask() == Some(first))
}

/// Fills `buffer` from `offset` on. Several threads may read one file in this way.
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset);
    #[cfg(windows)]
    match std::os::windows::fs::FileExt::seek_read(file, buffer, offset)? {
        read if read == buffer.len() => Ok(()),
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        read => read_at(file, &mut buffer[read..], offset + read as u64),
    }
}

/// Reads a whole file of at most `limit` bytes.
pub(crate) fn read_small(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let (file, len) = open(path)?;
    if len > limit {
        return Err(unsupported(
            path,
            format_args!("it has {len} bytes, and the limit is {limit}"),
        ));
    }
    read_range(&file, path, 0..len)
}

/// Reads bytes that lie within a file. Too little memory for them is an error.
pub(crate) fn read_range(file: &File, path: &Path, range: Range<u64>) -> Result<Vec<u8>> {
    let len = usize::try_from(range.end - range.start).unwrap_or(usize::MAX);
    let mut bytes = zeroed_vec(len).map_err(|error| error.about(format_args!("{path:?}")))?;
    read_at(file, &mut bytes, range.start).reading(path)?;
    Ok(bytes)
}

pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BOM).unwrap_or(bytes)
}

/// Reads a UTF-8 file that a user named and may have typed, less its byte order mark. It may be a pipe.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .on("read", path)?;
    if bytes.len() as u64 > limit {
        return Err(unsupported(
            path,
            format_args!("it has more than {limit} bytes, which is the limit"),
        ));
    }
    if bytes.starts_with(LFS_POINTER) {
        return Err(unsupported(path, IS_POINTER));
    }
    let not_text = || unsupported(path, "it is not UTF-8 text");
    let text = str::from_utf8(without_bom(&bytes)).map_err(|error| caused_by(not_text(), error))?;
    if text.contains('\0') { Err(not_text()) } else { Ok(text.to_owned()) }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T> {
    parse_json(path, &read_small(path, limit)?)
}

pub(crate) fn parse_json<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(without_bom(bytes)).map_err(|error| {
        let short = if error.is_eof() { "it is cut short: " } else { "" };
        caused_by(damaged(path, format_args!("{short}{error}")), error)
    })
}

/// Whether a name stands for a file directly in a folder, on any system.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0'])
}

/// Whether a path with `/` between its names stands for a file within a folder, on any system.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

/// The path of a file that `index` names, which must lie beside it.
pub(crate) fn beside(index: &Path, name: &str) -> Result<PathBuf> {
    if !is_plain_name(name) {
        return Err(damaged(index, format_args!("it names {name:?}, which is not in its folder")));
    }
    Ok(index.with_file_name(name))
}

/// An NFS client remembers for up to a minute which names a folder had and lacked. Opening the
/// folder makes it ask the server.
pub(crate) fn refresh(folder: &Path) {
    _ = fs::read_dir(folder);
}

/// The names in a folder that are UTF-8, sorted.
pub(crate) fn list(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).on("list", folder)? {
        names.extend(entry.on("list", folder)?.file_name().into_string());
    }
    names.sort_unstable();
    Ok(names)
}
