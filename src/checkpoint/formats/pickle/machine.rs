//! The stack machine that turns opcodes into objects.

use std::cell::Cell;
use std::io::{Read, Seek};
use std::num::IntErrorKind::{NegOverflow, PosOverflow};

use super::input::{Input, latin1, quoted, raw_unicode, signed};
use super::opcode::*;
use super::{CallField, CollectionKind, Heap, Pickle, PickleNode, Ref};
use crate::Result;
use crate::checkpoint::error::unsupported;

/// The memory of a pickle's objects. An index takes about 400 bytes for each piece.
const MAX_MEMORY: u64 = 4_000_000_000;
/// The memory, and the steps of all walks, for each byte read. Indexes need about 3 and 1.
const MEMORY_PER_BYTE: u64 = 12;
const FUEL_PER_BYTE: u64 = 8;
/// What a pickle of any size gets of both.
const ALLOWANCE: u64 = 1 << 20;

/// A place in the memo that nothing was put in.
const UNSET: Ref = Ref(Ref::SMALL - 1);

struct Machine<'a, R> {
    input: Input<'a, R>,
    heap: Heap,
    stack: Vec<Ref>,
    /// The height of the stack at each open mark.
    marks: Vec<u32>,
    memo: Vec<Ref>,
}

pub(super) fn run<R: Read + Seek>(input: Input<'_, R>) -> Result<Pickle<'_>> {
    let mut machine =
        Machine { input, heap: Heap::new(), stack: vec![], marks: vec![], memo: vec![] };
    loop {
        match machine.input.array()? {
            [STOP] => break,
            [opcode] => machine.step(opcode)?,
        }
        machine.check_memory(0)?;
    }
    let root = machine.pop()?;
    let Machine { input, heap, .. } = machine;
    if input.left() > 0 {
        return Err(input.invalid(format_args!("{} more bytes follow its end", input.left())));
    }
    let fuel = usize::try_from(ALLOWANCE + FUEL_PER_BYTE * input.consumed()).unwrap_or(usize::MAX);
    Ok(Pickle { path: input.path, heap, root, fuel: Cell::new(fuel) })
}

impl<R: Read + Seek> Machine<'_, R> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            PROTO => match self.input.array()? {
                [..=5] => {}
                [other] => {
                    let cause = format_args!("it has pickle protocol {other}, which is past 5");
                    return Err(unsupported(self.input.path, cause));
                }
            },
            FRAME => _ = self.input.array::<8>()?,
            MARK => self.marks.push(self.stack.len() as u32),
            POP if self.floor() < self.stack.len() => _ = self.pop()?,
            POP | POP_MARK => {
                let start = self.close_mark()?;
                self.stack.truncate(start);
            }
            READONLY_BUFFER => {}
            PUT | BINPUT | LONG_BINPUT | MEMOIZE => self.put(opcode)?,
            APPEND => self.extend(CollectionKind::List, Some(1))?,
            APPENDS => self.extend(CollectionKind::List, None)?,
            SETITEM => self.extend(CollectionKind::Dict, Some(2))?,
            SETITEMS => self.extend(CollectionKind::Dict, None)?,
            ADDITEMS => self.extend(CollectionKind::Set, None)?,
            BUILD => {
                let state = self.pop()?;
                let call_field = self.heap.field_position(self.top()?, CallField::State);
                let call_field =
                    call_field.ok_or_else(|| self.input.invalid("only an object has a state"))?;
                self.heap.items[call_field] = state;
            }
            _ => {
                let object = self.make(opcode)?;
                self.stack.push(object);
            }
        }
        Ok(())
    }

    /// The object that an opcode pushes.
    fn make(&mut self, opcode: u8) -> Result<Ref> {
        let Self { input, heap, .. } = self;
        Ok(match opcode {
            NONE => Ref::NONE,
            NEWFALSE => Ref::FALSE,
            NEWTRUE => Ref::TRUE,
            BININT1 => heap.int(input.unsigned::<1>()?.into()),
            BININT2 => heap.int(input.unsigned::<2>()?.into()),
            BININT => heap.int(i32::from_le_bytes(input.array()?).into()),
            LONG1 | LONG4 => {
                let bytes =
                    if opcode == LONG1 { input.counted::<1>() } else { input.counted::<4>() };
                match signed(bytes?) {
                    Some(value) => heap.int(value),
                    None => heap.add(PickleNode::Opaque),
                }
            }
            INT | LONG => {
                input.parsed_line(|line| match (line, line.trim_end_matches('L').parse()) {
                    ("00", _) => Some(Ref::FALSE),
                    ("01", _) => Some(Ref::TRUE),
                    (_, Ok(value)) => Some(heap.int(value)),
                    (_, Err(error)) => matches!(error.kind(), PosOverflow | NegOverflow)
                        .then(|| heap.add(PickleNode::Opaque)),
                })?
            }
            FLOAT => heap.add(PickleNode::Float(input.parsed_line(|line| line.parse().ok())?)),
            BINFLOAT => heap.add(PickleNode::Float(f64::from_be_bytes(input.array()?))),

            SHORT_BINUNICODE => heap.text(str::from_utf8(input.counted::<1>()?).ok()),
            BINUNICODE => heap.text(str::from_utf8(input.counted::<4>()?).ok()),
            BINUNICODE8 => heap.text(str::from_utf8(input.counted::<8>()?).ok()),
            UNICODE => heap.text(raw_unicode(input.line()?).as_deref()),
            STRING => heap.text(quoted(input.line()?).as_deref()),
            SHORT_BINSTRING => heap.text(Some(&latin1(input.counted::<1>()?))),
            BINSTRING => heap.text(Some(&latin1(input.counted::<4>()?))),
            SHORT_BINBYTES => heap.payload(input.payload::<1>()?),
            BINBYTES => heap.payload(input.payload::<4>()?),
            BINBYTES8 | BYTEARRAY8 => heap.payload(input.payload::<8>()?),

            EMPTY_TUPLE => Ref::EMPTY_TUPLE,
            EMPTY_LIST => heap.collection(CollectionKind::List, &[]),
            EMPTY_DICT => heap.collection(CollectionKind::Dict, &[]),
            EMPTY_SET => heap.collection(CollectionKind::Set, &[]),
            TUPLE1 | TUPLE2 | TUPLE3 => {
                self.collect(CollectionKind::Tuple, Some(usize::from(opcode - TUPLE1) + 1))?
            }
            TUPLE => self.collect(CollectionKind::Tuple, None)?,
            LIST => self.collect(CollectionKind::List, None)?,
            DICT => self.collect(CollectionKind::Dict, None)?,
            FROZENSET => self.collect(CollectionKind::Set, None)?,

            DUP => self.top()?,
            GET | BINGET | LONG_BINGET => {
                let place = self.memo_place(opcode)?;
                let found = self.memo.get(place as usize).filter(|&&object| object != UNSET);
                *found.ok_or_else(|| self.input.invalid(format_args!("memo {place} is not set")))?
            }
            _ => return self.refer(opcode),
        })
    }

    /// The opcodes that would import or call something.
    fn refer(&mut self, opcode: u8) -> Result<Ref> {
        Ok(match opcode {
            GLOBAL => self.global()?,
            STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                self.heap.add(PickleNode::Global(module, name))
            }
            REDUCE | NEWOBJ | NEWOBJ_EX => {
                // Keywords are kept as one more argument, so that no such call looks like a plain one.
                let arguments = match opcode {
                    NEWOBJ_EX => self.collect(CollectionKind::Tuple, Some(2))?,
                    _ => self.pop()?,
                };
                let callee = self.pop()?;
                self.heap.call(callee, arguments)
            }
            INST => {
                let callee = self.global()?;
                let arguments = self.collect(CollectionKind::Tuple, None)?;
                self.heap.call(callee, arguments)
            }
            OBJ => {
                let start = self.close_mark()?;
                let count = (self.stack.len() - start).checked_sub(1);
                let count = count.ok_or_else(|| self.input.invalid("an object has no class"))?;
                let arguments = self.collect(CollectionKind::Tuple, Some(count))?;
                let callee = self.pop()?;
                self.heap.call(callee, arguments)
            }
            PERSID | BINPERSID => {
                let id = if opcode == PERSID { self.text_line()? } else { self.pop()? };
                self.heap.add(PickleNode::Persistent(id))
            }
            EXT1 => self.input.array::<1>().map(|_| self.heap.add(PickleNode::Opaque))?,
            EXT2 => self.input.array::<2>().map(|_| self.heap.add(PickleNode::Opaque))?,
            EXT4 => self.input.array::<4>().map(|_| self.heap.add(PickleNode::Opaque))?,
            NEXT_BUFFER => return Err(self.input.invalid("it needs a buffer from outside")),
            _ => return Err(self.input.invalid(format_args!("{opcode:#04x} is not an opcode"))),
        })
    }

    fn text_line(&mut self) -> Result<Ref> {
        Ok(self.heap.text(str::from_utf8(self.input.line()?).ok()))
    }

    fn global(&mut self) -> Result<Ref> {
        let module = self.text_line()?;
        let name = self.text_line()?;
        Ok(self.heap.add(PickleNode::Global(module, name)))
    }

    fn check_memory(&self, more: u64) -> Result<()> {
        let refs = self.stack.len() + self.marks.len() + self.memo.len();
        let used = (self.heap.bytes() + refs * size_of::<Ref>()) as u64 + more;
        let limit = MAX_MEMORY.min(ALLOWANCE + MEMORY_PER_BYTE * self.input.consumed());
        if used > limit {
            let read = self.input.consumed();
            let cause = format_args!(
                "{read} bytes of its pickle need more memory than the limit of {limit}"
            );
            return Err(unsupported(self.input.path, cause));
        }
        Ok(())
    }

    fn memo_place(&mut self, opcode: u8) -> Result<u64> {
        match opcode {
            MEMOIZE => Ok(self.memo.len() as u64),
            BINGET | BINPUT => self.input.unsigned::<1>(),
            LONG_BINGET | LONG_BINPUT => self.input.unsigned::<4>(),
            _ => self.input.parsed_line(|line| line.parse::<u32>().ok()).map(u64::from),
        }
    }

    fn put(&mut self, opcode: u8) -> Result<()> {
        let place = self.memo_place(opcode)?;
        if let Some(gap) = place.checked_sub(self.memo.len() as u64) {
            self.check_memory(gap * size_of::<Ref>() as u64)?;
            self.memo.resize(place as usize + 1, UNSET);
        }
        self.memo[place as usize] = self.top()?;
        Ok(())
    }

    /// Nothing below the last mark is in reach.
    fn floor(&self) -> usize {
        self.marks.last().map_or(0, |&height| height as usize)
    }

    fn close_mark(&mut self) -> Result<usize> {
        let height = self.marks.pop().ok_or_else(|| self.input.invalid("there is no mark"))?;
        Ok(height as usize)
    }

    /// Where the last `count` objects start on the stack.
    fn start_of(&self, count: usize) -> Result<usize> {
        let start = self.stack.len().checked_sub(count).filter(|&start| start >= self.floor());
        start.ok_or_else(|| self.input.invalid("the stack is empty"))
    }

    fn top(&self) -> Result<Ref> {
        Ok(self.stack[self.start_of(1)?])
    }

    fn pop(&mut self) -> Result<Ref> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    /// Where a collection's new items start: `count` from the top, or else at the last mark.
    fn operands(&mut self, kind: CollectionKind, count: Option<usize>) -> Result<usize> {
        let start = match count {
            Some(count) => self.start_of(count)?,
            None => self.close_mark()?,
        };
        if kind == CollectionKind::Dict && !(self.stack.len() - start).is_multiple_of(2) {
            return Err(self.input.invalid("a key has no value"));
        }
        Ok(start)
    }

    fn collect(&mut self, kind: CollectionKind, count: Option<usize>) -> Result<Ref> {
        let start = self.operands(kind, count)?;
        let collection = self.heap.collection(kind, &self.stack[start..]);
        self.stack.truncate(start);
        Ok(collection)
    }

    fn extend(&mut self, kind: CollectionKind, count: Option<usize>) -> Result<()> {
        let start = self.operands(kind, count)?;
        let target = self.stack[self.start_of(self.stack.len() - start + 1)?];
        let done = self.heap.extend(target, kind, &self.stack[start..]);
        self.stack.truncate(start);
        done.ok_or_else(|| self.input.invalid("items are added to what cannot hold them"))
    }
}
