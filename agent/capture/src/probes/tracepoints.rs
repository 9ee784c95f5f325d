//! The kernel's tracepoints and their fields, as tracefs describes them.

use super::fields::{Argument, Location};
use crate::perf::Tracefs;
use sojourn_config::probes::Type;
use std::fs;

pub struct Tracepoint {
    pub id: u64,
    pub arguments: Vec<Argument>,
}

pub struct Tracepoints(Tracefs);

impl Tracepoints {
    pub fn open() -> Result<Self, String> {
        let usual = Tracefs::USUAL_MOUNT;
        Tracefs::find_or_mount(&[usual]).map(Self).map_err(|error| {
            format!("{usual} can't be read, and mounting tracefs, which needs CAP_SYS_ADMIN, failed: {error}")
        })
    }

    /// Each as `subsystem:name`.
    pub fn names(&self) -> Result<Vec<String>, String> {
        let list = fs::read_to_string(self.0.events.with_file_name("available_events"));
        Ok(list.map_err(|error| format!("cannot list the tracepoints: {error}"))?.lines().map(Into::into).collect())
    }

    pub fn find(&self, name: &str) -> Result<Tracepoint, String> {
        let format = fs::read_to_string(self.0.events.join(name.replace(':', "/")).join("format"));
        let format = format.map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => format!("the kernel has no tracepoint {name}"),
            _ => format!("cannot read the tracepoint {name}: {error}"),
        })?;
        parse(&format, name.starts_with("syscalls:")).ok_or_else(|| format!("the format of {name} has no id"))
    }
}

/// From a line such as `field:char comm[16]; offset:8; size:16; signed:0;`.
fn argument(line: &str, is_syscall: bool) -> Option<Argument> {
    let part = |key: &str| line.split(';').find_map(|part| part.trim().strip_prefix(key));
    let (offset, size): (u16, u16) = (part("offset:")?.parse().ok()?, part("size:")?.parse().ok()?);
    let (declared, name) = part("field:")?.rsplit_once(' ')?;
    let (name, length) = name.split_at(name.find('[').unwrap_or(name.len()));
    let bare = declared.replace("const ", "");
    // A system call's arguments are all said to be unsigned words, whatever they are.
    let is_int = is_syscall && ["int", "pid_t", "clockid_t", "key_t"].contains(&&*bare);
    let is_long = is_syscall && ["long", "off_t", "loff_t"].contains(&&*bare);
    let (natural, location) = match (&*bare, size) {
        ("__data_loc char[]", _) => (Type::Text, Location::PackedText { offset, base: 0 }),
        ("__rel_loc char[]", _) => (Type::Text, Location::PackedText { offset, base: offset.checked_add(size)? }),
        ("char", 1..) if !length.is_empty() => (Type::Text, Location::Text { offset, length: size }),
        _ if !length.is_empty() || bare.contains('[') || ![1, 2, 4, 8].contains(&size) => {
            (Type::Unsigned(8), Location::Beyond("it is neither a single number nor a string".into()))
        }
        _ if bare.contains('*') => (Type::Hexadecimal(8), Location::At(offset)),
        _ if is_int => (Type::Signed(4), Location::At(offset)),
        ("unsigned int", _) => (Type::Unsigned(4), Location::At(offset)),
        _ if is_long || part("signed:") == Some("1") => (Type::Signed(size as u8), Location::At(offset)),
        _ => (Type::Unsigned(size as u8), Location::At(offset)),
    };
    let declared = Some(format!("{}{length}", declared.trim_start_matches("__data_loc ")));
    Some(Argument { declared, points_to_user: is_syscall, ..Argument::new(name, natural, location) })
}

fn parse(format: &str, is_syscall: bool) -> Option<Tracepoint> {
    let id = format.lines().find_map(|line| line.strip_prefix("ID:")?.trim().parse().ok())?;
    let mut arguments: Vec<_> = format.lines().filter_map(|line| argument(line, is_syscall)).collect();
    // A program's record lacks the common fields, and the texts that newer kernels copy for a system call.
    arguments.retain(|it| !(it.name.starts_with("common_") || is_syscall && it.name.starts_with("__")));
    for (nth, argument) in (1..).zip(&mut arguments) {
        argument.alias = Some(if argument.name == "ret" { "retval".into() } else { format!("arg{nth}") });
    }
    Some(Tracepoint { id, arguments })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const FORMAT: &str = "name: x\nID: 7\nformat:
\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;
\tfield:char comm[16];\toffset:8;\tsize:16;\tsigned:0;
\tfield:__data_loc char[] filename;\toffset:24;\tsize:4;\tsigned:0;
\tfield:__u8 saddr[4];\toffset:28;\tsize:4;\tsigned:0;
\tfield:const void * skb;\toffset:32;\tsize:8;\tsigned:0;
\tfield:short nice;\toffset:40;\tsize:2;\tsigned:1;
";

    #[test]
    fn a_format_gives_each_field_its_place_and_type() {
        let Tracepoint { id, arguments } = parse(FORMAT, false).unwrap();
        let found: Vec<_> = arguments.iter().map(|it| (&*it.name, it.natural, it.location.clone())).collect();
        let expected = [
            ("comm", Type::Text, Location::Text { offset: 8, length: 16 }),
            ("filename", Type::Text, Location::PackedText { offset: 24, base: 0 }),
            ("saddr", Type::Unsigned(8), Location::Beyond("it is neither a single number nor a string".into())),
            ("skb", Type::Hexadecimal(8), Location::At(32)),
            ("nice", Type::Signed(2), Location::At(40)),
        ];
        assert_eq!((id, found), (7, expected.into()));
    }

    proptest! {
        #[test]
        fn a_damaged_line_costs_no_other_field(at in 20..FORMAT.len(), junk in "[\\[;: 0-9é]{1,6}") {
            let damaged = format!("{}{junk}{}", &FORMAT[..at], &FORMAT[at..]);
            prop_assert!(parse(&damaged, false).unwrap().arguments.len() >= 4);
        }
    }
}
