use crate::Result;

/// One line of a [`survey`](crate::survey). Its texts are for people, and may change between
/// releases.
#[derive(Debug)]
#[doc(hidden)]
#[non_exhaustive]
pub struct Finding {
    /// What was looked for, such as `nvcc`, `GPU 0` or `NCCL`.
    pub subject: String,
    /// What was found, with its version. An error says what is missing and how to get it.
    pub found: Result<String>,
}

impl Finding {
    pub(crate) fn new(subject: impl Into<String>, found: Result<String>) -> Self {
        Self { subject: subject.into(), found }
    }
}
