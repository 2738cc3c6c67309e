//! Pieces of tensors, and the experts' ranks.

use fastrand::Rng;
use fused_moe::shard::{ExpertMap, Piece, ShardedWeight};
use fused_moe::{Context, DType, ErrorKind, Matrix, View, bf16};

use crate::common::{Outcome, expect_error, tests};

fn runs_are_the_elements_of_the_piece() -> Outcome {
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let global: Vec<usize> = (0..rng.usize(..5)).map(|_| rng.usize(..6)).collect();
        let shape: Vec<usize> =
            global.iter().map(|&len| if rng.bool() { len } else { rng.usize(..=len) }).collect();
        let offset: Vec<usize> =
            global.iter().zip(&shape).map(|(len, cut)| rng.usize(..=len - cut)).collect();
        let mut wanted = vec![0];
        for axis in 0..global.len() {
            let along = |base: usize| {
                (0..shape[axis]).map(|i| base * global[axis] + offset[axis] + i).collect::<Vec<_>>()
            };
            wanted = wanted.into_iter().flat_map(along).collect();
        }
        let mut piece = Piece::new(global, offset, shape)?;
        if rng.bool() {
            let start = rng.usize(..=wanted.len());
            let range = start..rng.usize(start..=wanted.len());
            wanted = wanted[range.clone()].to_vec();
            piece = piece.flattened(range)?;
        }
        let runs: Vec<_> = piece.runs().collect();
        assert_eq!(runs.iter().cloned().flatten().collect::<Vec<_>>(), wanted, "{piece:?}");
        assert!(
            runs.windows(2).all(|pair| pair[0].end < pair[1].start),
            "{piece:?} has runs that touch"
        );
        assert_eq!((piece.len(), piece.is_empty()), (wanted.len(), wanted.is_empty()));
    }
    Ok(())
}

fn pieces_lie_inside_their_tensors() -> Outcome {
    let refused = |piece, text| expect_error::<Piece>(piece, ErrorKind::Argument, &[text]);
    refused(
        Piece::new([4, 6], [2, 0], [3, 6]),
        "[3, 6] at [2, 0] is not inside a tensor of shape [4, 6]",
    )?;
    refused(Piece::new([4, 6], [0], [4, 6]), "not inside")?;
    refused(Piece::new([4], [usize::MAX], [2]), "not inside")?;
    refused(Piece::whole([0, usize::MAX, 2]), "too many elements")?;
    refused(Piece::whole([2, 4])?.flattened(3..9), "3..9 is not a range within the 8 elements")
}

fn data_has_the_shape_of_its_piece(ctx: &Context) -> Outcome {
    let piece = Piece::new([8, 4, 6], [2, 0, 0], [2, 4, 6])?;
    let describe = |piece: &Piece, shape| {
        let data = Matrix::<bf16>::zeros(ctx, shape)?;
        ShardedWeight::new("w", piece.clone(), &data).map(|weight| weight.data().dtype())
    };
    for shape in [[8, 6], [2, 24], [1, 48], [48, 1]] {
        assert_eq!(describe(&piece, shape)?, DType::BF16);
    }
    // The right number of elements is not enough: this one is transposed.
    expect_error(
        describe(&piece, [12, 4]),
        ErrorKind::Argument,
        &["\"w\"", "[2, 4, 6]", "[12, 4]"],
    )?;
    describe(&Piece::whole([])?, [1, 1])?;
    describe(&Piece::new([8, 6], [8, 0], [0, 6])?, [0, 0])?;
    let flat = piece.flattened(5..11)?;
    expect_error(describe(&flat, [8, 6]), ErrorKind::Argument, &["[6]", "[8, 6]"])?;

    let mut matrix = Matrix::<i64>::zeros(ctx, [6, 1])?;
    let values = [1i64, 2, 3, 4, 5, 6];
    let mut weight = ShardedWeight::new_mut("step", flat.clone(), &mut matrix)?;
    assert_eq!((weight.key(), weight.piece()), ("step", &flat));
    ctx.copy(View::new(&values, [6, 1])?.erase(), weight.data_mut())?;
    assert_eq!(matrix.to_vec(ctx)?, values);
    Ok(())
}

fn experts_are_dealt_to_ranks() -> Outcome {
    assert_eq!(ExpertMap::blocks(10, 4)?.table(), [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]);
    assert_eq!(ExpertMap::blocks(5, 4)?.experts_of(3), [0; 0]);
    let map = ExpertMap::new([2, 0, 2, 0], 3)?;
    assert_eq!([0, 1, 2].map(|rank| map.experts_of(rank)), [&[1, 3][..], &[], &[0, 2]]);
    expect_error(
        ExpertMap::new([0, 3], 3),
        ErrorKind::Argument,
        &["expert 1 is on rank 3", "3 ranks"],
    )?;
    expect_error(ExpertMap::blocks(8, 0), ErrorKind::Argument, &["ranks, not 0"])?;
    expect_error(ExpertMap::blocks(usize::MAX, 1), ErrorKind::Argument, &["4096 experts"])
}

tests! {
    no_device: runs_are_the_elements_of_the_piece, pieces_lie_inside_their_tensors, experts_are_dealt_to_ranks;
    every_device: data_has_the_shape_of_its_piece;
}
