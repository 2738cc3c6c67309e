//! What is wrong with a program.

use std::fmt::Display;
use std::ops::Range;

use crate::Result;

/// Bytes of the text, within one line.
pub(super) type Span = Range<usize>;
pub(super) type Checked<T> = Result<T, Fault>;

#[derive(Clone, Copy, Debug)]
pub(super) enum FaultKind {
    Syntax,
    Attribute,
    Pattern,
    Undefined,
    Shape,
    Dtype,
    Unfilled,
    Overwrite,
    Stray,
    Limit,
}

#[derive(Debug)]
pub(super) struct Fault {
    pub kind: FaultKind,
    pub message: String,
    pub span: Option<Span>,
    pub notes: Vec<String>,
}

/// Makes a [`Fault`] of a [`FaultKind`] with a formatted message.
macro_rules! fault {
    ($kind:ident, $($message:tt)+) => {
        $crate::checkpoint::aoa::fault::Fault::new($crate::checkpoint::aoa::fault::FaultKind::$kind, format!($($message)+))
    };
}

/// Returns a [`Fault`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            return Err($crate::checkpoint::aoa::fault::fault!($($fault)+));
        }
    };
}
pub(super) use {fault, require};

impl Fault {
    pub fn new(kind: FaultKind, message: String) -> Self {
        Self { kind, message, span: None, notes: Vec::new() }
    }

    /// The first place that is given stays, as it is the narrowest.
    pub fn at(mut self, span: &Span) -> Self {
        self.span.get_or_insert_with(|| span.clone());
        self
    }

    pub fn note(mut self, note: impl Display) -> Self {
        self.notes.push(note.to_string());
        self
    }
}

/// Lists the first two items and the last, if there are many.
pub(super) fn abridged<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    match items {
        [first, second, hidden @ .., last] if hidden.len() > 3 => {
            format!("{}, {}, ({} more), {}", show(first), show(second), hidden.len(), show(last))
        }
        _ => items.iter().map(show).collect::<Vec<_>>().join(", "),
    }
}
