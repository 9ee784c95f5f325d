//! `sojourn config`, and the loading of settings for all commands.

use crate::{exit, output};
use sojourn_config::{Config, Flag};
use std::path::{Path, PathBuf};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Validate a config file. An error names the key and the line, and exits with 2
    Check { file: PathBuf },
    /// Print the settings that `run` would use, with secrets hidden
    Show {
        /// A YAML file of settings
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Print a commented config file with every key at its default
    Example,
    /// Print the config file's JSON schema, for editors and validators
    Schema,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

/// The one that a flag or else the environment names.
pub fn file(given: Option<&Path>) -> Option<PathBuf> {
    given.map(Into::into).or_else(|| variable("SOJOURN_CONFIG").map(Into::into))
}

pub fn load(given: Option<&Path>, flags: Vec<Flag>) -> anyhow::Result<Config> {
    Config::load(file(given).as_deref(), variable, flags).map_err(exit::usage)
}

/// For a command that is told its target. The agent's choice of processes and pods doesn't hold there.
pub fn load_without_selection() -> anyhow::Result<Config> {
    let config = load(None, Vec::new())?;
    Ok(Config { rules: Default::default(), kubernetes: config.kubernetes.without_selection(), ..config })
}

pub fn data_dir(config: &Config) -> PathBuf {
    config.data_dir(rustix::process::geteuid().is_root(), variable)
}

pub fn execute(action: Action) -> anyhow::Result<()> {
    match action {
        Action::Check { file } => {
            Config::load(Some(&file), |_| None, []).map_err(exit::usage)?;
            output::result(format!("{} is valid\n", file.display()))
        }
        Action::Show { config } => output::result(load(config.as_deref(), Vec::new())?.to_yaml()),
        Action::Example => output::result(sojourn_config::EXAMPLE),
        Action::Schema => output::result(sojourn_config::schema()),
    }
}
