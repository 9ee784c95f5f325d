//! Which processes are profiled: the `include` and `exclude` rules.

use crate::relabel::{self, Relabel};
use crate::yaml::{Failure, Node};
use regex_lite::Regex;
use sojourn_model::{Labels, labels};
use std::{fmt, sync::Arc};

pub(crate) const CONDITIONS: [&str; 3] = ["executable", "cgroup", "labels"];
/// The labels that follow from a process's cgroups, and those that follow from its program too.
const OF_CGROUP: [&str; 3] = [labels::SYSTEMD_UNIT, labels::CONTAINER_ID, labels::POD_UID];
const OF_PROGRAM: [&str; 3] = [labels::SERVICE_NAME, labels::SERVICE_VERSION, labels::EXECUTABLE_NAME];

/// All that is decided for each process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub include: Vec<Rule>,
    pub exclude: Vec<Rule>,
    pub relabel: Vec<Relabel>,
}

/// What rules can ask of a process.
pub struct Candidate {
    pub labels: Labels,
    /// Its path, as the process sees it.
    pub executable: Option<Arc<str>>,
    /// A line with its path in each hierarchy.
    pub cgroups: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Included,
    /// As long as it runs this program in these cgroups.
    ProgramExcluded,
    /// Whatever it runs in these cgroups.
    CgroupExcluded,
}

#[derive(Clone, Debug)]
enum MatchField {
    Path,
    Cgroup,
    Label(String),
}

/// It matches when all of its conditions hold.
#[derive(Clone, Debug)]
pub struct Rule {
    conditions: Vec<(MatchField, Regex)>,
    written: String,
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.written)
    }
}

impl MatchField {
    fn follows_from_cgroup(&self) -> bool {
        matches!(self, Self::Cgroup)
            || matches!(self, Self::Label(name) if OF_CGROUP.contains(&&**name) || labels::is_looked_up(name))
    }
}

impl Rule {
    /// The subjects of the conditions that don't hold.
    fn unmet(&self, process: &Candidate) -> impl Iterator<Item = &MatchField> {
        let holds = |(subject, pattern): &&(MatchField, Regex)| match subject {
            MatchField::Path => process.executable.as_deref().is_some_and(|path| pattern.is_match(path)),
            MatchField::Cgroup => process.cgroups.lines().any(|path| pattern.is_match(path)),
            MatchField::Label(name) => pattern.is_match(process.labels.get(name).unwrap_or_default()),
        };
        self.conditions.iter().filter(move |condition| !holds(condition)).map(|(subject, _)| subject)
    }
}

impl Rules {
    pub fn selects(&self) -> bool {
        !self.include.is_empty() || !self.exclude.is_empty()
    }

    /// Whether a process's fate can depend on what the API server or its runtime says.
    pub fn need_metadata(&self) -> bool {
        let is_told =
            |name: &str| labels::is_looked_up(name) || [labels::SERVICE_NAME, labels::SERVICE_VERSION].contains(&name);
        let mut conditions = self.include.iter().chain(&self.exclude).flat_map(|rule| &rule.conditions);
        conditions.any(|(subject, _)| matches!(subject, MatchField::Label(name) if is_told(name)))
            || self.relabel.iter().any(Relabel::can_drop)
    }

    /// Each rule's key and text. `matched` below has a flag for each, in this order.
    pub fn names(&self) -> Vec<(String, String)> {
        fn of(key: &str, rules: &[impl ToString]) -> Vec<(String, String)> {
            rules.iter().enumerate().map(|(nth, rule)| (format!("{key}[{nth}]"), rule.to_string())).collect()
        }
        [of("include", &self.include), of("exclude", &self.exclude), of("relabel", &self.relabel)].concat()
    }

    pub fn judge(&self, process: &Candidate, matched: &mut [bool]) -> Verdict {
        let rules = self.include.iter().chain(&self.exclude);
        let matches: Vec<_> = rules.map(|rule| rule.unmet(process).next().is_none()).collect();
        matched.iter_mut().zip(&matches).for_each(|(ever, now)| *ever |= now);
        let (included, excluded) = matches.split_at(self.include.len());
        let is_unwanted = !included.is_empty() && !included.contains(&true);

        let by_cgroup_alone = |(rule, &matches): (&Rule, &bool)| {
            matches && rule.conditions.iter().all(|(subject, _)| subject.follows_from_cgroup())
        };
        if self.exclude.iter().zip(excluded).any(by_cgroup_alone)
            || (is_unwanted && self.include.iter().all(|rule| rule.unmet(process).any(MatchField::follows_from_cgroup)))
        {
            return Verdict::CgroupExcluded;
        }
        if is_unwanted || excluded.contains(&true) { Verdict::ProgramExcluded } else { Verdict::Included }
    }

    /// A process's labels after relabelling, unless that drops it.
    pub fn relabel(&self, labels: Labels, matched: &mut [bool]) -> Option<Labels> {
        relabel::apply(&self.relabel, labels, &mut matched[self.include.len() + self.exclude.len()..])
    }
}

/// `*` is any text and `?` any character. `ending` is a regular expression.
fn pattern(node: &Node, key: &str, glob: &str, ending: &str) -> Result<Regex, Failure> {
    let body = regex_lite::escape(glob).replace(r"\*", ".*").replace(r"\?", ".");
    Regex::new(&format!("(?s)^{body}{ending}$")).or_else(|error| node.refuse(format!("{key}: {error}")))
}

/// As `/proc/PID/cgroup` has it, also if it was written as a folder of the cgroup filesystem.
fn cgroup_path(written: &str) -> String {
    const HIERARCHIES: [&str; 6] = ["unified", "systemd", "cpu", "cpu,cpuacct", "memory", "pids"];
    let path = match written.strip_prefix("/sys/fs/cgroup/") {
        Some(rest) => {
            rest.split_once('/').filter(|(first, _)| HIERARCHIES.contains(first)).map_or(rest, |(_, rest)| rest)
        }
        None => written,
    };
    // A pattern that starts with a name may match it at any depth.
    let start = if written.starts_with('/') { "/" } else { "*/" };
    format!("{start}{}", path.trim_matches('/')).trim_end_matches('/').into()
}

fn read_rule(key: &str, node: &Node) -> Result<Rule, Failure> {
    let mut conditions = Vec::new();
    for (name, value) in node.pairs(key)? {
        let key = format!("{key}.{name}");
        let text = || match value.text(&key)?.trim() {
            "" => value.refuse(format!("{key}: the value is empty")),
            text => Ok(text),
        };
        match &**name {
            "executable" => {
                let subject = if text()?.contains('/') {
                    MatchField::Path
                } else {
                    MatchField::Label(labels::EXECUTABLE_NAME.into())
                };
                conditions.push((subject, pattern(value, &key, text()?, "")?));
            }
            "cgroup" => conditions.push((MatchField::Cgroup, pattern(value, &key, &cgroup_path(text()?), "(/.*)?")?)),
            "labels" => {
                for (name, glob) in value.pairs(&key)? {
                    let (known, name) =
                        ([&OF_PROGRAM[..], &OF_CGROUP, &labels::LOOKED_UP].concat(), labels::plain(name));
                    if !known.contains(&&*name) && !labels::is_looked_up(&name) {
                        return glob
                            .refuse(format!("{key}: a process has no label {name:?}; it has {}", known.join(", ")));
                    }
                    conditions.push((MatchField::Label(name), pattern(glob, &key, glob.text(&key)?, "")?));
                }
            }
            _ => return value.refuse(format!("unknown key {key:?}; expected one of {}", CONDITIONS.join(", "))),
        }
    }
    if conditions.is_empty() {
        return node.refuse(format!("{key}: a rule needs one of {}", CONDITIONS.join(", ")));
    }
    Ok(Rule { conditions, written: node.to_json().to_string() })
}

pub(crate) fn read(key: &str, list: &Node) -> Result<Vec<Rule>, Failure> {
    crate::rule_list::each(key, list, read_rule)
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};
    use crate::tests::parse;

    #[test]
    fn each_kind_of_rule_gives_its_verdict() {
        let process = Candidate {
            labels: Labels::from_iter([
                (labels::SERVICE_NAME, "shop"),
                (labels::EXECUTABLE_NAME, "java"),
                (labels::SYSTEMD_UNIT, "shop.service"),
            ]),
            executable: Some("/opt/jdk/bin/java".into()),
            cgroups: "/\n/system.slice/shop.service/main".into(),
        };
        for (rules, verdict) in [
            ("exclude: [executable: java]", ProgramExcluded),
            ("exclude: [executable: jav]", Included),
            ("exclude: [executable: 'j.va']", Included),
            ("exclude: [executable: '/opt/*/j?va']", ProgramExcluded),
            ("exclude: [cgroup: /system.slice/]", CgroupExcluded),
            ("exclude: [cgroup: /system]", Included),
            ("exclude: [cgroup: /shop.service]", Included),
            ("exclude: [cgroup: shop.service]", CgroupExcluded),
            ("exclude: [cgroup: /sys/fs/cgroup/unified/system.slice/s*.service]", CgroupExcluded),
            ("exclude: [{cgroup: /system.slice, executable: java}]", ProgramExcluded),
            ("exclude: [{cgroup: /system.slice, executable: sh}]", Included),
            ("exclude: [labels: {container_id: ''}]", CgroupExcluded),
            ("include: [labels: {k8s.namespace.name: shop}]", CgroupExcluded),
            ("exclude: [labels: {k8s.pod.label.app.kubernetes.io/name: shop}]", Included),
            ("include: [labels: {service.name: 'sh*'}]", Included),
            ("include: [executable: sh, cgroup: /user.slice]", ProgramExcluded),
            ("include: [{executable: java, cgroup: /user.slice}]", CgroupExcluded),
            ("include: [executable: java]\nexclude: [labels: {service_name: shop}]", ProgramExcluded),
        ] {
            assert_eq!(parse(rules).unwrap().rules.judge(&process, &mut []), verdict, "{rules}");
        }
    }
}
