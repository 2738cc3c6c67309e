//! A model's or an adapter's folder in memory, to be changed and written again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use fused_moe::bf16;
use fused_moe::model::Model;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value as Json;
use tempfile::TempDir;

use crate::common::{Outcome, own_file};

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let bytes = |&value: &f32| match dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::I64 => (value as i64).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        Self { dtype, shape: shape.to_vec(), bytes: values.iter().flat_map(bytes).collect() }
    }

    pub fn random(dtype: Dtype, shape: &[usize], seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let values = (0..shape.iter().product::<usize>()).map(|_| rng.f32() - 0.5);
        Self::new(dtype, shape, &Vec::from_iter(values))
    }

    pub fn floats(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
            Dtype::BF16 => {
                let halves: Vec<bf16> = bytemuck::pod_collect_to_vec(&self.bytes);
                halves.into_iter().map(f32::from).collect()
            }
            other => panic!("{other} is no float"),
        }
    }
}

pub type Tensors = BTreeMap<String, Tensor>;

pub fn read_tensors(path: &Path) -> Outcome<Tensors> {
    let bytes = fs::read(path)?;
    let tensor = |(key, view): (String, TensorView<'_>)| {
        let shape = view.shape().to_vec();
        (key, Tensor { dtype: view.dtype(), shape, bytes: view.data().to_vec() })
    };
    Ok(SafeTensors::deserialize(&bytes)?.tensors().into_iter().map(tensor).collect())
}

pub fn write_tensors(path: &Path, tensors: &Tensors) -> Outcome {
    let mut views = Vec::new();
    for (key, Tensor { dtype, shape, bytes }) in tensors {
        views.push((key, TensorView::new(*dtype, shape.clone(), bytes)?));
    }
    Ok(safetensors::serialize_to_file(views, None, path)?)
}

pub fn expect_equal(found: &Tensors, wanted: &Tensors) -> Outcome {
    ensure!(found.keys().eq(wanted.keys()), "{:?}, expected {:?}", found.keys(), wanted.keys());
    let differing = Vec::from_iter(wanted.keys().filter(|key| found[*key] != wanted[*key]));
    ensure!(differing.is_empty(), "{differing:?} differ");
    Ok(())
}

/// A part of a golden case, such as its `model`.
pub fn golden(case: &str, part: &str) -> Outcome<PathBuf> {
    own_file(&format!("families/{case}/{part}"))
}

#[derive(Clone)]
pub struct Folder {
    pub config: Json,
    pub tensors: Tensors,
    /// Those of the two files.
    names: [&'static str; 2],
}

impl Folder {
    pub fn read(path: &Path) -> Outcome<Self> {
        let names = match path.join("adapter_config.json").exists() {
            true => ["adapter_config.json", "adapter_model.safetensors"],
            false => ["config.json", "model.safetensors"],
        };
        let config = serde_json::from_slice(&fs::read(path.join(names[0]))?)?;
        Ok(Self { config, tensors: read_tensors(&path.join(names[1]))?, names })
    }

    pub fn model(case: &str) -> Outcome<Self> {
        Self::read(&golden(case, "model")?)
    }

    pub fn adapter(case: &str) -> Outcome<Self> {
        Self::read(&golden(case, "adapter")?)
    }

    /// A golden model whose block has other sizes, and random values.
    pub fn resized(case: &str, hidden: usize, inner: usize) -> Outcome<Self> {
        let mut folder = Self::model(case)?;
        let resize = |&len: &usize| match len {
            16 => hidden,
            24 => inner,
            48 => 2 * inner,
            _ => len,
        };
        for (seed, tensor) in folder.tensors.values_mut().enumerate() {
            let shape = Vec::from_iter(tensor.shape.iter().map(resize));
            *tensor = Tensor::random(tensor.dtype, &shape, seed as u64);
        }
        for key in ["hidden_size", "intermediate_size", "moe_intermediate_size"] {
            if let Some(len) = folder.text().get_mut(key) {
                *len = resize(&(len.as_u64().unwrap_or(0) as usize)).into();
            }
        }
        Ok(folder)
    }

    /// The configuration of the language model.
    pub fn text(&mut self) -> &mut Json {
        let is_nested = self.config.get("text_config").is_some();
        if is_nested { &mut self.config["text_config"] } else { &mut self.config }
    }

    pub fn with(mut self, settings: Json) -> Self {
        for (key, value) in settings.as_object().into_iter().flatten() {
            self.text()[key] = value.clone();
        }
        self
    }

    /// Gives every tensor whose key has `from` a copy whose key has `to` there.
    pub fn copy(&mut self, from: &str, to: &str) {
        let originals = self.tensors.iter().filter(|(key, _)| key.contains(from));
        let copies = originals.map(|(key, tensor)| (key.replace(from, to), tensor.clone()));
        self.tensors.extend(Vec::from_iter(copies));
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let all = std::mem::take(&mut self.tensors);
        self.tensors.extend(all.into_iter().map(|(key, tensor)| (key.replace(from, to), tensor)));
    }

    pub fn write(&self) -> Outcome<TempDir> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join(self.names[0]), self.config.to_string())?;
        write_tensors(&folder.path().join(self.names[1]), &self.tensors)?;
        Ok(folder)
    }

    /// The model lasts as long as the folder.
    pub fn open(&self) -> Outcome<(TempDir, Model)> {
        let folder = self.write()?;
        let model = Model::open(&folder)?;
        Ok((folder, model))
    }
}

/// Demands an error whose message holds `text`.
pub fn expect_refusal<T, E: std::fmt::Display>(result: Result<T, E>, text: &str) -> Outcome {
    let Err(error) = result else { anyhow::bail!("no error, expected {text:?}") };
    ensure!(error.to_string().contains(text), "the error is {error}, expected {text:?}");
    Ok(())
}
