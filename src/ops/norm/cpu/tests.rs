use super::*;

/// Each element alone is in the nearest bins, so it takes the other way than it does among many.
#[test]
fn a_batch_sums_as_its_elements_do_alone() {
    let mut rng = fastrand::Rng::with_seed(1);
    for exponents in [120..124, 100..128, 0..20, 0..256, 230..256] {
        let draw = |_| match rng.u8(..16) {
            0 => rng.u32(..2) << 31,
            _ => rng.u32(exponents.clone()) << 23 | rng.u32(..) & 0x807F_FFFF,
        };
        let x = Vec::from_iter((0..3 * BATCH + 7).map(draw));
        let mut together = [0; BINS];
        let mut alone = [0; BINS];
        x.chunks(BATCH).for_each(|batch| add_batch(&mut together, batch));
        x.chunks(1).for_each(|element| add_batch(&mut alone, element));
        assert_eq!(together, alone, "with the exponents {exponents:?}");
    }
}
