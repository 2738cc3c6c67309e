//! Meshes, placements and the partitions of optimizer state.

use std::collections::HashMap;
use std::ops::Range;

use fastrand::Rng;
use fused_moe::DType::{BF16, F32};
use fused_moe::ErrorKind::Argument;
use fused_moe::shard::Placement::{self, Fused, Partial, Replicate, Shard};
use fused_moe::shard::Reduction::{self, Max, Sum};
use fused_moe::shard::{DimMap, ExpertMap, Mesh, Partition, ShardingV1, ShardingV2, Share};

use crate::common::property::{for_seeds, pick};
use crate::common::{Outcome, expect_error, tests};
use crate::layout_model::{elements, positions, v1_owners, v2_owners};

tests! {
    no_device: cuts_round_up, ranks_have_any_numbers, wrong_meshes_and_placements_are_refused,
        any_mesh_matches_plain_loops, dim_maps_convert_both_ways, wrong_dim_maps_are_refused,
        partitions_of_known_sizes, any_partition_matches_plain_loops, tables_cut_stacks;
}

fn line(shape: &[usize]) -> Outcome<Mesh> {
    Ok(Mesh::new(shape.iter().enumerate().map(|(axis, &len)| (format!("axis{axis}"), len)))?)
}

fn cuts_round_up() -> Outcome {
    for (len, mesh, lens) in
        [(10, &[4][..], [3, 3, 3, 1]), (5, &[4], [2, 2, 1, 0]), (23, &[2, 2], [6, 6, 6, 5])]
    {
        let placements = vec![Shard(0); mesh.len()];
        let mut start = 0;
        for (rank, own) in lens.into_iter().enumerate() {
            let share = line(mesh)?.share(&[len], &placements, rank)?.unwrap();
            assert_eq!(elements(&share), Vec::from_iter(start..start + own));
            start += own;
        }
    }
    let share = line(&[2])?.share(&[12], &[Fused { axis: 0, parts: vec![4, 1, 1] }], 1)?.unwrap();
    assert_eq!(share.ranges(0), [4..8, 9..10, 11..12]);
    Ok(())
}

fn ranks_have_any_numbers() -> Outcome {
    let mesh = Mesh::new([("dp", 2), ("tp", 3)])?.with_rank_ids([10, 9, 4, 7, 100, 0])?;
    assert_eq!((mesh.axis("tp"), mesh.axis("pp")), (Some(1), None));
    assert_eq!(mesh.coordinates(100), Some(vec![1, 1]));
    assert_eq!(mesh.group(100, 0), Some(vec![9, 100]));
    assert_eq!(mesh.group(100, 1), Some(vec![7, 100, 0]));
    assert_eq!((mesh.group(1, 0), mesh.group(0, 2)), (None, None));
    assert_eq!(mesh.share(&[4], &[Shard(0)], 1)?, None);
    assert_eq!(mesh.share(&[], &[], 4)?, Some(Share::whole([])?));
    Ok(())
}

fn wrong_meshes_and_placements_are_refused() -> Outcome {
    expect_error(Mesh::new([("a", 2), ("a", 2)]), Argument, &["named \"a\""])?;
    expect_error(Mesh::new([("a", 2), ("b", 0)]), Argument, &["not 2 x 0"])?;
    expect_error(Mesh::new([("a", usize::MAX), ("b", 2)]), Argument, &["1 to 1048576 ranks"])?;
    expect_error(line(&[2])?.with_rank_ids([3, 3]), Argument, &["rank 3", "twice"])?;
    expect_error(line(&[2])?.with_rank_ids([3]), Argument, &["2 ranks, not 1"])?;
    let fused = |parts: &[usize]| Fused { axis: 0, parts: parts.to_vec() };
    for (placements, text) in [
        (vec![Replicate; 3], "3 placements"),
        (vec![Shard(1)], "no axis 1"),
        (vec![Partial(Sum), Partial(Max)], "both Sum and Max"),
        (vec![fused(&[3, 1])], "proportions [3, 1]"),
        (vec![fused(&[])], "proportions []"),
        (vec![fused(&[usize::MAX, 3])], "proportions"),
        (vec![Shard(0), fused(&[1, 1])], "cannot follow Shard(0)"),
        (vec![fused(&[1, 2]), fused(&[1, 1])], "cannot follow"),
    ] {
        for rank in [0, 3, 9] {
            expect_error(line(&[2, 2])?.share(&[6], &placements, rank), Argument, &[text])?;
        }
    }
    Ok(())
}

/// A mesh of `ranks` in any order, and placements for a tensor of this shape.
pub fn random_placements(
    rng: &mut Rng,
    ranks: usize,
    shape: &[usize],
    partial: Option<Reduction>,
) -> Outcome<(Mesh, Vec<Placement>)> {
    let mut lens = Vec::new();
    let mut left = ranks;
    let mut placements = Vec::new();
    for _ in 0..rng.usize(..3) {
        lens.push(pick(rng, &Vec::from_iter((1..=left).filter(|len| left.is_multiple_of(*len)))));
        left /= lens[lens.len() - 1];
    }
    lens.push(left);
    for _ in 0..lens.len() - usize::from(rng.usize(..5) == 0) {
        let mut choices = Vec::from_iter([Replicate].into_iter().chain(partial.map(Partial)));
        for (axis, len) in shape.iter().enumerate() {
            choices.push(Shard(axis));
            if len % 3 == 0 && !placements.contains(&Shard(axis)) {
                choices.push(Fused { axis, parts: vec![2, 1] });
            }
        }
        placements.push(pick(rng, &choices));
    }
    let mut ids = Vec::from_iter(0..ranks);
    rng.shuffle(&mut ids);
    Ok((line(&lens)?.with_rank_ids(ids)?, placements))
}

/// The index of a rank's term, and the number of terms.
pub fn term(mesh: &Mesh, placements: &[Placement], rank: usize) -> (usize, usize) {
    let at = mesh.coordinates(rank).unwrap();
    let partial = (0..placements.len()).filter(|&axis| matches!(placements[axis], Partial(_)));
    let lens = mesh.shape();
    partial.fold((0, 1), |(index, count), axis| (index * lens[axis] + at[axis], count * lens[axis]))
}

fn any_mesh_matches_plain_loops() -> Outcome {
    for_seeds(2000, |rng| {
        let shape = Vec::from_iter((0..rng.usize(..4)).map(|_| rng.usize(..10)));
        let ranks = pick(rng, &[1, 4, 6, 12, 18]);
        let (mesh, placements) = random_placements(rng, ranks, &shape, Some(Sum))?;
        let mut copies = HashMap::new();
        assert_eq!(mesh.ranks(), mesh.shape().iter().product::<usize>());
        for (mut position, &rank) in mesh.rank_ids().iter().enumerate() {
            let mut at = vec![0; mesh.shape().len()];
            for (axis, len) in mesh.shape().iter().enumerate().rev() {
                at[axis] = position % len;
                position /= len;
            }
            assert_eq!(mesh.coordinates(rank).as_ref(), Some(&at));
            // For each axis, the indices of each of its parts.
            let mut held = Vec::from_iter(shape.iter().map(|&len| vec![Vec::from_iter(0..len)]));
            for (mesh_axis, placement) in placements.iter().enumerate() {
                let (&Shard(axis) | &Fused { axis, .. }) = placement else { continue };
                let all = held[axis].concat();
                if *placement == Shard(axis) {
                    held[axis] = vec![all];
                } else if held[axis].len() == 1 {
                    let (first, second) = all.split_at(all.len() / 3 * 2);
                    held[axis] = vec![first.to_vec(), second.to_vec()];
                }
                for part in &mut held[axis] {
                    let run = part.len().div_ceil(mesh.shape()[mesh_axis]);
                    *part = part.iter().copied().skip(at[mesh_axis] * run).take(run).collect();
                }
            }
            let share = mesh.share(&shape, &placements, rank)?.unwrap();
            let indices = Vec::from_iter(held.iter().map(|parts| parts.concat()));
            assert_eq!(elements(&share), positions(&shape, &indices), "{mesh:?} {placements:?}");
            let (index, count) = term(&mesh, &placements, rank);
            match placements.contains(&Partial(Sum)) {
                true => assert_eq!(share, share.clone().partial(Sum, index, count)?),
                false => assert_eq!(share.reduction(), None),
            }
            elements(&share)
                .into_iter()
                .for_each(|at| *copies.entry((index, at)).or_insert(0) += 1);
        }
        let copied = |axis: &usize| placements.get(*axis).is_none_or(|own| *own == Replicate);
        let replicas: usize =
            (0..mesh.shape().len()).filter(copied).map(|axis| mesh.shape()[axis]).product();
        let terms = term(&mesh, &placements, 0).1;
        assert_eq!(copies.len(), terms * shape.iter().product::<usize>());
        assert!(copies.into_values().all(|copies: usize| copies == replicas));

        if !placements.iter().any(|placement| matches!(placement, Fused { .. })) {
            let map = DimMap::from_placements(&placements, shape.len())?;
            assert_eq!(map.placements(placements.len())?, placements);
        }
        Ok(())
    })
}

fn dim_maps_convert_both_ways() -> Outcome {
    let map = DimMap::from_placements(&[Partial(Sum), Shard(1)], 3)?;
    assert_eq!(map.dim_map()?, [-1, 1, -1]);
    assert_eq!(map.partial_status(), &[(0, Sum)].into());
    assert_eq!(map, DimMap::new(&[-1, 1, -1], [(0, Sum)])?);
    assert_eq!(map.placements(3)?, [Partial(Sum), Shard(1), Replicate]);
    let twice = DimMap::from_placements(&[Shard(1), Replicate, Shard(1)], 2)?;
    assert_eq!(twice.mesh_axes(), [vec![], vec![0, 2]]);
    expect_error(twice.dim_map(), Argument, &["[0, 2]", "only one"])
}

fn wrong_dim_maps_are_refused() -> Outcome {
    expect_error(DimMap::new(&[0, 0], []), Argument, &["mesh axis 0", "twice"])?;
    expect_error(DimMap::new(&[1], [(1, Sum)]), Argument, &["both sharded and partial"])?;
    expect_error(DimMap::new(&[], [(1, Sum), (1, Max)]), Argument, &["twice"])?;
    expect_error(DimMap::new(&[-2], []), Argument, &["[-2]"])?;
    expect_error(DimMap::new(&[2], [])?.placements(2), Argument, &["no axis 2"])?;
    expect_error(DimMap::new(&[], [])?.placements(usize::MAX), Argument, &["at most 16"])?;
    let backwards = DimMap::ordered([vec![1, 0]], [])?;
    expect_error(backwards.placements(2), Argument, &["[1, 0]", "cannot express"])?;
    expect_error(DimMap::from_placements(&[Shard(2)], 2), Argument, &["no axis 2"])?;
    let fused = Fused { axis: 0, parts: vec![1, 1] };
    expect_error(DimMap::from_placements(&[fused], 2), Argument, &["fused"])
}

fn ranges(partition: &Partition, parameters: usize, rank: usize) -> Vec<Option<Range<usize>>> {
    (0..parameters).map(|parameter| partition.range(parameter, rank)).collect()
}

fn partitions_of_known_sizes() -> Outcome {
    let owners = |options: ShardingV1, sizes: &[usize]| -> Outcome<Vec<usize>> {
        let partition = options.partition(sizes, 2)?;
        Ok((0..sizes.len()).flat_map(|parameter| partition.holders(parameter)).collect())
    };
    let v1 = ShardingV1::default();
    assert_eq!(owners(v1, &[10, 7, 5, 4, 2])?, [0, 1, 1, 0, 1]);
    assert_eq!(owners(v1, &[2, 3, 9])?, [1, 1, 0]);
    assert_eq!(owners(v1.sort(false), &[2, 3, 9])?, [0, 1, 0]);

    let v2 = ShardingV2::default();
    let flat = v2.alignment_bytes(16).partition(&[(5, F32), (20, F32), (3, F32)], 2)?;
    assert_eq!(ranges(&flat, 4, 0), [Some(0..5), Some(0..12), None, None]);
    assert_eq!(ranges(&flat, 4, 1), [None, Some(12..20), Some(0..3), None]);
    assert_eq!((flat.buckets(), flat.position(2)), (&[40][..], Some((0, 32))));
    // Ranks 2 and 3 hold only padding.
    let padded = v2.partition(&[(130, BF16)], 4)?;
    assert_eq!((padded.buckets(), padded.holders(0)), (&[512][..], 0..2));

    expect_error(v1.partition(&[1], 0), Argument, &["not 0"])?;
    expect_error(v2.partition(&[(usize::MAX, F32)], 2), Argument, &["too many"])
}

fn any_partition_matches_plain_loops() -> Outcome {
    for_seeds(2000, |rng| {
        let size = |_| (rng.usize(..40) * rng.usize(..3), pick(rng, &[BF16, F32]));
        let parameters = Vec::from_iter((0..8).map(size));
        let sizes = Vec::from_iter(parameters.iter().map(|parameter| parameter.0));
        let ranks = rng.usize(1..13);
        let sort = rng.bool();
        let bytes = [rng.usize(..900), rng.usize(..40)];
        let whole = ShardingV1::default().sort(sort).partition(&sizes, ranks)?;
        let v2 = ShardingV2::default().bucket_bytes(bytes[0]).alignment_bytes(bytes[1]);
        let flat = v2.partition(&parameters, ranks)?;
        let v1 = v1_owners(&sizes, ranks, sort);
        let v2 = v2_owners(&parameters, ranks, bytes);
        for (at, &len) in sizes.iter().enumerate() {
            assert!(!flat.holders(at).is_empty() && flat.holders(at).end <= ranks);
            for rank in 0..=ranks {
                assert_eq!(whole.range(at, rank), (v1[at] == rank).then_some(0..len));
                let own = Vec::from_iter((0..len).filter(|&element| v2[at][element] == rank));
                assert_eq!(Vec::from_iter(flat.range(at, rank).unwrap_or(0..0)), own);
                assert!(len == 0 || flat.holders(at).contains(&rank) != own.is_empty());
            }
        }
        Ok(())
    })
}

fn tables_cut_stacks() -> Outcome {
    let map = ExpertMap::new([2, 0, 0, 2, 0], 3)?;
    assert_eq!(map.share(&[5, 4], 0)?.ranges(0), [1..3, 4..5]);
    assert_eq!(map.share(&[5, 4], 1)?.shape(), [0, 4]);
    expect_error(map.share(&[4, 5], 0), Argument, &["[4, 5]", "5 experts"])?;
    expect_error(map.share(&[5], 3), Argument, &["no rank 3"])
}
