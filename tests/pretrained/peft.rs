//! PEFT and transformers read what is exported.

use std::process::Command;

use anyhow::ensure;
use fused_moe::Context;
use fused_moe::model::{BlockTensor, ExportOptions, LoraConfig, Model};
use safetensors::Dtype;

use crate::common::{Outcome, setting, skip, tests, tools};
use crate::folder::{Folder, Tensor};
use crate::state::export;

tests! {
    cpu: peft_gives_the_logits_of_the_merged_model;
}

fn peft_gives_the_logits_of_the_merged_model(ctx: &Context) -> Outcome {
    let variable = "FUSED_MOE_TORCH_PYTHON";
    let python = setting(variable);
    let python =
        python.ok_or_else(|| skip(format_args!("needs {variable}: use scripts/test --full")))?;
    let cases = tempfile::tempdir()?;
    for family in Model::families() {
        // In f32, so that the merge loses nothing to rounding.
        let mut folder = Folder::model(family)?;
        for tensor in folder.tensors.values_mut().filter(|tensor| tensor.dtype == Dtype::BF16) {
            *tensor = Tensor::new(Dtype::F32, &tensor.shape, &tensor.floats());
        }
        let case = cases.path().join(family);
        let options = ExportOptions::default();
        let (_files, base) = folder.open()?;
        export(ctx, 1, &base, |_, value| value, &case.join("model"), &options)?;

        let new = base.with_new_adapter(LoraConfig::new(3).alpha(5.0))?;
        export(ctx, 1, &new, |_, value| value, &case.join("new"), &options)?;
        let mut trained = Folder::read(&case.join("new"))?;
        for (seed, tensor) in trained.tensors.values_mut().enumerate() {
            *tensor = Tensor::random(Dtype::F32, &tensor.shape, seed as u64);
        }
        let files = trained.write()?;
        let model = base.with_adapter(&files)?;
        let step = |tensor: &BlockTensor, value: f32| {
            if tensor.is_trained { -0.75 * value } else { value }
        };
        export(ctx, 2, &model, step, &case.join("adapter"), &options)?;
        export(ctx, 2, &model, step, &case.join("merged"), &options.merge_adapter())?;
    }
    let script = tools::source_file("tests/interop/peft_check.py")?;
    let report = tools::run(Command::new(python).arg(script).arg(cases.path()))?;
    print!("{report}");
    ensure!(report.lines().count() == Model::families().len());
    Ok(())
}
