//! Loops whose counts are constants, so that a kernel's vectors stay in registers.

/// Runs a block for each number below a constant of at most 16. Below the highest level of
/// optimisation, loops this long are not unrolled, and their vectors would live in memory.
macro_rules! unroll {
    ($i:ident < $count:expr => $body:block) => {
        unroll!(@ $i $count, $body 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $i:ident $count:expr, $body:block $($number:literal)*) => {{
        $(#[allow(unconditional_panic, reason = "it also sees the blocks that are left out")]
        if const { $number < $count } {
            let $i: usize = $number;
            $body
        })*
    }};
}
pub(crate) use unroll;

/// Runs a block for each `$most` of some rows, with their number as a constant. For the rest it is the
/// first of `$fewer` that covers them.
macro_rules! by_rows {
    ($row:ident, $ROWS:ident in $rows:expr, [$($fewer:literal)*] $most:literal => $body:block) => {
        for $row in (0..$rows).step_by($most) {
            $(if $rows - $row <= $fewer {
                const $ROWS: usize = $fewer;
                $body
            } else)* {
                const $ROWS: usize = $most;
                $body
            }
        }
    };
}
pub(crate) use by_rows;
