//! Secrets, and the small files that hold them. Those are read anew for each use, as they may rotate.

use crate::values::{self, Parsed};
use sojourn_model::text;
use std::{fmt, fs::File, io::Read, path::Path, str::FromStr};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_SECRET_BYTES: usize = 16 << 10;

/// Text that must reach no log.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn read(path: &Path) -> Parsed<Self> {
        let secret = text::decode_file(&read_file(path)?).trim().parse().ok();
        let secret = secret.filter(|secret: &Self| (1..=MAX_SECRET_BYTES).contains(&secret.0.len()));
        secret.ok_or_else(|| format!("{} must hold one line of up to 16 KiB", path.display()))
    }
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        values::line(text).map(Self)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<hidden>")
    }
}

/// A file of up to 1 MiB.
pub fn read_file(path: &Path) -> Parsed<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    (bytes.len() as u64 <= MAX_FILE_BYTES)
        .then_some(bytes)
        .ok_or_else(|| format!("{} has more than 1 MiB", path.display()))
}

/// Lines of `Name: value`.
pub fn read_headers(path: &Path) -> Parsed<Vec<(String, Secret)>> {
    let content = text::decode_file(&read_file(path)?);
    let lines = content.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let header = |(line, nth): (&str, usize)| {
        let header = line.split_once([':', '=']).and_then(|(name, value)| header(name.trim(), value.trim()));
        header.ok_or_else(|| format!("line {nth} of {} is not of the form `Name: value`", path.display()))
    };
    lines.map(header).collect()
}

fn header(name: &str, value: &str) -> Option<(String, Secret)> {
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    is_name.then_some((name.to_owned(), value.parse().ok()?))
}

pub(crate) fn headers(text: &str) -> Parsed<Vec<(String, Secret)>> {
    let check = |(pair, nth): (Parsed<(&str, String)>, usize)| {
        pair.and_then(|(name, value)| header(name, &value).ok_or_else(|| format!("entry {nth} is not a valid header")))
    };
    values::pairs(text).zip(1..).map(check).collect()
}
