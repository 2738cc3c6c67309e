//! Tells a user what a layout made of the tensors.

use std::collections::BTreeSet;

use super::assignment::ParamPlacement;
use super::conventions::Experts;
use super::params::TensorRole;
use super::settings::Layout;
use crate::shard::Sharding;

pub(super) struct Summary<'a> {
    layout: &'a Layout,
    transposed: bool,
    pub layers: usize,
    /// The numbers of experts that layers have.
    experts: BTreeSet<usize>,
    per_expert: usize,
    stacked: usize,
    cut: usize,
    whole: usize,
    state: usize,
    scales: usize,
    uncut_scales: usize,
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl<'a> Summary<'a> {
    pub fn new(layout: &'a Layout, transposed: bool) -> Self {
        Self {
            layout,
            transposed,
            layers: 0,
            experts: BTreeSet::new(),
            per_expert: 0,
            stacked: 0,
            cut: 0,
            whole: 0,
            state: 0,
            scales: 0,
            uncut_scales: 0,
        }
    }

    pub fn parameter(&mut self, kind: Experts, experts: usize, place: &ParamPlacement) {
        let is_expert = !matches!(kind, Experts::None);
        if is_expert {
            self.experts.insert(experts);
            let is_stacked = matches!(kind, Experts::Stacked { .. } | Experts::Joined { .. });
            *(if is_stacked { &mut self.stacked } else { &mut self.per_expert }) += 1;
        }
        if !is_expert || self.layout.ep == 1 {
            *(if place.cut.is_some() { &mut self.cut } else { &mut self.whole }) += 1;
        }
    }

    /// `lags` says that the tensor stays whole although its parameter is cut.
    pub fn tensor(&mut self, role: TensorRole, lags: bool) {
        self.state += usize::from(matches!(role, TensorRole::State | TensorRole::Counter));
        self.scales += usize::from(role == TensorRole::Scales);
        self.uncut_scales += usize::from(role == TensorRole::Scales && lags);
    }

    pub fn notes(&self) -> Vec<String> {
        let Layout { tp, sharding, .. } = *self.layout;
        let tensors = |number| count(number, "tensor");
        let mut notes = vec![self.about_experts()];
        notes.extend(self.about_stages());
        if tp > 1 {
            let order = if self.transposed { "[in, out]" } else { "[out, in]" };
            notes.push(format!(
                "cut {} among {tp} tensor-parallel ranks, taking linear weights as {order}",
                tensors(self.cut)
            ));
        }
        notes.push(format!("kept {} whole", tensors(self.whole)));
        if self.scales > 0 {
            notes.push(format!("placed {} of FP8 scales with the codes", tensors(self.scales)));
        }
        if self.uncut_scales > 0 {
            let uncut = tensors(self.uncut_scales);
            notes
                .push(format!("did not cut {uncut} of FP8 scales: the size of a block is unknown"));
        }
        let how = match sharding {
            Sharding::None => "not sharded",
            Sharding::V1(_) => "sharded by v1",
            Sharding::V2(_) => "sharded by v2",
        };
        if self.state > 0 {
            let state = tensors(self.state);
            notes.push(format!("placed {state} of optimizer state with the parameters, {how}"));
        } else if sharding != Sharding::None {
            notes.push("found no optimizer state to shard".to_owned());
        }
        notes
    }

    fn about_experts(&self) -> String {
        let Layout { ep, ref table, .. } = *self.layout;
        let (Some(&least), Some(&most)) = (self.experts.first(), self.experts.last()) else {
            return "found no experts: no key has one of the usual names".to_owned();
        };
        let kinds = [(self.per_expert, "per-expert tensor"), (self.stacked, "stacked tensor")];
        let kinds =
            kinds.iter().filter(|kind| kind.0 > 0).map(|&(number, noun)| count(number, noun));
        let from = if least < most { format!("{least} to ") } else { String::new() };
        let kinds = Vec::from_iter(kinds).join(" and ");
        let experts = count(most, "expert");
        let found = format!("found {kinds} of {from}{experts}");
        if ep == 1 {
            return format!("{found}, and kept the experts together");
        }
        let block = most.div_ceil(ep).max(1);
        let (how, idle) = match table {
            Some(map) => {
                let idle = (0..ep).filter(|&rank| map.experts_of(rank).is_empty()).count();
                ("by the table".to_owned(), idle)
            }
            None if least < most => ("in blocks".to_owned(), ep - most.div_ceil(block)),
            None => (format!("in blocks of {block}"), ep - most.div_ceil(block)),
        };
        let idle =
            if idle > 0 { format!(", which leaves {idle} with none") } else { String::new() };
        format!("{found}, and dealt the experts to {ep} ranks {how}{idle}")
    }

    fn about_stages(&self) -> Option<String> {
        let Layout { pp, ref layers, .. } = *self.layout;
        let given = layers.iter().flatten().fold(0usize, |sum, &layers| sum.saturating_add(layers));
        let found = count(self.layers, "layer");
        Some(match self.layers {
            0 if pp > 1 => format!("found no numbered layers to put on the {pp} stages"),
            layers if layers < given => format!("found {found}, but the stages have {given}"),
            _ if pp > 1 => format!("put {found} on {pp} stages"),
            _ => return None,
        })
    }
}
