//! Writes one file durably, and takes its checksums.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, PoisonError};

use crc_fast::{CrcAlgorithm, Digest};

use crate::Result;
use crate::checkpoint::data_file::Content;
use crate::checkpoint::error::OnPath;
use crate::checkpoint::formats::native::{FileRecord, block_bytes};
use crate::device::lock;

/// Checksummed and written at a time, so that the second pass finds the bytes in the cache.
const PIECE_BYTES: usize = 256 << 10;
const WRITEBACK_BYTES: usize = 8 << 20;

/// Ranks may be threads, which share their process's descriptors: by default 1,024, or 256 on macOS.
const MAX_OPEN_FILES: usize = 64;

static OPEN_FILES: Mutex<usize> = Mutex::new(0);
static CLOSED: Condvar = Condvar::new();

/// A rank's turn to have one file open. Its holder must not wait for another rank.
pub(super) struct OpenFilePermit;

impl OpenFilePermit {
    pub fn wait() -> Self {
        let open = CLOSED.wait_while(lock(&OPEN_FILES), |open| *open == MAX_OPEN_FILES);
        *open.unwrap_or_else(PoisonError::into_inner) += 1;
        Self
    }
}

impl Drop for OpenFilePermit {
    fn drop(&mut self) {
        *lock(&OPEN_FILES) -= 1;
        CLOSED.notify_one();
    }
}

/// The checksum of each block of a file whose length is known.
pub(crate) struct BlockSums {
    record: FileRecord,
    digest: Digest,
    /// The bytes that the current block still takes.
    room: usize,
}

impl BlockSums {
    pub fn new(name: &str, rank: usize, bytes: usize) -> Self {
        let name = name.to_owned();
        let block_bytes = block_bytes(bytes);
        let record =
            FileRecord { name, rank, bytes: bytes as u64, block_bytes, crc32c: String::new() };
        Self { record, digest: Digest::new(CrcAlgorithm::Crc32Iscsi), room: block_bytes }
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(self.room));
            self.digest.update(now);
            self.room -= now.len();
            bytes = later;
            if self.room == 0 {
                self.end_block();
            }
        }
    }

    fn end_block(&mut self) {
        self.record.crc32c += &format!("{:08x}", self.digest.finalize_reset());
        self.room = self.record.block_bytes;
    }

    pub fn finish(mut self) -> FileRecord {
        if self.room < self.record.block_bytes {
            self.end_block();
        }
        self.record
    }
}

pub(crate) struct FileWriter {
    path: PathBuf,
    file: BufWriter<File>,
    written: usize,
    /// How much of the file is on its way to the disk.
    started: usize,
}

impl FileWriter {
    /// Never replaces a file.
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self::of(File::create_new(path).on("create", path)?, path))
    }

    /// For a file that is there, and empty.
    pub fn fill_empty(path: &Path) -> Result<Self> {
        Ok(Self::of(File::options().write(true).open(path).on("write", path)?, path))
    }

    fn of(file: File, path: &Path) -> Self {
        let file = BufWriter::with_capacity(PIECE_BYTES, file);
        Self { path: path.to_owned(), file, written: 0, started: 0 }
    }

    pub fn write(&mut self, bytes: &[u8], mut sums: Option<&mut BlockSums>) -> Result<()> {
        for piece in bytes.chunks(PIECE_BYTES) {
            sums.iter_mut().for_each(|sums| sums.update(piece));
            self.file.write_all(piece).on("write", &self.path)?;
            self.written += piece.len();
            if self.written - self.started >= WRITEBACK_BYTES + PIECE_BYTES {
                start_writeback(self.file.get_ref(), self.started, WRITEBACK_BYTES);
                self.started += WRITEBACK_BYTES;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.file.flush().and_then(|()| self.file.get_ref().sync_all()).on("write", &self.path)
    }
}

pub(crate) fn write_content(
    path: &Path,
    content: &Content<'_>,
    mut sums: Option<&mut BlockSums>,
) -> Result<()> {
    let mut writer = FileWriter::create(path)?;
    content.stream(|bytes| writer.write(bytes, sums.as_deref_mut()))?;
    writer.finish()
}

/// Lets the disk work while the rest is written. It neither waits nor takes errors from `fsync`.
#[cfg(target_os = "linux")]
fn start_writeback(file: &File, start: usize, len: usize) {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the descriptor is open, and the call touches no memory.
    unsafe { libc::sync_file_range(descriptor, start as _, len as _, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_: &File, _: usize, _: usize) {}
