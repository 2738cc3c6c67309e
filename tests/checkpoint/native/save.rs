//! What a save refuses, and what it writes.

use std::collections::BTreeMap;
use std::fs;

use fused_moe::ErrorKind::{Argument, Io, Mismatch};
use fused_moe::checkpoint::{Checkpoint, SaveOptions, save, save_async};
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::shard::{Piece, Reduction, Share, StateDict, Value};
use fused_moe::{Context, Matrix, View, bf16};

use super::job::{Job, MANIFEST, add, contents, file_with, read, saved};
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, expect_error, tests};

tests! {
    every_device: a_snapshot_is_not_changed_by_what_follows, replicas_that_differ_are_refused;
    cpu: refuses_states_that_do_not_fit_together, refuses_folders_that_ranks_do_not_share,
        writes_replicas_once_and_evenly, holders_share_a_large_replica,
        replaces_only_its_own_files, two_saves_cannot_share_a_folder,
        a_background_save_commits_without_being_waited_for, values_come_back_bit_for_bit,
        nested_dictionaries_join_their_keys, any_text_is_a_key, floats_are_reduced_in_f32;
}

/// Every rank must get the error, the folder must not appear, and the ranks must be able to go on.
fn expect_refused(
    ctx: &Context,
    ranks: usize,
    describe: impl for<'a> Fn(usize, &mut StateDict<'a>, View<'a, i32>) -> fused_moe::Result<()> + Sync,
    texts: &[&str],
) -> Outcome {
    let root = tempfile::tempdir()?;
    let folder = root.path().join("a/b");
    let options = SaveOptions::default();
    on_ranks(ctx, ranks, |ctx, comm| {
        let data = Matrix::from_slice(ctx, &[0, 1, 2, comm.rank() as i32 / 2], [4, 1])?;
        let mut state = StateDict::new();
        describe(comm.rank(), &mut state, data.view())?;
        expect_error(save(ctx, comm, &state, &folder, &options), Mismatch, texts)?;
        expect_error(save_async(ctx, comm, &state, &folder, &options), Mismatch, texts)?;
        assert!(!root.path().join("a").exists());
        let job = Job::new(comm, 1, 2);
        Ok(save(ctx, comm, &job.state()?, root.path().join("next"), &options)?)
    })?;
    Ok(())
}

fn replicas_that_differ_are_refused(ctx: &Context) -> Outcome {
    // As when experts are keyed by their local numbers.
    let texts = ["\"experts.0.w\"", "[0:4] on ranks 0 and 2 differ", "different keys"];
    expect_refused(
        ctx,
        3,
        |_, state, data| state.insert("experts.0.w", Piece::whole([4])?, data),
        &texts,
    )?;
    expect_refused(
        ctx,
        3,
        |rank, state, data| {
            state.insert("w", Piece::whole([4])?.flattened(rank..4)?, data.slice_rows(rank..)?)
        },
        &["\"w\"", "[2:4]", "differ"],
    )?;
    expect_refused(
        ctx,
        4,
        |rank, state, data| {
            state.insert("w", Share::whole([4])?.partial(Reduction::Sum, rank % 2, 2)?, data)
        },
        &["\"w\"", "ranks 0 and 2 differ"],
    )
}

fn refuses_states_that_do_not_fit_together(ctx: &Context) -> Outcome {
    let gap = ["\"w\"", "no rank holds [8:12] of [12]"];
    expect_refused(
        ctx,
        2,
        |rank, state, data| state.insert("w", Piece::new([12], [4 * rank], [4])?, data),
        &gap,
    )?;
    let shapes = ["rank 0 has i32 [4], but rank 1 has i32 [5]"];
    expect_refused(
        ctx,
        2,
        |rank, state, data| state.insert("w", Piece::new([4 + rank], [0], [4])?, data),
        &shapes,
    )?;
    expect_refused(
        ctx,
        2,
        |rank, state, data| match rank {
            0 => state.insert("w", Piece::whole([4])?, data),
            _ => state.insert("w", Piece::whole([4])?, data.reinterpret::<f32>()?),
        },
        &["rank 0 has i32 [4], but rank 1 has f32 [4]"],
    )?;
    let term = ["in partial 2, no rank holds"];
    expect_refused(
        ctx,
        2,
        |rank, state, data| {
            state.insert("w", Share::whole([4])?.partial(Reduction::Sum, rank, 3)?, data)
        },
        &term,
    )?;
    let values = ["\"step\" is Int(7) on rank 0, but Int(8) on rank 1"];
    expect_refused(ctx, 2, |rank, state, _| state.set_value("step", 7 + rank), &values)
}

fn refuses_folders_that_ranks_do_not_share(ctx: &Context) -> Outcome {
    let disks = [tempfile::tempdir()?, tempfile::tempdir()?];
    Job::save(disks[0].path(), 1, 2, 4)?;
    let before = contents(disks[0].path())?;
    on_ranks(ctx, 3, |ctx, comm| {
        let job = Job::new(comm, 2, 4);
        let folder = &disks[comm.rank() / 2];
        expect_error(
            save(ctx, comm, &job.state()?, folder, &SaveOptions::default()),
            Io,
            &["on rank 2", "must share"],
        )
    })?;
    assert_eq!([contents(disks[0].path())?, contents(disks[1].path())?], [before, BTreeMap::new()]);
    Ok(())
}

fn writes_replicas_once_and_evenly(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let zeros = [0u8; 6000];
    on_ranks(ctx, 3, |ctx, comm| {
        let mut state = StateDict::new();
        // Dealing these by count, or without regard to rank 0's own, would be uneven.
        let own = [("own", 4000)].into_iter().filter(|_| comm.rank() == 0);
        for (key, len) in
            [("a", 1000), ("b", 6000), ("c", 1000), ("d", 3000), ("e", 3000)].into_iter().chain(own)
        {
            state.insert(key, Piece::whole([len])?, View::new(&zeros[..len], [1, len])?)?;
        }
        Ok(save(ctx, comm, &state, &folder, &SaveOptions::default())?)
    })?;
    let checkpoint = Checkpoint::open(&folder)?;
    let mut loads = [0; 3];
    checkpoint
        .tensors()
        .flat_map(|tensor| tensor.pieces())
        .for_each(|info| loads[info.rank.unwrap()] += info.piece.len());
    assert_eq!(loads, [6000; 3]);
    let files =
        contents(folder.path())?.into_iter().filter(|(name, _)| name.as_os_str() != MANIFEST);
    assert!(files.map(|(_, bytes)| bytes.len()).sum::<usize>() < 19_000);
    Ok(())
}

fn holders_share_a_large_replica(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let zeros = vec![0u8; 65 << 20];
    on_ranks(ctx, 2, |ctx, comm| {
        let mut state = StateDict::new();
        state.insert("w", Piece::whole([65, 1 << 20])?, View::new(&zeros, [65, 1 << 20])?)?;
        Ok(save(ctx, comm, &state, &folder, &SaveOptions::default())?)
    })?;
    let checkpoint = Checkpoint::open(&folder)?;
    assert!(checkpoint.tensor("w")?.pieces().iter().map(|info| info.rank).eq([Some(0), Some(1)]));
    Ok(())
}

fn replaces_only_its_own_files(_: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let others =
        ["notes.txt", "model.safetensors", "save-me.safetensors", "save-0123456789ABCDEF-x"];
    others.iter().try_for_each(|name| fs::write(folder.path().join(name), name))?;
    fs::write(
        folder.path().join("save-0123456789abcdef-rank-00000-0.safetensors"),
        "left by a crash",
    )?;
    Job::save(folder.path(), 1, 11, 4)?;
    Job::save(folder.path(), 2, 2, 4)?;
    assert_eq!(Job::step_in(folder.path())?, 2);
    let mut files = contents(folder.path())?;
    assert!(
        others
            .iter()
            .all(|name| files.remove(std::path::Path::new(name)).unwrap() == name.as_bytes())
    );
    assert_eq!(
        files.len(),
        4,
        "the manifest, two ranks' files and the attachment: {:?}",
        files.keys()
    );
    Ok(())
}

fn two_saves_cannot_share_a_folder(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let comm = &mut ThreadComm::solo();
    let lock = fs::File::create(folder.path().join(".fused-moe.lock"))?;
    lock.lock()?;
    let second = save(ctx, comm, &StateDict::new(), &folder, &SaveOptions::default());
    expect_error(second, Io, &["another save is writing"])?;
    // The file of a process that has died holds no lock.
    lock.unlock()?;
    Job::save(folder.path(), 1, 2, 4)?;
    let escaping = SaveOptions::default().attach("../x", "");
    expect_error(
        save(ctx, comm, &StateDict::new(), &folder, &escaping),
        Argument,
        &["cannot name"],
    )?;
    let file =
        save(ctx, comm, &StateDict::new(), folder.path().join(MANIFEST), &SaveOptions::default());
    expect_error(file, Argument, &["is not a folder"])
}

fn a_snapshot_is_not_changed_by_what_follows(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let len = 1 << 20;
    on_ranks(ctx, 2, |ctx, comm| {
        let mut weight = Matrix::from_slice(ctx, &vec![7; len], [1, len])?;
        let mut step = [7i64];
        let mut state = StateDict::new();
        state.insert("w", Piece::new([2, len], [comm.rank(), 0], [1, len])?, &weight)?;
        add(&mut state, "step", &[], &mut step)?;
        let pending = save_async(ctx, comm, &state, &folder, &SaveOptions::default())?;
        step[0] = 8;
        ctx.copy(View::new(&vec![8; len], [1, len])?, &mut weight)?;
        std::hint::black_box(step);
        Ok(pending.wait(comm)?)
    })?;
    let checkpoint = Checkpoint::open(&folder)?;
    assert!(
        read::<i64>(&checkpoint, "step")? == [7]
            && read::<i32>(&checkpoint, "w")? == vec![7; 2 * len]
    );
    Ok(())
}

fn a_background_save_commits_without_being_waited_for(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let pending = on_ranks(ctx, 3, |ctx, comm| {
        let job = Job::new(comm, 5, 100_000);
        Ok(save_async(ctx, comm, &job.state()?, &folder, &SaveOptions::default())?)
    })?;
    // The communicators are gone by now.
    while !pending.iter().all(|pending| pending.is_finished()) {
        std::thread::yield_now();
    }
    assert_eq!(Job::step_in(folder.path())?, 5);
    assert!(file_with(folder.path(), "writing").is_err());
    Ok(())
}

pub fn all_kinds_of_values() -> Vec<Value> {
    let map = |key: &str, value| Value::Map([(key.to_owned(), value)].into());
    let mut values = vec![
        Value::Null,
        true.into(),
        u64::MAX.into(),
        i128::MIN.into(),
        (-1).into(),
        "a \"b\"\n\u{1F600}".into(),
    ];
    values.extend(
        [
            0.1,
            -0.0,
            1.0,
            5e-324,
            f64::MAX,
            f64::MIN_POSITIVE.next_down(),
            f64::NEG_INFINITY,
            f64::NAN,
        ]
        .map(Value::from),
    );
    values.extend([
        Value::Bytes(vec![0, 255]),
        vec![0.9, 0.999].into(),
        map("$float", "inf".into()),
        map("a", map("b", 1.into())),
    ]);
    values.push((0..Value::MAX_DEPTH - 1).fold(Value::Null, |inner, _| map("$map", inner)));
    values
}

fn values_come_back_bit_for_bit(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let values = Value::List(all_kinds_of_values());
    on_ranks(ctx, 11, |ctx, comm| {
        let mut state = StateDict::new();
        expect_error(
            state.set_value("deep", vec![values.clone()]),
            Argument,
            &["nested more than 32"],
        )?;
        if comm.rank() != 1 {
            state.set_value("all", values.clone())?;
            state.set_rank_value("loader", comm.rank())?;
        }
        Ok(save(ctx, comm, &state, &folder, &SaveOptions::default())?)
    })?;
    let checkpoint = Checkpoint::open(&folder)?;
    assert_eq!(checkpoint.value("all")?, &values);
    let loaders =
        Vec::from_iter((0..11).map(|rank| if rank == 1 { Value::Null } else { rank.into() }));
    assert_eq!(checkpoint.rank_value("loader")?, loaders);
    expect_error(checkpoint.rank_value("loaders"), Mismatch, &["did you mean \"loader\""])?;
    expect_error(f32::try_from(&Value::from(0.1)), Mismatch, &["expected f32"])?;
    expect_error(u32::try_from(&Value::from(-1)), Mismatch, &["expected u32, found Int(-1)"])
}

fn nested_dictionaries_join_their_keys(ctx: &Context) -> Outcome {
    let mut moment = [3f32];
    let [mut group, mut optimizer, mut state, mut twin] = [(); 4].map(|()| StateDict::new());
    add(&mut group, "w.exp_avg", &[1], &mut moment)?;
    group.set_value("lr", 0.5)?;
    optimizer.nest("0", group)?;
    state.nest("optimizer", optimizer)?;
    twin.set_value("0.lr", 0.25)?;
    expect_error(state.nest("optimizer", twin), Argument, &["already a value \"optimizer.0.lr\""])?;
    let (_folder, checkpoint) = saved(ctx, &state)?;
    assert_eq!(read::<f32>(&checkpoint, "optimizer.0.w.exp_avg")?, [3.0]);
    assert_eq!(f64::try_from(checkpoint.value("optimizer.0.lr")?)?, 0.5);
    Ok(())
}

fn any_text_is_a_key(ctx: &Context) -> Outcome {
    let keys = ["", "__metadata__", "../up", "a\\\" b", "\u{1b}[2J", "w[0:1]", "权重"];
    let numbers = Vec::from_iter(0..9u8);
    let mut state = StateDict::new();
    for (i, key) in keys.iter().enumerate() {
        state.insert(*key, Piece::whole([1])?, View::new(&numbers[i..=i], [1, 1])?)?;
    }
    (0..2).try_for_each(|i| {
        state.insert("w", Piece::new([2], [i], [1])?, View::new(&numbers[7 + i..8 + i], [1, 1])?)
    })?;
    let (folder, checkpoint) = saved(ctx, &state)?;
    let found = keys
        .iter()
        .chain(&["w"])
        .map(|key| checkpoint.read_bytes(key))
        .collect::<Result<Vec<_>, _>>()?;
    assert_eq!(found.concat(), numbers);
    assert_eq!(
        safetensors::SafeTensors::deserialize(&fs::read(file_with(folder.path(), "rank")?)?)?.len(),
        9
    );
    Ok(())
}

fn floats_are_reduced_in_f32(ctx: &Context) -> Outcome {
    let terms = [[256.0, f32::NAN], [1.0, 0.0], [1.0, 3.0]].map(|term| term.map(bf16::from_f32));
    let mut state = StateDict::new();
    for reduction in [Reduction::Sum, Reduction::Avg, Reduction::Min] {
        for (i, term) in terms.iter().enumerate() {
            state.insert(
                format!("{reduction:?}"),
                Share::whole([2])?.partial(reduction, i, 3)?,
                View::new(term, [1, 2])?,
            )?;
        }
    }
    let (_folder, checkpoint) = saved(ctx, &state)?;
    for (key, value) in [("Sum", 258.0), ("Avg", 86.0), ("Min", 1.0)] {
        let found = read::<bf16>(&checkpoint, key)?;
        assert!(found[0].to_f32() == value && found[1].is_nan(), "{key}: {found:?}");
    }
    let mut state = StateDict::new();
    let term = |reduction, i| Share::whole([1])?.partial(reduction, i, 2);
    expect_error(
        state.insert("n", term(Reduction::Avg, 0)?, View::new(&[1i8], [1, 1])?),
        Argument,
        &["no Avg"],
    )?;
    (0..2).try_for_each(|i| {
        state.insert("n", term(Reduction::Sum, i)?, View::new(&[100i8], [1, 1])?)
    })?;
    let folder = tempfile::tempdir()?;
    expect_error(
        save(ctx, &mut ThreadComm::solo(), &state, &folder, &SaveOptions::default()),
        Argument,
        &["overflows i8"],
    )
}
