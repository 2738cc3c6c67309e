//! Python's pickle format, as inert data. A call or a class is only recorded; nothing is run.
//!
//! Objects lie side by side in a few vectors and refer to each other by number. So neither depth nor
//! a cycle can overflow the stack, and a shared object is stored once.

mod input;
mod machine;
pub(super) mod numpy;
mod object;
mod opcode;
mod value;
mod writer;

use std::cell::Cell;
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;

pub(super) use object::Object;
pub(super) use writer::Writer;

use crate::Result;
use crate::checkpoint::files;

/// A parsed pickle. Errors about it blame `path`.
pub(super) struct Pickle<'a> {
    path: &'a Path,
    heap: Heap,
    root: Ref,
    /// How many more items may be looked at. Shared objects could make a walk take any time.
    fuel: Cell<usize>,
}

impl<'a> Pickle<'a> {
    /// Reads a file, but for the contents of its `bytes` objects. Also gives its length.
    pub fn open(path: &'a Path) -> Result<(Self, u64)> {
        let (file, len) = files::open(path)?;
        Ok((machine::run(input::Input::new(file, len, path))?, len))
    }

    /// Parses a part of the file at `path`.
    pub fn parse(bytes: &[u8], path: &'a Path) -> Result<Self> {
        machine::run(input::Input::new(Cursor::new(bytes), bytes.len() as u64, path))
    }

    pub fn root(&self) -> Object<'_> {
        Object::new(self, self.root)
    }
}

/// The number of a node or, with the top bit set, a small integer.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Ref(u32);

impl Ref {
    const NONE: Self = Self(0);
    const FALSE: Self = Self(1);
    const TRUE: Self = Self(2);
    const EMPTY_TUPLE: Self = Self(3);
    const SMALL: u32 = 1 << 31;
}

/// A part of one of the heap's vectors.
#[derive(Clone, Copy, Default)]
struct HeapRange {
    start: u32,
    len: u32,
}

impl HeapRange {
    fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CollectionKind {
    Tuple,
    List,
    /// Its items are keys and values in turn.
    Dict,
    Set,
}

#[derive(Clone, Copy)]
enum PickleNode {
    None,
    Bool(bool),
    Int(i64),
    /// A number in [`Heap::wide`].
    Wide(u32),
    Float(f64),
    Text(HeapRange),
    /// A number in [`Heap::payloads`].
    Bytes(u32),
    /// The items, and how many fit where they lie.
    Collection(CollectionKind, HeapRange, u32),
    /// A module and a name in it.
    Global(Ref, Ref),
    /// What a call would return. Four items start here: see [`CallField`].
    Call(u32),
    /// An object that is stored elsewhere, by its id.
    Persistent(Ref),
    /// A string that is not Unicode, an integer past 128 bits, or an extension code.
    Opaque,
}

/// The items of a [`PickleNode::Call`], in order.
#[derive(Clone, Copy)]
enum CallField {
    Callee,
    Arguments,
    State,
    /// The list or dict of what was added to the result.
    Added,
}

/// A `bytes` object.
struct Payload {
    /// Where it lies in the pickle.
    range: Range<u64>,
    /// Its contents if they fit, as those of a NumPy scalar do.
    short: [u8; 8],
}

struct Heap {
    nodes: Vec<PickleNode>,
    items: Vec<Ref>,
    text: String,
    wide: Vec<i128>,
    payloads: Vec<Payload>,
}

/// The machine keeps a heap so small that every position fits 31 bits.
impl Heap {
    fn new() -> Self {
        let empty = PickleNode::Collection(CollectionKind::Tuple, HeapRange::default(), 0);
        let nodes = vec![PickleNode::None, PickleNode::Bool(false), PickleNode::Bool(true), empty];
        Self { nodes, items: vec![], text: String::new(), wide: vec![], payloads: vec![] }
    }

    fn bytes(&self) -> usize {
        size_of_val(&*self.nodes)
            + size_of_val(&*self.items)
            + self.text.len()
            + size_of_val(&*self.wide)
            + size_of_val(&*self.payloads)
    }

    fn node(&self, at: Ref) -> PickleNode {
        match at.0.checked_sub(Ref::SMALL) {
            Some(small) => PickleNode::Int(small.into()),
            None => self.nodes[at.0 as usize],
        }
    }

    fn add(&mut self, node: PickleNode) -> Ref {
        self.nodes.push(node);
        Ref(self.nodes.len() as u32 - 1)
    }

    fn int(&mut self, value: i128) -> Ref {
        if (0..Ref::SMALL.into()).contains(&value) {
            return Ref(Ref::SMALL + value as u32);
        }
        let node = i64::try_from(value).map(PickleNode::Int).unwrap_or_else(|_| {
            self.wide.push(value);
            PickleNode::Wide(self.wide.len() as u32 - 1)
        });
        self.add(node)
    }

    fn text(&mut self, text: Option<&str>) -> Ref {
        let Some(text) = text else { return self.add(PickleNode::Opaque) };
        let span = HeapRange { start: self.text.len() as u32, len: text.len() as u32 };
        self.text.push_str(text);
        self.add(PickleNode::Text(span))
    }

    fn payload(&mut self, payload: Payload) -> Ref {
        self.payloads.push(payload);
        self.add(PickleNode::Bytes(self.payloads.len() as u32 - 1))
    }

    fn collection(&mut self, kind: CollectionKind, items: &[Ref]) -> Ref {
        let span = HeapRange { start: self.items.len() as u32, len: items.len() as u32 };
        self.items.extend_from_slice(items);
        self.add(PickleNode::Collection(kind, span, span.len))
    }

    fn call(&mut self, callee: Ref, arguments: Ref) -> Ref {
        let start = self.items.len() as u32;
        self.items.extend([callee, arguments, Ref::NONE, Ref::NONE]);
        self.add(PickleNode::Call(start))
    }

    fn field_position(&self, call: Ref, call_field: CallField) -> Option<usize> {
        let PickleNode::Call(start) = self.node(call) else { return None };
        Some(start as usize + call_field as usize)
    }

    /// Adds to a collection of this kind, or to the result of a call.
    fn extend(&mut self, mut target: Ref, kind: CollectionKind, new: &[Ref]) -> Option<()> {
        if let Some(added) = self.field_position(target, CallField::Added) {
            if self.items[added] == Ref::NONE {
                self.items[added] = self.collection(kind, &[]);
            }
            target = self.items[added];
        }
        let PickleNode::Collection(found, mut span, mut room) = self.node(target) else {
            return None;
        };
        if found != kind {
            return None;
        }
        let len = span.len + new.len() as u32;
        if len > room {
            let start = self.items.len();
            room = len.max(2 * span.len);
            self.items.extend_from_within(span.range());
            self.items.resize(start + room as usize, Ref::NONE);
            span.start = start as u32;
        }
        self.items[span.range().end..][..new.len()].copy_from_slice(new);
        self.nodes[target.0 as usize] =
            PickleNode::Collection(kind, HeapRange { len, ..span }, room);
        Some(())
    }
}
