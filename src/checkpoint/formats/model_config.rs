//! A model's `config.json`. Python writes it, so it may hold the floats that JSON lacks.

use std::path::Path;

use serde_json::Value as Json;

use crate::Result;
use crate::checkpoint::error::damaged;
use crate::checkpoint::files::parse_json;

pub(crate) const CONFIG: &str = "config.json";
const NON_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

/// The string that stands for one of [`NON_FINITE`] in a parsed configuration, as JSON text.
fn stand_in(word: &str) -> String {
    format!(r#""\u0000{word}""#)
}

pub(crate) fn parse(path: &Path, bytes: &[u8]) -> Result<Json> {
    let mut json = Vec::with_capacity(bytes.len());
    let mut rest = bytes;
    let mut in_string = false;
    while let Some(&byte) = rest.first() {
        let word = NON_FINITE.iter().find(|word| !in_string && rest.starts_with(word.as_bytes()));
        let len = match word {
            Some(word) => word.len(),
            None if byte == b'\\' => rest.len().min(2),
            None => 1,
        };
        match word {
            Some(word) => json.extend(stand_in(word).bytes()),
            None => json.extend(&rest[..len]),
        }
        in_string ^= byte == b'"';
        rest = &rest[len..];
    }
    let config = parse_json(path, &json)?;
    Some(config).filter(Json::is_object).ok_or_else(|| damaged(path, "it is not a JSON object"))
}

/// The inverse of [`parse`].
pub(crate) fn to_bytes(config: &Json) -> Vec<u8> {
    let restore = |text: String, word: &&str| text.replace(&stand_in(word), word);
    NON_FINITE.iter().fold(format!("{config:#}\n"), restore).into_bytes()
}
