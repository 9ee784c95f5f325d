//! The points that match a pattern, each with its fields.

use super::files::{self, FileName};
use super::{parameters::Parameters, plans};
use sojourn_binary::{Binary, Files};
use sojourn_capture::Target;
use sojourn_capture::probes::{
    Argument, Functions, Location, Signature, Tracepoints, Types, is_hazardous, unknown_signature,
};
use sojourn_config::probes::{KernelMeans, Point};
use sojourn_symbols::points::Symbol;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub struct Listed {
    /// As a spec names it.
    pub point: String,
    pub fields: Vec<Argument>,
}

/// Lists what matches in a binary, given the name of its file and a pattern.
type InFile = fn(&Arc<Binary>, &str, &str) -> Result<Vec<Listed>, String>;

/// Whether `name` is `pattern`, in which each `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let (first, last) = (parts.next().unwrap_or_default(), parts.next_back());
    let inner = name
        .strip_prefix(first)
        .and_then(|rest| last.map_or(rest.is_empty().then_some(""), |it| rest.strip_suffix(it)));
    inner.and_then(|inner| parts.try_fold(inner, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

fn tracepoints(pattern: &str) -> Result<Vec<Listed>, String> {
    let all = Tracepoints::open()?;
    let mut names = all.names()?;
    names.retain(|name| matches(pattern, name) && !is_hazardous(name));
    names.sort();
    names.into_iter().map(|point| Ok(Listed { fields: all.find(&point)?.arguments, point })).collect()
}

fn kernel_functions(pattern: &str, means: KernelMeans) -> Vec<Listed> {
    let (functions, mut namesakes) = (Functions::default(), BTreeMap::<&str, usize>::new());
    for name in functions.names("").filter(|name| matches(pattern, name) && !is_hazardous(name)) {
        *namesakes.entry(name).or_default() += 1;
    }
    let types = functions.types();
    let prototypes: HashMap<_, _> = types.into_iter().flat_map(Types::functions).collect();
    let listed = |name: &str| {
        let known = types.zip(prototypes.get(name)).and_then(|(types, &id)| types.signature(id, means));
        let Signature { arguments, result } = known.unwrap_or_else(unknown_signature);
        Listed { point: format!("kernel:{name}"), fields: arguments.into_iter().chain(result).collect() }
    };
    namesakes.into_iter().filter(|&(_, count)| count == 1).map(|(name, _)| listed(name)).collect()
}

fn user_functions(binary: &Arc<Binary>, file: &str, pattern: &str) -> Result<Vec<Listed>, String> {
    let pattern = Arc::<str>::from(pattern);
    let mut found = plans::symbols(binary, "", move |name| matches(&pattern, name))?;
    // A cold part is no function's beginning.
    found.retain(|symbol| plans::is_function(symbol) && !symbol.name.contains(".cold"));
    found.dedup_by(|a, b| a.name == b.name);
    let listed = |(symbol, Parameters { mut arguments, result, untyped }): (&Symbol, Parameters)| {
        // Where its parameters are known, the registers that are left over are of no interest.
        if untyped.len() <= arguments.len() && !arguments.iter().any(|it| matches!(it.location, Location::Beyond(_))) {
            arguments.retain(|it| !untyped.contains(&it.name));
        }
        Listed {
            point: format!("uprobe:{file}:{}", symbol.name),
            fields: arguments.into_iter().chain(result).collect(),
        }
    };
    Ok(found.iter().zip(Parameters::of(binary, &found, true)).map(listed).collect())
}

fn markers(binary: &Arc<Binary>, file: &str, pattern: &str) -> Result<Vec<Listed>, String> {
    let all = plans::markers(binary)?.into_iter().map(|it| (format!("{}:{}", it.provider, it.name), it));
    let found: BTreeMap<_, _> = all.filter(|(name, it)| matches(pattern, name) || matches(pattern, &it.name)).collect();
    // Only the types are shown, so no symbol is looked up.
    let fields = |operands| sojourn_capture::probes::marker_arguments(operands, &|_| Some(0));
    Ok(found
        .iter()
        .map(|(name, it)| Listed { point: format!("usdt:{file}:{name}"), fields: fields(&it.operands) })
        .collect())
}

/// The names in `pattern` may hold `*`. A file is looked for among those that `target` has mapped, and then here.
pub fn list(pattern: &Point, target: Option<&Target>) -> Result<Vec<Listed>, String> {
    let in_file = |file: &str, list: InFile, pattern: &str| {
        let (files, name) = (Files::default(), FileName::new(file));
        let of_process = |pid| {
            let region = files::mapped(&files, pid).into_iter().find(|region| name.matches(&region.path))?;
            files.open(pid, &region).wait()?
        };
        let mapped = target.into_iter().flat_map(Target::present_processes).find_map(of_process);
        let binary = mapped.or_else(|| Some(name.open_own(&files)?.1)).ok_or_else(|| name.why_missing())?;
        list(&binary, file, pattern).map_err(|problem| format!("{file}: {problem}"))
    };
    match pattern {
        Point::Tracepoint { begin, .. } => tracepoints(begin),
        Point::Kernel { function, means } => Ok(kernel_functions(function, means.unwrap_or(KernelMeans::Fentry))),
        Point::User { file, function, .. } => in_file(file, user_functions, function),
        Point::Marker { file, begin, .. } => in_file(file, markers, begin),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        let names = ["a", "aa", "aba", "abca", "b"];
        for (pattern, expected) in
            [("a", "a"), ("a*a", "aa aba abca"), ("*b*", "aba abca b"), ("a*b*c*", "abca"), ("a?", "")]
        {
            assert_eq!(names.into_iter().filter(|name| matches(pattern, name)).collect::<Vec<_>>().join(" "), expected);
        }
    }
}
