//! The names of PyTorch's files.

pub(super) const INDEX: &str = ".metadata";

pub(super) fn digits(text: &str) -> Option<usize> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// The rank in the name of a data file.
pub(super) fn data_rank(name: &str) -> Option<usize> {
    let (rank, number) = name.strip_prefix("__")?.strip_suffix(".distcp")?.split_once('_')?;
    digits(number).and(digits(rank))
}

/// Whether it is the index of one rank, as a save without collectives writes it.
pub(super) fn is_rank_index(name: &str) -> bool {
    name.strip_prefix("__").and_then(|name| digits(name.strip_suffix(INDEX)?)).is_some()
}
