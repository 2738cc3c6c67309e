//! The optimizer's ops, and its state under every placement.

mod arguments;
mod borrowed;
mod costs;
mod model;
mod ops;
mod sharded;
mod sync;
mod torch;

pub fn register(suite: &mut crate::common::Suite) {
    arguments::register(suite);
    borrowed::register(suite);
    costs::register(suite);
    ops::register(suite);
    sharded::register(suite);
    sync::register(suite);
    torch::register(suite);
}
