//! The wording of errors about files and keys. Paths and keys are always quoted with `{:?}`, which keeps
//! control characters away from the terminal.

use std::fmt::{Debug, Display};
use std::io;
use std::ops::Range;
use std::path::Path;

use crate::{Error, ErrorKind, Result};

/// A file is not what its format or its index says.
pub(crate) fn damaged(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Damaged, format!("{path:?} is damaged: {}", brief(cause)))
}

/// Gives one of these errors the one that led to it, as its source. The message stays.
pub(crate) fn caused_by(
    error: Error,
    source: impl std::error::Error + Send + Sync + 'static,
) -> Error {
    Error::with_source(error.kind(), error, source)
}

/// Adds a likely cause or a cure after an error's message.
pub(crate) fn with_hint(error: Error, hint: impl Display) -> Error {
    Error::with_source(error.kind(), format!("{error}; {hint}"), error)
}

pub(crate) fn wrong_checksum(path: &Path, bytes: &Range<impl Debug>) -> Error {
    damaged(path, format_args!("the checksum of its bytes {bytes:?} is wrong"))
}

/// A file that an index names is not there.
pub(crate) fn missing(path: &Path) -> Error {
    let link = path.read_link().map(|to| format!(": it is a link to {to:?}, which is not there"));
    Error::new(ErrorKind::Damaged, format!("{path:?} is missing{}", link.unwrap_or_default()))
}

/// A file may be sound, but this crate does not read its kind, or it is past a limit.
pub(crate) fn unsupported(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Argument, format!("cannot use {path:?}: {}", brief(cause)))
}

/// A cause may quote a name or a list of any length from a file. Its two ends tell what is wrong.
fn brief(cause: impl Display) -> String {
    const KEPT: usize = 1000;
    let text = cause.to_string();
    match (text.char_indices().nth(KEPT), text.char_indices().nth_back(KEPT)) {
        (Some((head, _)), Some((tail, _))) if head < tail => {
            printable(format_args!("{} ... {}", &text[..head], &text[tail..]))
        }
        _ => printable(text),
    }
}

/// Escapes control characters, for text such as a parser's message that may quote a file.
pub(crate) fn printable(text: impl Display) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.to_string().chars().map(escape).collect()
}

/// `, did you mean "…"?` with the nearest of some keys, or nothing if none is near.
pub(crate) fn suggestion<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> String {
    /// Distances take time in the product of the lengths, so they are found only for a shortlist.
    const SHORTLIST: usize = 256;
    const LONGEST: usize = 512;
    let shared = |other: &str| {
        let front = key.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        front + key.bytes().rev().zip(other.bytes().rev()).take_while(|(a, b)| a == b).count()
    };
    let mut near: Vec<_> = known.filter(|other| key.len().max(other.len()) <= LONGEST).collect();
    near.sort_by_cached_key(|other| std::cmp::Reverse(shared(other)));
    let score = |other: &'a str| (strsim::normalized_damerau_levenshtein(key, other), other);
    let best = near.into_iter().take(SHORTLIST).rev().map(score).max_by(|a, b| a.0.total_cmp(&b.0));
    best.filter(|(score, _)| *score >= 0.5)
        .map_or_else(String::new, |(_, near)| format!(", did you mean {near:?}?"))
}

/// Words an error of the operating system.
pub(crate) trait OnPath<T> {
    /// `action` is a verb, such as `write`.
    fn on(self, action: &str, path: &Path) -> Result<T>;

    /// For a file that belongs to a checkpoint, whose absence or early end is damage.
    fn reading(self, path: &Path) -> Result<T>;
}

impl<T> OnPath<T> for io::Result<T> {
    fn on(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            Error::with_source(ErrorKind::Io, format!("cannot {action} {path:?}: {error}"), error)
        })
    }

    fn reading(self, path: &Path) -> Result<T> {
        self.or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Err(caused_by(missing(path), error)),
            io::ErrorKind::UnexpectedEof => Err(caused_by(damaged(path, "it is cut short"), error)),
            _ => Err(error).on("read", path),
        })
    }
}

/// How many keys there are, and the first of them.
pub(crate) fn count_with_example<'a>(mut keys: impl Iterator<Item = &'a String>) -> Option<String> {
    let first = keys.next()?;
    Some(match keys.count() {
        0 => format!("{first:?}"),
        more => format!("{first:?} and {more} more"),
    })
}
