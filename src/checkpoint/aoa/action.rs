//! What a statement does, as its attributes say.

use super::fault::{Checked, Fault, Span, fault, require};
use super::fused::{FusedLayout, Heads};
use super::rearrange::Rearrangement;
use crate::DType;
use crate::shard::rect::Dims;

pub(super) const FLAGS: [&str; 3] = ["fused_qkv", "fused_qkv_old", "fused_ffn"];
pub(super) const KEYWORDS: [&str; 7] =
    ["axis", "permute", "dtype", "src_dtype", "dst_dtype", "num_heads", "num_key_value_groups"];
/// The attributes that Paddle lacks. Tensors may have these names, as they may there.
const ADDED: [&str; 4] = ["reshape", "rearrange", "stack", "unstack"];

#[derive(Clone, Copy)]
pub(super) enum AttributeValue<'a> {
    Flag,
    Number(usize),
    Text(&'a str),
}

pub(super) struct Attribute<'a> {
    pub name: &'a str,
    pub setting: AttributeValue<'a>,
    pub span: Span,
}

impl Attribute<'_> {
    pub fn check_name(&self, earlier: &[Attribute<'_>]) -> Checked<()> {
        let name = self.name;
        let known = [&FLAGS[..], &KEYWORDS, &ADDED].concat();
        require!(
            known.contains(&name),
            Attribute,
            "{name:?} is none of the attributes {}",
            known.join(", ")
        );
        require!(earlier.iter().all(|a| a.name != name), Attribute, "`{name}` is given twice");
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Add,
    Remove,
    /// Renames, joins or splits, by the number of operands.
    Move {
        axis: Option<usize>,
    },
    /// An empty order reverses the axes.
    Permute(Dims),
    Cast {
        from: Option<DType>,
        to: DType,
    },
    /// `None` is the length that is left over.
    Reshape(Vec<Option<usize>>),
    Rearrange(Box<Rearrangement>),
    /// With `join`, each written operand is a stack of its own, and they are joined on that axis.
    Stack {
        axis: usize,
        join: Option<usize>,
    },
    Unstack {
        axis: usize,
        join: Option<usize>,
    },
    Fused {
        layout: FusedLayout,
        axis: usize,
    },
}

/// The attributes that have not been used yet.
struct Unused<'a>(Vec<Attribute<'a>>);

impl<'a> Unused<'a> {
    fn take<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(AttributeValue<'a>) -> Checked<T>,
    ) -> Checked<Option<T>> {
        let found = self.0.iter().position(|a| a.name == name).map(|at| self.0.remove(at));
        found.map(|found| read(found.setting).map_err(|fault| fault.at(&found.span))).transpose()
    }

    fn flag(&mut self, name: &str) -> bool {
        matches!(self.take(name, Ok), Ok(Some(_)))
    }

    fn number(&mut self, name: &str) -> Checked<Option<usize>> {
        self.take(name, |setting| match setting {
            AttributeValue::Number(number) => Ok(number),
            _ => Err(fault!(Attribute, "`{name}` takes a number, without quotes")),
        })
    }

    fn text<T>(&mut self, name: &str, read: fn(&str) -> Checked<T>) -> Checked<Option<T>> {
        self.take(name, |setting| match setting {
            AttributeValue::Text(text) => read(text),
            _ => Err(fault!(Attribute, "`{name}` takes a string in quotes")),
        })
    }

    fn heads(&mut self) -> Checked<Heads> {
        match (self.number("num_heads")?, self.number("num_key_value_groups")?) {
            (Some(query), Some(key_value)) => Heads::new(query, key_value),
            _ => Err(fault!(Attribute, "it needs both `num_heads` and `num_key_value_groups`")),
        }
    }

    fn layout(&mut self) -> Checked<Option<FusedLayout>> {
        Ok(if self.flag("fused_qkv") {
            Some(FusedLayout::QkvByGroup(self.heads()?))
        } else if self.flag("fused_qkv_old") {
            Some(FusedLayout::QkvByRank(self.heads()?))
        } else {
            self.flag("fused_ffn").then_some(FusedLayout::Ffn)
        })
    }

    fn action(&mut self) -> Checked<Action> {
        Ok(if let Some(layout) = self.layout()? {
            Action::Fused { layout, axis: self.number("axis")?.unwrap_or(1) }
        } else if let Some(axis) = self.number("stack")? {
            Action::Stack { axis, join: self.number("axis")? }
        } else if let Some(axis) = self.number("unstack")? {
            Action::Unstack { axis, join: self.number("axis")? }
        } else if let Some(order) = self.text("permute", permutation)? {
            Action::Permute(order)
        } else if let Some(shape) = self.text("reshape", shape)? {
            Action::Reshape(shape)
        } else if let Some(rearrangement) = self.text("rearrange", Rearrangement::parse)? {
            Action::Rearrange(Box::new(rearrangement))
        } else if let Some(to) = self.text("dtype", dtype)? {
            Action::Cast { from: None, to }
        } else {
            match (self.text("src_dtype", dtype)?, self.text("dst_dtype", dtype)?) {
                (from @ Some(_), Some(to)) => Action::Cast { from, to },
                (None, None) => Action::Move { axis: self.number("axis")? },
                _ => return Err(fault!(Attribute, "`src_dtype` and `dst_dtype` need each other")),
            }
        })
    }
}

impl Action {
    pub fn new(attributes: Vec<Attribute<'_>>, adds: bool, removes: bool) -> Checked<Self> {
        let mut unused = Unused(attributes);
        let action = if adds || removes {
            unused.number("axis")?;
            if adds { Self::Add } else { Self::Remove }
        } else {
            unused.action()?
        };
        match unused.0.first() {
            Some(Attribute { name, span, .. }) => {
                Err(fault!(Attribute, "`{name}` does not go with the rest of the statement")
                    .at(span))
            }
            None => Ok(action),
        }
    }

    pub fn reversed(&self) -> Checked<Self> {
        let one_way = |name: &str, other: &str| -> Fault {
            fault!(Attribute, "`{name}` cannot be reversed, as it names no way back: use {other}")
        };
        Ok(match *self {
            Self::Add => Self::Remove,
            Self::Remove => Self::Add,
            Self::Move { .. } | Self::Fused { .. } => self.clone(),
            Self::Permute(ref order) => {
                let mut inverse = order.clone();
                order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
                Self::Permute(inverse)
            }
            Self::Cast { from: Some(from), to } => Self::Cast { from: Some(to), to: from },
            Self::Cast { .. } => return Err(one_way("dtype", "`src_dtype` and `dst_dtype`")),
            Self::Reshape(_) => return Err(one_way("reshape", "`rearrange`")),
            Self::Rearrange(ref forward) => Self::Rearrange(Box::new(forward.reversed())),
            Self::Stack { axis, join } => Self::Unstack { axis, join },
            Self::Unstack { axis, join } => Self::Stack { axis, join },
        })
    }

    pub fn check_counts(&self, inputs: usize, outputs: usize) -> Checked<()> {
        require!(
            inputs == 1 || outputs == 1,
            Syntax,
            "one side must be a single tensor, but the sides have {inputs} and {outputs}"
        );
        let (fits, rule) = match self {
            Self::Add | Self::Remove | Self::Move { axis: Some(_) } => return Ok(()),
            Self::Move { .. } => (inputs == outputs, "joining and splitting need `axis`"),
            Self::Stack { .. } => (outputs == 1, "`stack` makes one tensor"),
            Self::Unstack { .. } => (inputs == 1, "`unstack` takes one tensor"),
            Self::Fused { layout, .. } => layout.takes(inputs.max(outputs)),
            _ => (inputs == outputs, "this attribute takes one tensor and makes one"),
        };
        require!(fits, Attribute, "{rule}, and the sides have {inputs} and {outputs} tensors");
        Ok(())
    }
}

fn dtype(name: &str) -> Checked<DType> {
    match name {
        "float32" => Ok(DType::F32),
        "float16" => Ok(DType::F16),
        "bfloat16" => Ok(DType::BF16),
        _ => Err(fault!(Attribute, "{name:?} is none of float32, float16 and bfloat16")),
    }
}

fn list(text: &str) -> Checked<Vec<isize>> {
    serde_json::from_str(text)
        .map_err(|_| fault!(Attribute, "{text:?} is not a list of integers, such as [1, 0]"))
}

fn permutation(text: &str) -> Checked<Dims> {
    let entries = list(text)?;
    let axes = entries.len();
    let resolve = |&entry: &isize| (if entry < 0 { axes } else { 0 }).wrapping_add_signed(entry);
    let order: Dims = entries.iter().map(resolve).collect();
    require!((0..axes).all(|a| order.contains(&a)), Attribute, "{entries:?} is not a permutation");
    Ok(order)
}

fn shape(text: &str) -> Checked<Vec<Option<usize>>> {
    let lengths = list(text)?;
    // A 0 is a length in NumPy and "as before" in Paddle, so it is neither here.
    require!(
        matches!(lengths.iter().filter(|&&len| len < 1).collect::<Vec<_>>()[..], [] | [-1]),
        Attribute,
        "the lengths {lengths:?} must be positive, except that one may be -1"
    );
    Ok(lengths.into_iter().map(|len| len.try_into().ok()).collect())
}
