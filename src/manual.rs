//! Checks the manual against the product: its links, its commands' flags, and its examples of config.

use crate::cli::Cli;
use clap::{Parser, error::ErrorKind};
use std::path::{Path, PathBuf};

/// Each page's path and text.
fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let all = docs.chain(["README.md", "CHANGELOG.md", "context/README.md"].map(|name| root.join(name)));
    let pages = all.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2)
}

fn code_blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let blocks = page.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Those of a shell line, up to its comment.
fn words(line: &str) -> Vec<String> {
    let mut quote = None;
    let is_gap = |letter: char| {
        match quote {
            None if "'\"".contains(letter) => quote = Some(letter),
            Some(open) if open == letter => quote = None,
            _ => {}
        }
        letter == ' ' && quote.is_none()
    };
    let words = line.split(is_gap).filter(|word| !word.is_empty()).take_while(|word| !word.starts_with('#'));
    words.map(|word| word.trim_matches('\'').into()).collect()
}

/// As GitHub makes them of headings.
fn anchors(page: &str) -> Vec<String> {
    let headings = prose(page).flat_map(str::lines).filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|&letter| letter.is_alphanumeric() || "-_".contains(letter)).collect()
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut links, mut broken) = (0, Vec::new());
    for (path, page) in pages() {
        let targets = prose(&page).flat_map(|text| text.split("](").skip(1)).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || anchors(&std::fs::read_to_string(&file).unwrap()).iter().any(|its| its == anchor);
            if !file.exists() || !anchor.is_empty() && !has_heading() {
                broken.push(format!("{}: {target}", path.display()));
            }
            links += 1;
        }
    }
    assert!(links > 100 && broken.is_empty(), "of {links} links: {broken:#?}");
}

#[test]
fn every_command_has_valid_arguments() {
    let (mut commands, mut refused) = (0, Vec::new());
    for (path, page) in pages() {
        let typed =
            code_blocks(&page, "console").into_iter().flat_map(str::lines).filter_map(|it| it.strip_prefix("$ "));
        for line in code_blocks(&page, "sh").into_iter().flat_map(str::lines).chain(typed) {
            let words = words(line);
            let is_before_command = |word: &str| ["sudo", "|", "--"].contains(&word) || word.contains('=');
            let starts = |&at: &usize| words[at] == "sojourn" && (at == 0 || is_before_command(&words[at - 1]));
            let Some(start) = (0..words.len()).find(starts) else { continue };
            let arguments = words[start..].iter().take_while(|word| !word.starts_with(['>', '|', '&']));
            let error = Cli::try_parse_from(arguments).err().filter(|error| error.kind() != ErrorKind::DisplayHelp);
            refused.extend(error.map(|error| format!("{}: {line}: {error}", path.display())));
            commands += 1;
        }
    }
    assert!(commands > 50 && refused.is_empty(), "of {commands} commands: {refused:#?}");
}

#[test]
fn every_example_of_config_is_valid() {
    let (file, mut examples) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for (path, page) in pages() {
        for example in code_blocks(&page, "yaml").into_iter().filter(|it| !it.starts_with("# values.yaml")) {
            std::fs::write(&file, example).unwrap();
            let loaded = sojourn_config::Config::load(Some(file.path()), |_| None, []);
            assert!(loaded.is_ok(), "{}: {example}{:?}", path.display(), loaded.err());
            examples += 1;
        }
    }
    assert!(examples > 5);
}
