//! The ways in which files may hold a block's tensor.

use super::families::PROJECTIONS;
use super::family::{Experts, Family, Mlp, Order};
use super::mapping::Mapping;
use crate::model::Role;

/// This crate's names, for stacks whose usual names stand for another order.
const OWN_STACKS: [&str; 2] = ["experts.gate_then_up.weight", "experts.down.weight"];
const OWN_MLP: Mlp = Mlp { first: &["gate_up_proj"], down: "down_proj" };

/// Who gives a tensor these names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    Published,
    /// transformers' modules, or rules.
    Converted,
    Own,
}

pub(super) struct Candidate {
    pub mapping: Mapping,
    pub naming: Naming,
}

/// The published one comes first. `layer` is how the keys of the layer start.
pub(super) fn candidates(
    family: &Family,
    layer: &str,
    role: Role,
    shape: &[usize],
) -> Vec<Candidate> {
    let mut all = Vec::new();
    let mut add = |naming, make: &dyn Fn(&str) -> Mapping| {
        let mut paths = family.paths.to_vec();
        if naming != Naming::Published {
            paths.reverse();
        }
        for path in paths {
            let is_renamed = naming == Naming::Published && path != family.paths[0];
            let naming = if is_renamed { Naming::Converted } else { naming };
            all.push(Candidate { mapping: make(path), naming });
        }
    };
    let first_is_published =
        |at: usize| if at == 0 { Naming::Published } else { Naming::Converted };
    match (role, family.shared) {
        (Role::GateUp | Role::Down, _) => {
            let published = family.published.iter().map(|&form| (Naming::Published, form));
            let others = [
                (Naming::Converted, Experts::Stacks(family.parameters, family.parameter_order)),
                (Naming::Converted, Experts::Apart(PROJECTIONS)),
                (Naming::Own, Experts::Stacks(OWN_STACKS, Order::Same)),
            ];
            let others = others.into_iter().take(if family.is_gated { 3 } else { 1 });
            for (naming, form) in published.chain(others) {
                add(naming, &|path| routed(&format!("{layer}{path}"), form, role, shape));
            }
        }
        (Role::SharedGateUp | Role::SharedDown, Some(shared)) => {
            let own = family.is_gated.then_some(&OWN_MLP);
            for (at, names) in shared.names.iter().chain(own).enumerate() {
                add(first_is_published(at), &|path| {
                    let path = if shared.is_in_layer { "" } else { path };
                    let module = format!("{layer}{path}{}", shared.module);
                    apart(&[module], names, role == Role::SharedDown, shape)
                });
            }
        }
        _ => {
            let names = family.names.iter().filter(|named| named.0 == role);
            for (at, &(_, name, order)) in names.enumerate() {
                add(first_is_published(at), &|path| {
                    single(format!("{layer}{path}{name}"), order, shape)
                });
            }
        }
    }
    all
}

fn routed(block: &str, form: Experts, role: Role, shape: &[usize]) -> Mapping {
    let is_down = role == Role::Down;
    match form {
        Experts::Apart(names) => {
            let modules = (0..shape[0]).map(|expert| format!("{block}experts.{expert}."));
            apart(&Vec::from_iter(modules), &names, is_down, shape)
        }
        Experts::Stacks(names, order) => {
            let order =
                if is_down && order == Order::Alternating { Order::Transposed } else { order };
            single(format!("{block}{}", names[usize::from(is_down)]), order, shape)
        }
    }
}

/// For a matrix that each of some modules has, whole or in halves.
fn apart(modules: &[String], mlp: &Mlp, is_down: bool, shape: &[usize]) -> Mapping {
    let names = if is_down { std::slice::from_ref(&mlp.down) } else { mlp.first };
    let mut keys = Vec::new();
    for module in modules {
        keys.extend(names.iter().map(|name| format!("{module}{name}.weight")));
    }
    let mut stored_shape = shape[shape.len() - 2..].to_vec();
    stored_shape[0] /= names.len();
    Mapping { keys, stored_shape, ..Mapping::same(String::new(), shape) }
}

fn single(key: String, order: Order, shape: &[usize]) -> Mapping {
    let mut mapping = Mapping::same(key, shape);
    mapping.alternates = order == Order::Alternating;
    match order {
        Order::Transposed | Order::Alternating if shape.len() == 3 => {
            mapping.axes.swap(1, 2);
            mapping.stored_shape.swap(1, 2);
        }
        Order::Row => mapping.stored_shape.insert(0, 1),
        _ => {}
    }
    mapping
}

/// What comes before the number of a layer, in the keys of one model or another.
pub(super) const ROOTS: [&str; 6] = [
    "model.layers.",
    "model.language_model.layers.",
    "language_model.model.layers.",
    "language_model.layers.",
    "backbone.layers.",
    "layers.",
];

/// The layer of a key, and the rest of that key.
pub(super) fn in_layer<'a>(key: &'a str, root: &str) -> Option<(usize, &'a str)> {
    let (layer, rest) = key.strip_prefix(root)?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}
