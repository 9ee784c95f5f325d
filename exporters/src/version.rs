//! The version that each of our JSON files states.

#[derive(serde::Deserialize)]
pub(crate) struct Versioned {
    pub format_version: u32,
}

/// Refuses what a later release wrote.
pub(crate) fn is_version(file: &Versioned, ours: u32) -> Result<(), String> {
    let theirs = file.format_version;
    (1..=ours).contains(&theirs).then_some(()).ok_or_else(|| {
        format!("its format version is {theirs}, and this release reads {}{ours}", if ours > 1 { "up to " } else { "" })
    })
}
