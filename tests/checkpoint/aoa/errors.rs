//! Wrong programs, and how they are shown.

use anyhow::ensure;
use fastrand::Rng;
use fused_moe::checkpoint::Rules;
use fused_moe::{DType, ErrorKind};

use super::job::{Saved, fails};
use super::tensor::{Tensor, distinct, model};
use crate::common::{Outcome, cases, expect_error, tests};

tests! {
    no_device:
        each_mistake_has_its_kind,
        an_error_shows_the_place_the_statement_and_the_shapes,
        an_error_names_the_skipped_statement_behind_it,
        no_control_character_is_shown,
        unreadable_files_and_unknown_names_are_refused,
        damaged_programs_never_panic;
}

const MISTAKES: [(&str, &str, &str); 54] = [
    ("a -> b;", "syntax", "stray character ';'"),
    ("a ->\nb", "syntax", "found the end of the line"),
    ("a b", "syntax", "expected `->`"),
    ("a -> b, axis=-1", "syntax", "stray character '-'"),
    ("a -> b, dtype=float16", "syntax", "in quotes"),
    ("a -> b, dtype='float16", "syntax", "does not end"),
    ("a -> b, axis=0, c", "syntax", "expected `=`"),
    ("a -> b, fused_ffn=1", "syntax", "the end of the statement"),
    ("a -> axis", "syntax", "keyword"),
    ("a -> p[2:2], axis=0", "syntax", "is empty"),
    ("a -> b, axis=99999999999999999999", "syntax", "too large"),
    ("_ -> _", "syntax", "names no tensor"),
    ("e.* -> b, c, axis=0", "syntax", "the sides have 2 and 2"),
    ("x.$LAYER_ID -> b.$LAYER_ID, c.$LAYER_ID", "attribute", "need `axis`"),
    ("e.* -> b", "attribute", "need `axis`"),
    ("a -> b, colour=1", "attribute", "none of the attributes"),
    ("a -> b, axis=0, axis=0", "attribute", "given twice"),
    ("a -> b, axis='0'", "attribute", "takes a number"),
    ("a -> b, permute=1", "attribute", "takes a string"),
    ("a -> b, axis=0, permute='[]'", "attribute", "`axis` does not go"),
    ("a -> b, permute='[0, 0]'", "attribute", "not a permutation"),
    ("a -> b, permute='[-3, 0]'", "attribute", "not a permutation"),
    ("a -> b, permute='1, 0'", "attribute", "not a list"),
    ("a -> b, c, dtype='float16'", "attribute", "takes one tensor"),
    ("a -> b, dtype='int8'", "attribute", "none of float32"),
    ("a -> b, src_dtype='float32'", "attribute", "need each other"),
    ("a -> _, dtype='float16'", "attribute", "`dtype` does not go"),
    ("a -> b, fused_qkv_old, num_heads=2", "attribute", "needs both"),
    ("a -> b, fused_qkv_old, num_heads=2, num_key_value_groups=0", "attribute", "shared out"),
    ("a -> b, c, d, fused_ffn", "attribute", "two or one"),
    ("a -> b, c, stack=0", "attribute", "makes one tensor"),
    ("a -> b, reshape='[-1, -1]'", "attribute", "one may be -1"),
    ("a -> b, reshape='[0, 3]'", "attribute", "must be positive"),
    ("a -> b, rearrange='r c -> r'", "attribute", "once on each side"),
    ("a -> b, rearrange='r (c -> r c'", "attribute", "not closed"),
    ("a -> b, rearrange='r=2 c -> r=3 c'", "attribute", "two lengths"),
    ("a -> b, rearrange='r (0 c) -> r 0 c'", "attribute", "not a factor"),
    ("a -> b, rearrange='r (x y) -> r x y'", "attribute", "give a length"),
    ("e.*.* -> b, axis=0", "pattern", "only one star"),
    ("x.* -> b, axis=0", "pattern", "matches no tensor"),
    ("a -> e.*, axis=0", "pattern", "needs a destination"),
    ("e.*, a -> b, stack=0", "pattern", "a star numbers a whole stack"),
    ("e.$LAYER_ID_OFFSET -> f.$LAYER_ID_OFFSET", "pattern", "no layer before layer 0"),
    ("e.$LAYER_ID_OFFSET -> f.$LAYER_ID", "pattern", "different placeholders"),
    ("_ -> b\nb -> c", "undefined", r#""b" is not in the source"#),
    ("a, _ -> b, axis=0", "undefined", "`_` is no tensor"),
    ("e.$LAYER_ID.w_0 -> f.$LAYER_ID", "undefined", "optimizer entry"),
    ("a -> b, c, axis=2", "shape", "[2, 3] has no axis 2"),
    ("a -> b, permute='[0, 2, 1]'", "shape", "does not order the axes"),
    ("a -> b, reshape='[4, -1]'", "shape", "exactly 6 elements"),
    ("a -> b, rearrange='r (i 2) -> r i 2'", "shape", "its length 3"),
    ("a, a^T -> b, stack=0", "shape", "cannot be stacked"),
    ("a -> b, c, unstack=1", "shape", "holds 3 tensors, not 2"),
    ("n -> b, dtype='float32'", "dtype", "i64 cannot be cast"),
];

fn source() -> Outcome<Saved> {
    let [a] = distinct(&[2, 3]);
    let n = Tensor::blank(DType::I64, &[1]);
    Saved::whole(&model([("a", &a), ("e.0", &a), ("e.1", &a.t()), ("n", &n)]))
}

fn each_mistake_has_its_kind() -> Outcome {
    let saved = source()?;
    MISTAKES.iter().try_for_each(|(rules, kind, text)| saved.refuses(rules, kind, text))
}

fn an_error_shows_the_place_the_statement_and_the_shapes() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("split.aoa");
    std::fs::write(&path, "# halves\r\n  e.$LAYER_ID -> f.$LAYER_ID.p[0:2], axis=0\r\n")?;
    let found = source()?.convert(&Rules::from_file(&path)?).unwrap_err().to_string();
    let wanted = format!(
        r#"error[shape]: the length 3 of axis 0 cannot be split into 2 equal parts
 --> {}:2:3
  |
2 |   e.$LAYER_ID -> f.$LAYER_ID.p[0:2], axis=0
  |   ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  |
  = note: expanded: e.1 -> f.1.p_0, f.1.p_1, axis=0
  = note: "e.1" is f32 [3, 2]"#,
        path.display()
    );
    ensure!(found == wanted, "the message is\n{found}");
    fails(Rules::parse("a -> b\n\na, a -> c, axes=0"), "attribute", &["<rules>:3:12"])?;
    let far = format!("{}a -> !", "a -> a ".repeat(10_000));
    let message = Rules::parse(&far).unwrap_err().to_string();
    ensure!(message.contains("<rules>:1:70006") && message.len() < 1000, "{message}");
    Ok(())
}

fn an_error_names_the_skipped_statement_behind_it() -> Outcome {
    let [a] = distinct(&[2, 3]);
    let rules = Rules::parse("optional: ee.$LAYER_ID -> f.$LAYER_ID")?;
    let found = source()?.load(&rules, &model([("f.0", &a)]), &[]);
    fails(found, "unfilled", &[r#""f.0""#, r#"<rules>:1: skipped, because "ee.$LAYER_ID""#])
}

fn no_control_character_is_shown() -> Outcome {
    for rules in ["a -> \u{1b}[2J", "a -> b, dtype='\u{1b}\u{202e}é' # \u{7}\u{9b}", "a\0"] {
        let message = Rules::parse(rules).unwrap_err().to_string();
        let is_shown = |c: char| c == '\n' || !(c.is_control() || c == '\u{202e}');
        ensure!(message.chars().all(is_shown), "{message:?}");
    }
    Ok(())
}

fn unreadable_files_and_unknown_names_are_refused() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("rules.aoa");
    expect_error(Rules::from_file(&path), ErrorKind::Io, &["rules.aoa"])?;
    std::fs::write(&path, b"\xFF\xFEa\0")?;
    expect_error(Rules::from_file(&path), ErrorKind::Argument, &["not UTF-8"])?;
    expect_error(Rules::shipped("qwen"), ErrorKind::Rules, &[r#""qwen""#, "qwen-moe, mixtral"])
}

fn damaged_programs_never_panic() -> Outcome {
    let saved = source()?;
    let mut rng = Rng::with_seed(1);
    let alphabet: Vec<char> = "ae_.*$^T[]:,=()'-> 0129\n#é字\u{301}".chars().collect();
    for _ in 0..cases(3000) {
        let mut text: Vec<char> = MISTAKES[rng.usize(..MISTAKES.len())].0.chars().collect();
        for _ in 0..rng.usize(1..3) {
            let at = rng.usize(..text.len());
            text.splice(
                at..at + rng.usize(..2),
                rng.bool().then(|| alphabet[rng.usize(..alphabet.len())]),
            );
        }
        let text = String::from_iter(text);
        let rules =
            Rules::parse(&text).map(|rules| if rng.bool() { rules.reversed() } else { rules });
        if let Err(error) = rules.and_then(|rules| saved.load(&rules, &model([]), &[])) {
            ensure!(error.kind() == ErrorKind::Rules, "{text:?} gives {error:?}");
        }
    }
    Ok(())
}
