//! Finds, among many boxes, those that intersect a given one.

use std::ops::Range;

use super::rect::Rect;
use crate::Result;
use crate::error::ensure;

/// So few boxes are searched one by one.
const LEAF: usize = 8;

/// How many overlapping pairs the boxes of one tensor may have, for each box and besides.
/// Two rival cuts of a tensor into 1,024 rows and 1,024 columns stay below it.
const MAX_OVERLAPS: [usize; 2] = [64, 1 << 21];

/// Boxes that are not empty, each with a value, in a tree of bounding boxes.
#[derive(Debug)]
pub(crate) struct RectTree<T> {
    items: Vec<(Rect, T)>,
    /// Node i halves its items between nodes 2i + 1 and 2i + 2. A tree of one leaf has no nodes.
    node_bounds: Vec<Option<Rect>>,
}

impl<T> RectTree<T> {
    pub fn new(items: Vec<(Rect, T)>) -> Self {
        let mut index = Self { items, node_bounds: Vec::new() };
        index.build(0, 0..index.items.len());
        index
    }

    fn build(&mut self, node: usize, range: Range<usize>) {
        let items = &mut self.items[range.clone()];
        if items.len() <= LEAF {
            return;
        }
        let bounds =
            items[1..].iter().fold(items[0].0.clone(), |bounds, (rect, _)| bounds.union(rect));
        // The axis that is cut most finely separates the boxes best.
        let fineness = |axis: usize| {
            let total: f64 = items.iter().map(|(rect, _)| rect.shape[axis] as f64).sum();
            bounds.shape[axis] as f64 / total
        };
        let axis = (0..bounds.axes()).max_by(|&a, &b| fineness(a).total_cmp(&fineness(b)));
        let half = items.len() / 2;
        if let Some(axis) = axis {
            items.select_nth_unstable_by_key(half, |(rect, _)| rect.offset[axis]);
        }
        self.node_bounds.resize(self.node_bounds.len().max(node + 1), None);
        self.node_bounds[node] = Some(bounds);
        self.build(2 * node + 1, range.start..range.start + half);
        self.build(2 * node + 2, range.start + half..range.end);
    }

    /// In no particular order.
    #[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
    pub fn items(&self) -> &[(Rect, T)] {
        &self.items
    }

    /// Visits each box that intersects `rect`.
    pub fn intersecting<'a>(&'a self, rect: &Rect, mut visit: impl FnMut(&'a Rect, &'a T)) {
        self.search(0, 0..self.items.len(), rect, &mut visit);
    }

    fn search<'a>(
        &'a self,
        node: usize,
        range: Range<usize>,
        rect: &Rect,
        visit: &mut impl FnMut(&'a Rect, &'a T),
    ) {
        if range.len() <= LEAF {
            let found = self.items[range].iter().filter(|(item, _)| item.intersects(rect));
            found.for_each(|(item, value)| visit(item, value));
        } else if self.node_bounds[node].as_ref().is_some_and(|bounds| bounds.intersects(rect)) {
            let middle = range.start + range.len() / 2;
            self.search(2 * node + 1, range.start..middle, rect, visit);
            self.search(2 * node + 2, middle..range.end, rect, visit);
        }
    }

    /// A box within `rect` that no item intersects, if there is one. The items are disjoint.
    pub fn gap(&self, rect: &Rect) -> Option<Rect> {
        let covered = |rect: &Rect| {
            let mut covered = 0;
            self.intersecting(rect, |item, _| covered += item.intersect(rect).len());
            covered
        };
        let mut rect = rect.clone();
        if covered(&rect) == rect.len() {
            return None;
        }
        loop {
            let mut inside = Vec::new();
            self.intersecting(&rect, |item, _| inside.push(item));
            let Some(item) = inside.get(inside.len() / 2) else { return Some(rect) };
            let mut rest = Vec::new();
            rect.subtract(item, &mut rest);
            rect = rest.into_iter().find(|part| covered(part) < part.len())?;
        }
    }
}

/// Boxes without their overlaps.
pub(crate) struct Disjoint {
    /// Each element of any box lies in one cell, which is part of the first box that has it.
    pub cells: Vec<(Rect, usize)>,
    /// The pairs of boxes that intersect, the earlier one first.
    pub overlaps: Vec<[usize; 2]>,
    /// The work that was needed beyond what the number of boxes allows for.
    #[cfg_attr(not(feature = "checkpoint"), allow(dead_code))]
    pub excess: usize,
}

/// The boxes are distinct and not empty.
pub(crate) fn disjoint(rects: &[&Rect]) -> Result<Disjoint> {
    if let [only] = *rects {
        return Ok(Disjoint { cells: vec![(only.clone(), 0)], overlaps: Vec::new(), excess: 0 });
    }
    let index = RectTree::new(rects.iter().map(|&rect| rect.clone()).zip(0..).collect());
    let mut cells = Vec::with_capacity(rects.len());
    let mut overlaps = Vec::new();
    let mut work = 0;
    let allowed = MAX_OVERLAPS[0] * rects.len();
    for (later, &rect) in rects.iter().enumerate() {
        let first = overlaps.len();
        index.intersecting(rect, |_, &earlier| {
            overlaps.extend((earlier < later).then_some([earlier, later]));
        });
        if overlaps.len() == first {
            cells.push((rect.clone(), later));
            continue;
        }
        // In order of place, so that what is left stays a few boxes.
        overlaps[first..].sort_unstable_by_key(|&[earlier, _]| rects[earlier]);
        let mut left = vec![rect.clone()];
        for &[earlier, _] in &overlaps[first..] {
            work += left.len().max(1);
            ensure!(
                work <= allowed + MAX_OVERLAPS[1],
                "its {} pieces overlap in too many ways",
                rects.len()
            );
            for part in std::mem::take(&mut left) {
                part.subtract(rects[earlier], &mut left);
            }
        }
        cells.extend(left.into_iter().map(|cell| (cell, later)));
    }
    Ok(Disjoint { cells, overlaps, excess: work.saturating_sub(allowed) })
}
