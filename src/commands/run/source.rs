//! Where the settings come from, and whether their file has changed.

use crate::{commands::config, exit};
use anyhow::{Context, ensure};
use sojourn_config::{Config, Flag, read_file};
use sojourn_model::text;
use std::path::PathBuf;

/// A file's bytes, or why it can't be read.
type Content = Result<Vec<u8>, String>;

pub struct Source {
    file: Option<PathBuf>,
    flags: Vec<Flag>,
    /// When it was last loaded, and when it was last looked at.
    loaded: Option<Content>,
    seen: Option<Content>,
}

impl Source {
    pub fn new(file: Option<PathBuf>, flags: Vec<Flag>) -> Self {
        Self { file: config::file(file.as_deref()), flags, loaded: None, seen: None }
    }

    /// `None` for a pipe, which can be read only once.
    fn content(&self) -> Option<Content> {
        self.file.as_deref().filter(|path| path.is_file() || !path.exists()).map(read_file)
    }

    pub fn load(&mut self) -> anyhow::Result<Config> {
        self.loaded = self.content();
        let config = config::load(self.file.as_deref(), self.flags.clone())?;
        config.check_files().map_err(exit::usage)?;
        sojourn_web::check(&config.http).map_err(exit::usage)?;
        Ok(config)
    }

    /// An empty file is more often a failed write than a wish for the defaults, so it counts only if one `insists`.
    pub fn load_again(&mut self, insists: bool) -> anyhow::Result<Config> {
        self.loaded = self.content();
        let content = self.loaded.as_ref().context("there is no config file to reload")?;
        let is_empty = content.as_ref().is_ok_and(|bytes| text::decode_file(bytes).trim().is_empty());
        ensure!(insists || !is_empty, "the config file is empty; send SIGHUP if you want the defaults");
        self.load()
    }

    /// True only once the new content was seen twice, so that a file isn't read while it is being written.
    pub fn has_changed(&mut self) -> bool {
        let now = self.content();
        let before = std::mem::replace(&mut self.seen, now);
        self.seen == before && self.seen != self.loaded
    }
}
