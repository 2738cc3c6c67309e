//! The bytes of a pickle, and the ways in which it spells numbers and strings.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use super::Payload;
use crate::checkpoint::error::{OnPath, damaged, unsupported};
use crate::{Error, Result};

/// The longest string or number.
const MAX_TOKEN_BYTES: u64 = 64 << 20;

pub(super) struct Input<'a, R> {
    pub path: &'a Path,
    reader: BufReader<R>,
    position: u64,
    len: u64,
    skipped: u64,
    token: Vec<u8>,
}

impl<'a, R: Read + Seek> Input<'a, R> {
    pub fn new(reader: R, len: u64, path: &'a Path) -> Self {
        let reader = BufReader::with_capacity(len.min(8 << 10) as usize, reader);
        Self { path, reader, position: 0, len, skipped: 0, token: Vec::new() }
    }

    /// The bytes so far, without the payloads that were skipped.
    pub fn consumed(&self) -> u64 {
        self.position - self.skipped
    }

    pub fn left(&self) -> u64 {
        self.len - self.position
    }

    #[cold]
    pub fn invalid(&self, cause: impl Display) -> Error {
        let at = self.position;
        damaged(self.path, format_args!("its pickle is invalid before byte {at}: {cause}"))
    }

    fn advance(&mut self, len: u64) -> Result<()> {
        if len > self.left() {
            return Err(damaged(self.path, "its pickle is cut short"));
        }
        self.position += len;
        Ok(())
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        match self.reader.read_exact(&mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) => Err(error).reading(self.path),
        }
    }

    pub fn unsigned<const N: usize>(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.array::<N>()?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// The bytes that follow a length of `N` bytes.
    pub fn counted<const N: usize>(&mut self) -> Result<&[u8]> {
        let len = self.unsigned::<N>()?;
        self.advance(len)?;
        if len > MAX_TOKEN_BYTES {
            let cause =
                format!("it has a string of {len} bytes, and the limit is {MAX_TOKEN_BYTES}");
            return Err(unsupported(self.path, cause));
        }
        self.token.resize(len as usize, 0);
        self.reader.read_exact(&mut self.token).reading(self.path)?;
        Ok(&self.token)
    }

    /// Steps over the bytes that follow a length of `N` bytes.
    pub fn payload<const N: usize>(&mut self) -> Result<Payload> {
        let len = self.unsigned::<N>()?;
        self.advance(len)?;
        let mut short = [0; 8];
        if len <= 8 {
            self.reader.read_exact(&mut short[..len as usize]).reading(self.path)?;
        } else {
            self.reader.seek_relative(len as i64).reading(self.path)?;
            self.skipped += len;
        }
        Ok(Payload { range: self.position - len..self.position, short })
    }

    pub fn line(&mut self) -> Result<&[u8]> {
        self.token.clear();
        let mut rest = (&mut self.reader).take(MAX_TOKEN_BYTES);
        let len = rest.read_until(b'\n', &mut self.token).reading(self.path)?;
        self.advance(len as u64)?;
        if len as u64 == MAX_TOKEN_BYTES && !self.token.ends_with(b"\n") {
            let cause = format_args!("it has a line past the limit of {MAX_TOKEN_BYTES} bytes");
            return Err(unsupported(self.path, cause));
        }
        if self.token.pop() != Some(b'\n') {
            return Err(self.invalid("a line has no end"));
        }
        Ok(&self.token)
    }

    pub fn parsed_line<T>(&mut self, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let parsed = str::from_utf8(self.line()?).ok().and_then(parse);
        parsed.ok_or_else(|| self.invalid("a number is malformed"))
    }
}

/// An integer in two's complement, if it fits.
pub(super) fn signed(bytes: &[u8]) -> Option<i128> {
    let mut wide = [if bytes.last().is_some_and(|&top| top >= 0x80) { 0xFF } else { 0 }; 16];
    wide.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(i128::from_le_bytes(wide))
}

pub(super) fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// The argument of `UNICODE`: Latin-1, in which only `\u` and `\U` start an escape.
pub(super) fn raw_unicode(mut rest: &[u8]) -> Option<String> {
    let mut text = String::new();
    loop {
        let (c, len) = match rest {
            [] => return Some(text),
            [b'\\', b'u', ..] => (hex_char(rest.get(2..6)?)?, 6),
            [b'\\', b'U', ..] => (hex_char(rest.get(2..10)?)?, 10),
            [byte, ..] => (char::from(*byte), 1),
        };
        text.push(c);
        rest = &rest[len..];
    }
}

/// The argument of `STRING`: Python 2's `repr` of a string.
pub(super) fn quoted(line: &[u8]) -> Option<String> {
    let ([b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"']) = line else { return None };
    let mut rest = inner;
    let mut text = String::new();
    loop {
        let (c, len) = match rest {
            [] => return Some(text),
            [b'\\', b'x', ..] => (hex_char(rest.get(2..4)?)?, 4),
            [b'\\', b'n', ..] => ('\n', 2),
            [b'\\', b'r', ..] => ('\r', 2),
            [b'\\', b't', ..] => ('\t', 2),
            [b'\\', byte @ (b'\\' | b'\'' | b'"'), ..] => (char::from(*byte), 2),
            [b'\\', ..] => return None,
            [byte, ..] => (char::from(*byte), 1),
        };
        text.push(c);
        rest = &rest[len..];
    }
}

fn hex_char(digits: &[u8]) -> Option<char> {
    let add = |code: u32, &digit: &u8| Some(code << 4 | char::from(digit).to_digit(16)?);
    char::from_u32(digits.iter().try_fold(0, add)?)
}
