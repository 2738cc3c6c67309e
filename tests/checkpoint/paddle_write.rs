//! Writing Paddle's FlexCheckpoint. With `FUSED_MOE_PADDLE_PYTHON`, Paddle itself loads the result.

use std::path::Path;
use std::process::Command;

use anyhow::ensure;
use fused_moe::ErrorKind;
use fused_moe::checkpoint::{Checkpoint, ConvertOptions, Format, convert};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::common::{Outcome, data_file, expect_error, setting, skip, tests};
use crate::pickle_files::{Folder, PADDLE, PADDLE_FLAT, expect_same_tensors, golden};

tests! {
    no_device:
        our_reader_reads_it,
        paddle_loads_it,
        only_fp8_and_reserved_keys_need_safetensors,
        refuses_what_paddle_cannot_hold,
        replaces_an_older_checkpoint;
}

fn options() -> ConvertOptions {
    ConvertOptions::default().to(Format::Paddle)
}

/// The folder, and whether the user is told to pass `safetensors=True`.
fn written(source: &Checkpoint, options: &ConvertOptions) -> Outcome<(Folder, bool)> {
    let folder = Folder::new()?;
    let report = convert(source, folder.path(), options)?;
    let needs_argument = report.notes().iter().any(|note| note.contains("safetensors=True"));
    Ok((folder, needs_argument))
}

/// A checkpoint of these tensors, whose bytes are 0 or 1, and its folder.
fn source(tensors: &[(&str, Dtype, &[usize])]) -> Outcome<(Checkpoint, Folder)> {
    let mut rng = fastrand::Rng::with_seed(1);
    let data: Vec<_> = (0..1 << 20).map(|_| rng.u8(..2)).collect();
    let mut views = Vec::new();
    for (start, &(key, dtype, shape)) in tensors.iter().enumerate() {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        views.push((key, TensorView::new(dtype, shape.to_vec(), &data[start..][..len])?));
    }
    let folder = Folder::new()?;
    folder.write("x.safetensors", safetensors::serialize(views, None)?)?;
    Ok((Checkpoint::open(folder.path().join("x.safetensors"))?, folder))
}

/// Writes every golden checkpoint, and odd tensors with both kinds of data and in many files.
fn for_each_output(check: impl Fn(&Checkpoint, &Folder, bool) -> Outcome) -> Outcome {
    let write_and_check = |source: &Checkpoint, options: &ConvertOptions| {
        let (folder, needs_argument) = written(source, options)?;
        check(source, &folder, needs_argument).map(|()| folder)
    };
    for entry in data_file("checkpoints")?.read_dir()? {
        let folder = entry?.path();
        if folder.is_dir() {
            write_and_check(&Checkpoint::open(folder.join("ckpt"))?, &options())?;
        }
    }
    let long = "é".repeat(200);
    let odd: [(&str, Dtype, &[usize]); 14] = [
        ("scalar", Dtype::I64, &[]),
        ("empty", Dtype::F32, &[0, 3]),
        ("empty too", Dtype::BF16, &[2, 0]),
        ("bool", Dtype::BOOL, &[3]),
        ("u8", Dtype::U8, &[255]),
        ("i8", Dtype::I8, &[256]),
        ("i16", Dtype::I16, &[1; 6]),
        ("i32", Dtype::I32, &[70_000]),
        ("f16", Dtype::F16, &[2, 3]),
        ("f64", Dtype::F64, &[2, 3]),
        ("a/../b\n\"", Dtype::BF16, &[2, 3, 4]),
        (&long, Dtype::BF16, &[]),
        ("e5m2", Dtype::F8_E5M2, &[2, 3]),
        ("e4m3", Dtype::F8_E4M3, &[5]),
    ];
    for tensors in [&odd[..12], &odd] {
        let (source, _folder) = source(tensors)?;
        write_and_check(&source, &options())?;
        let many = write_and_check(&source, &options().max_file_bytes(100))?;
        assert!(many.names()?.len() > 4);
    }
    Ok(())
}

fn our_reader_reads_it() -> Outcome {
    for_each_output(|source, folder, _| {
        let copy = folder.open()?;
        assert_eq!((copy.format(), copy.notes()), (Format::Paddle, &[][..]));
        expect_same_tensors(&copy, source)
    })
}

fn paddle_loads_it() -> Outcome {
    let python = setting("FUSED_MOE_PADDLE_PYTHON")
        .ok_or_else(|| skip("needs FUSED_MOE_PADDLE_PYTHON, a Python that has Paddle"))?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/interop/paddle_load.py");
    for_each_output(|source, folder, needs_argument| {
        let scratch = Folder::new()?;
        let dump = scratch.path().join("dump.safetensors");
        let mut command = Command::new(&python);
        command
            .args([&script, folder.path(), &dump])
            .args(needs_argument.then_some("--safetensors"));
        let output = command.output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        expect_same_tensors(&Checkpoint::open(dump)?, source)
    })
}

fn only_fp8_and_reserved_keys_need_safetensors() -> Outcome {
    for (key, dtype, data) in [
        ("w", Dtype::BF16, "0_0.distcp"),
        ("w", Dtype::F8_E4M3, "0_0.safetensors"),
        ("StructuredToParameterName@@", Dtype::BF16, "0_0.safetensors"),
    ] {
        let (source, _folder) = source(&[(key, dtype, &[4])])?;
        let (folder, needs_argument) = written(&source, &options())?;
        assert_eq!(folder.names()?, ["0.metadata", data]);
        assert_eq!(needs_argument, data.ends_with("safetensors"));
        expect_same_tensors(&folder.open()?, &source)?;
    }
    Ok(())
}

fn refuses_what_paddle_cannot_hold() -> Outcome {
    for (dtype, shape, cause) in [
        (Dtype::U16, &[2][..], "u16, a type that Paddle cannot load"),
        (Dtype::U32, &[2], "u32, a type that Paddle cannot load"),
        (Dtype::F8_E8M0, &[2], "e8m0, a type that Paddle cannot load"),
        (Dtype::F32, &[1; 7], "7 axes"),
    ] {
        let (source, _folder) = source(&[("w", dtype, shape)])?;
        let target = Folder::new()?;
        expect_error(
            convert(&source, target.path(), &options()),
            ErrorKind::Argument,
            &[r#""w""#, cause],
        )?;
        assert_eq!(target.names()?, [""; 0]);
    }
    Ok(())
}

fn replaces_an_older_checkpoint() -> Outcome {
    let source = Checkpoint::open(golden(PADDLE_FLAT)?)?;
    let folder = Folder::copy_of(PADDLE)?;
    let others = ["00_0.distcp", "2025_12.safetensors", "best.metadata"];
    others.iter().try_for_each(|name| folder.write(name, "not ours"))?;
    convert(&source, folder.path(), &options().force())?;
    let state = "fused-moe.state.json";
    assert_eq!(
        folder.names()?,
        ["0.metadata", others[0], others[1], "4_0.distcp", others[2], state]
    );
    expect_same_tensors(&folder.open()?, &source)
}
