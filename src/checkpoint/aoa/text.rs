//! A program's text, and how a fault in it is shown.

use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use super::fault::{Fault, Span, fault};
use super::limits::TEXT_BYTES;
use crate::checkpoint::error::printable;
use crate::{Error, ErrorKind, Result};

/// A program's text, with `\n` for every line ending.
pub(super) struct Text {
    origin: String,
    pub body: String,
    line_starts: Vec<u32>,
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin)
    }
}

impl Text {
    pub fn new(origin: String, text: &str) -> Result<Self> {
        let mut this = Self { origin, body: String::new(), line_starts: vec![0] };
        if text.len() > TEXT_BYTES {
            let len = text.len();
            let fault = fault!(Limit, "the rules have {len} bytes, and the limit is {TEXT_BYTES}");
            return Err(this.report(fault));
        }
        let text = text.strip_prefix('\u{FEFF}').unwrap_or(text);
        this.body = text.replace("\r\n", "\n").replace('\r', "\n");
        this.line_starts.extend(this.body.match_indices('\n').map(|(at, _)| at as u32 + 1));
        Ok(this)
    }

    /// Counts from 1.
    fn line(&self, span: &Span) -> usize {
        self.line_starts.partition_point(|&start| start as usize <= span.start)
    }

    pub fn place(&self, span: &Span) -> String {
        format!("{}:{}", self.origin, self.line(span))
    }

    pub fn report(&self, fault: Fault) -> Error {
        let id = format!("{:?}", fault.kind).to_lowercase();
        let title = Level::ERROR.primary_title(printable(&fault.message)).id(id);
        let notes = fault.notes.iter().map(|note| Level::NOTE.message(printable(note)));
        let snippet = fault.span.map(|span| {
            let line = self.line(&span);
            let before = &self.body[self.line_starts[line - 1] as usize..span.start];
            let after = self.body[span.end..].split('\n').next().unwrap_or_default();
            let mut shown: String = visible(before).collect();
            let start = shown.len();
            shown.extend(visible(&self.body[span]).take(400));
            let marked = AnnotationKind::Primary.span(start..shown.len());
            shown.extend(visible(after).take(400));
            Snippet::source(shown).path(&self.origin).line_start(line).annotation(marked)
        });
        let report = [Group::with_title(title).elements(snippet).elements(notes)];
        Error::new(ErrorKind::Rules, Renderer::plain().term_width(240).render(&report))
    }
}

/// One character for each, so that columns stay right.
fn visible(text: &str) -> impl Iterator<Item = char> {
    text.chars().map(|c| match c {
        '\t' => ' ',
        _ if c.is_ascii_graphic() || c.escape_debug().len() == 1 => c,
        _ => char::REPLACEMENT_CHARACTER,
    })
}
