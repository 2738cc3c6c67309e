//! A [`Layout`] as a TOML file.

use std::fmt::{self, Display};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, de};
use toml::Spanned;

use super::error::{caused_by, printable};
use super::files::read_text;
use crate::error::ensure;
use crate::shard::mesh::count_ranks;
use crate::shard::{ExpertMap, Layout, Sharding, ShardingV1, ShardingV2, TensorRule};
use crate::{Error, ErrorKind, Result};

const MAX_BYTES: u64 = 1 << 20;

type Setting<T> = Option<Spanned<T>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LayoutFile {
    pp: Setting<Count>,
    layers_per_stage: Setting<Vec<Count>>,
    tp: Setting<Count>,
    dp: Setting<Count>,
    ep: Setting<Count>,
    expert_ranks: Setting<Vec<Count>>,
    #[serde(default)]
    whole_blocks: bool,
    transposed: Option<bool>,
    optimizer: Option<Optimizer>,
    #[serde(default)]
    tensor: Vec<Spanned<Rule>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table [optimizer]")]
struct Optimizer {
    sharding: Version,
    sort: Setting<bool>,
    bucket_bytes: Setting<Count>,
    alignment_bytes: Setting<Count>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Version {
    None,
    V1,
    V2,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table [[tensor]]")]
struct Rule {
    #[serde(rename = "match")]
    pattern: String,
    #[serde(default)]
    optional: bool,
    #[serde(default)]
    whole: bool,
    cut: Option<Count>,
    parts: Option<Vec<Count>>,
    unit: Option<Count>,
    experts: Option<ExpertsSetting>,
    stage: Option<Count>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ExpertsSetting {
    None,
    Stacked,
    Numbered,
}

/// A `usize` whose errors do not name a Rust type.
#[derive(Clone, Copy)]
struct Count(usize);

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: de::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_i64(Self(0))
    }
}

impl de::Visitor<'_> for Count {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number, 0 or more")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        let wrong = |_| E::invalid_value(de::Unexpected::Signed(number), &self);
        usize::try_from(number).map(Self).map_err(wrong)
    }
}

fn numbers(counts: &[Count]) -> Vec<usize> {
    counts.iter().map(|count| count.0).collect()
}

/// Where the text is wrong, and why.
struct SettingError(Range<usize>, String);

impl SettingError {
    fn in_text(&self, text: &str) -> Error {
        let Self(span, cause) = self;
        let before = text.char_indices().take_while(|(at, _)| *at < span.start);
        let (line, column) = before.fold((1, 1), |(line, column), (_, c)| match c {
            '\n' => (line + 1, 1),
            _ => (line, column + 1),
        });
        let message = format!("line {line}, column {column}: {}", printable(cause));
        Error::new(ErrorKind::Argument, message)
    }
}

fn at<T, E: Display>(setting: &Spanned<T>) -> impl Fn(E) -> SettingError {
    |cause| SettingError(setting.span(), cause.to_string())
}

impl Layout {
    /// Reads a TOML file of at most 1 MiB, with the keys that [`Layout`] lists.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path, MAX_BYTES)?;
        let mut lines = text.trim_start_matches('\u{FEFF}').lines().map(str::trim);
        ensure!(
            lines.any(|line| !line.is_empty() && !line.starts_with('#')),
            "{path:?} has no setting: for one rank, write `tp = 1`"
        );
        Self::from_toml(&text).map_err(|error| error.about(format_args!("{path:?}")))
    }

    /// Reads the text of such a file. An error gives the line and the column.
    pub fn from_toml(text: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{FEFF}').unwrap_or(text);
        let file = toml::from_str::<LayoutFile>(text).map_err(|error| {
            let fault = SettingError(error.span().unwrap_or(0..0), error.message().to_owned());
            caused_by(fault.in_text(text), error)
        })?;
        file.layout().map_err(|fault| fault.in_text(text))
    }
}

impl LayoutFile {
    fn layout(self) -> Result<Layout, SettingError> {
        let degree = |setting: &Setting<Count>| {
            setting.as_ref().map(|set| count_ranks(&[set.get_ref().0]).map_err(at(set))).transpose()
        };
        let pp = degree(&self.pp)?;
        let tp = degree(&self.tp)?;
        let dp = degree(&self.dp)?;
        let ep = degree(&self.ep)?;
        let mut stages = pp.unwrap_or(1);
        let mut builder = Layout::builder()
            .stages(stages)
            .tensor_parallel(tp.unwrap_or(1))
            .expert_parallel(ep.unwrap_or(1))
            .whole_blocks(self.whole_blocks);
        if let Some(dp) = dp {
            builder = builder.data_parallel(dp);
        }
        if let Some(transposed) = self.transposed {
            builder = builder.transposed(transposed);
        }
        if let Some(layers) = &self.layers_per_stage {
            stages = layers.get_ref().len();
            if stages == 0 || pp.is_some_and(|pp| pp != stages) {
                let pp = pp.unwrap_or(1);
                return Err(at(layers)(format!("this lists {stages} stages, but pp is {pp}")));
            }
            builder = builder.layers_per_stage(numbers(layers.get_ref()));
        }
        if let Some(table) = &self.expert_ranks {
            let ranks = numbers(table.get_ref());
            let ep = ep.unwrap_or(ranks.iter().max().map_or(1, |last| last.saturating_add(1)));
            builder = builder.expert_map(ExpertMap::new(ranks, ep).map_err(at(table))?);
        }
        if let Some(optimizer) = &self.optimizer {
            builder = builder.sharding(optimizer.sharding()?);
        }
        // What is left to go wrong lies between the degrees, and then in the number of rules.
        let degrees =
            [&self.ep, &self.dp, &self.tp, &self.pp].map(|set| Some(set.as_ref()?.span()));
        let table = self.expert_ranks.as_ref().filter(|_| ep.is_none()).map(Spanned::span);
        let span = table.into_iter().chain(degrees.into_iter().flatten()).next().unwrap_or(0..0);
        let layout =
            builder.clone().build().map_err(|error| SettingError(span, error.to_string()))?;
        for entry in &self.tensor {
            let rule = entry.get_ref().rule();
            rule.check(stages).map_err(at(entry))?;
            builder = builder.rule(rule);
        }
        self.tensor.last().map_or(Ok(layout), |last| builder.build().map_err(at(last)))
    }
}

impl Optimizer {
    fn sharding(&self) -> Result<Sharding, SettingError> {
        let (mut v1, mut v2) = (ShardingV1::default(), ShardingV2::default());
        let needs = |version, name: &str, span| match self.sharding == version {
            true => Ok(()),
            false => Err(SettingError(span, format!("this applies only to sharding = {name:?}"))),
        };
        if let Some(sort) = &self.sort {
            needs(Version::V1, "v1", sort.span())?;
            v1 = v1.sort(*sort.get_ref());
        }
        if let Some(bytes) = &self.bucket_bytes {
            needs(Version::V2, "v2", bytes.span())?;
            v2 = v2.bucket_bytes(bytes.get_ref().0);
        }
        if let Some(bytes) = &self.alignment_bytes {
            needs(Version::V2, "v2", bytes.span())?;
            v2 = v2.alignment_bytes(bytes.get_ref().0);
        }
        Ok(match self.sharding {
            Version::None => Sharding::None,
            Version::V1 => v1.into(),
            Version::V2 => v2.into(),
        })
    }
}

impl Rule {
    fn rule(&self) -> TensorRule {
        let mut rule = TensorRule::new(&self.pattern);
        if self.optional {
            rule = rule.optional();
        }
        if self.whole {
            rule = rule.whole();
        }
        if let Some(Count(axis)) = self.cut {
            rule = rule.cut(axis);
        }
        if let Some(parts) = &self.parts {
            rule = rule.parts(numbers(parts));
        }
        if let Some(Count(unit)) = self.unit {
            rule = rule.unit(unit);
        }
        if let Some(Count(stage)) = self.stage {
            rule = rule.stage(stage);
        }
        match self.experts {
            None => rule,
            Some(ExpertsSetting::None) => rule.dense(),
            Some(ExpertsSetting::Stacked) => rule.stacked_experts(),
            Some(ExpertsSetting::Numbered) => rule.numbered_experts(),
        }
    }
}
