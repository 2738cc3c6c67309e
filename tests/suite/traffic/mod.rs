//! What the simulator counts: the costs of the kernels, and the calls that would stall a stream.
//! `FUSED_MOE_TEST_VERBOSE=1` prints the figures.

mod bulk;
mod internal;
mod long_lists;
mod shapes;
mod small;

use crate::common::{Suite, setting};

pub fn register(suite: &mut Suite) {
    bulk::register(suite);
    internal::register(suite);
    long_lists::register(suite);
    shapes::register(suite);
    small::register(suite);
}

fn is_verbose() -> bool {
    setting("FUSED_MOE_TEST_VERBOSE").is_some()
}
