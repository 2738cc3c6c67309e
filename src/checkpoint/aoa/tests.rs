//! The size that matters most, on metadata alone. The other tests go through the public API.

use std::time::Instant;

use super::*;
use crate::DType;
use crate::checkpoint::Format;
use crate::checkpoint::catalog::{CatalogBuilder, Listing};
use crate::checkpoint::expr::Expr;

/// A parameter and all its entries.
fn add(builder: &mut CatalogBuilder, name: &str, shape: &[usize]) {
    for suffix in ["", ".w_0", ".moment1_0", ".moment2_0", ".beta1_pow_acc_0", ".beta2_pow_acc_0"] {
        let shape = if suffix.contains("beta") { &[1] } else { shape };
        let listing = Listing::new(DType::F32, shape, Vec::new());
        builder.tensors.insert(format!("{name}{suffix}"), listing);
    }
}

#[test]
fn deepseek_v3_is_stacked_and_unstacked_with_its_optimizer_entries() -> Result<()> {
    let (mut apart, mut stacked) = (CatalogBuilder::default(), CatalogBuilder::default());
    for experts in (0..61).map(|layer| format!("model.layers.{layer}.mlp.experts")) {
        for e in 0..256 {
            add(&mut apart, &format!("{experts}.{e}.gate_proj.weight"), &[2048, 7168]);
            add(&mut apart, &format!("{experts}.{e}.up_proj.weight"), &[2048, 7168]);
            add(&mut apart, &format!("{experts}.{e}.down_proj.weight"), &[7168, 2048]);
        }
        add(&mut stacked, &format!("{experts}.gate_up_proj"), &[256, 4096, 7168]);
        add(&mut stacked, &format!("{experts}.down_proj"), &[256, 7168, 2048]);
    }
    let finish =
        |builder: CatalogBuilder| builder.finish(Format::Native, Path::new("")).map(|c| c.tensors);
    let apart = finish(apart)?;
    let stacked = finish(stacked)?;
    let rules = Rules::shipped("deepseek-v3")?;
    for (rules, from, to, disputed) in
        [(rules.clone(), &apart, &stacked, 61 * 2 * 2), (rules.reversed(), &stacked, &apart, 0)]
    {
        let mut source = BTreeMap::new();
        let mut destination = BTreeMap::new();
        for (key, tensor) in from {
            let degrees = tensor.degrees.clone();
            source.insert(key.clone(), SourceTensor { expr: Expr::stored(tensor), degrees });
        }
        for (key, tensor) in to {
            let shape = tensor.shape.clone();
            let degrees = tensor.degrees.clone();
            destination.insert(
                key.clone(),
                DeclaredTensor { dtype: None, shape, degrees, optional: false },
            );
        }
        let start = Instant::now();
        let applied = rules.apply(&source, Some(&destination))?;
        println!("{} tensors to {} in {:?}", from.len(), to.len(), start.elapsed());
        assert!(applied.values.keys().eq(to.keys()));
        assert_eq!((applied.should_agree.len(), applied.warnings.len()), (disputed, 0));
    }
    Ok(())
}
