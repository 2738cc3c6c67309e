//! The names of optimizer state that no statement may use.

use super::fault::{Checked, require};

/// The entries that no statement can name. A name that ends in `.w_0` may be a weight's.
const RESERVED: [&str; 4] = [".moment1_0", ".moment2_0", ".beta1_pow_acc_0", ".beta2_pow_acc_0"];

pub(super) fn refuse_reserved(name: &str) -> Checked<()> {
    let parameter = RESERVED.iter().find_map(|suffix| name.strip_suffix(suffix));
    parameter.map_or(Ok(()), |parameter| refuse_entry_if(true, name, parameter))
}

pub(super) fn refuse_entry_if(is_entry: bool, name: &str, parameter: &str) -> Checked<()> {
    require!(
        !is_entry,
        Undefined,
        "{name:?} is an optimizer entry: name {parameter:?}, and its entries follow"
    );
    Ok(())
}
