//! The kernels on which reading user memory from BPF can deadlock.
//!
//! With `CONFIG_HARDENED_USERCOPY`, they check each copy under a lock that the interrupted code may hold. Commit
//! d319f344561d ("mm: Fix copy_from_user_nofault()") ended that in 6.1.36, 6.3.10 and 6.4.

type Version = (u32, u32, u32);

fn parse(text: &str) -> Option<Version> {
    let mut numbers = text.split(|character: char| !character.is_ascii_digit() && character != '.').next()?.split('.');
    let mut next = || numbers.next()?.parse().ok();
    Some((next()?, next()?, next().unwrap_or(0)))
}

/// Debian has the patch level in `uname -v`, and Ubuntu in `/proc/version_signature`. Where neither tells, the
/// release's own counts; a vendor's `.0` then errs on the safe side.
pub(super) fn upstream_version(release: &str, uname_version: &str, signature: &str) -> Version {
    let stated = parse(release).unwrap_or_default();
    let debian = uname_version.split_once("Debian ").map(|(_, rest)| rest);
    let ubuntu = signature.split_whitespace().nth(2);
    let same_series = |found: &Version| (found.0, found.1) == (stated.0, stated.1);
    [debian, ubuntu].into_iter().flatten().filter_map(parse).find(same_series).unwrap_or(stated)
}

pub(super) fn is_affected(version: Version) -> bool {
    ((5, 19, 0)..(6, 1, 36)).contains(&version) || ((6, 2, 0)..(6, 3, 10)).contains(&version)
}

/// Red Hat backports both the check and its fix, and keeps the version. RHEL 9.0 is older than the check, and from 9.6
/// its BPF is that of Linux 6.12. Of the builds between those, and of RHEL 8, we don't know.
pub(super) fn may_be_backported(release: &str) -> bool {
    let build = |series| release.strip_prefix(series)?.split('.').next()?.parse::<u32>().ok();
    release.contains(".el")
        && (build("4.18.0-").is_some() || build("5.14.0-").is_some_and(|it| (71..570).contains(&it)))
}

/// True only if the kernel's config can be read, and says so.
pub(super) fn hardening_is_off() -> bool {
    procfs::kernel_config().is_ok_and(|config| !config.is_empty() && !config.contains_key("CONFIG_HARDENED_USERCOPY"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_that_deadlock_are_known_by_their_upstream_version() {
        for (release, uname_version, signature, affected) in [
            ("5.18.19", "#1 SMP", "", false),
            ("5.19.0", "#1 SMP", "", true),
            ("6.0.12-300.fc37.x86_64", "#1 SMP", "", true),
            ("6.1.35", "#1 SMP", "", true),
            ("6.1.36", "#1 SMP", "", false),
            ("6.1.58+", "#1 SMP", "", false),
            ("6.2.16", "#1 SMP", "", true),
            ("6.3.9-arch1-1", "#1 SMP", "", true),
            ("6.3.10", "#1 SMP", "", false),
            ("6.4-rc7", "#1 SMP", "", false),
            ("6.1.0-9-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)", "", true),
            ("6.1.0-10-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.38-2 (2023-07-27)", "", false),
            ("6.1.0-1036-oem", "#36-Ubuntu SMP", "Ubuntu 6.1.0-1036.36-oem 6.1.70\n", false),
            ("6.1.0-1036-oem", "#36-Ubuntu SMP", "", true),
            ("6.2.0-39-generic", "#40-Ubuntu SMP", "Ubuntu 6.2.0-39.40-generic 6.2.16\n", true),
            ("5.15.0-91-generic", "#101-Ubuntu SMP", "Ubuntu 5.15.0-91.101-generic 5.15.131\n", false),
        ] {
            assert_eq!(is_affected(upstream_version(release, uname_version, signature)), affected, "{release}");
        }
    }

    #[test]
    fn red_hats_builds_that_may_have_the_check_without_its_fix_are_not_trusted() {
        for (release, is_unknown) in [
            ("4.18.0-553.16.1.el8_10.x86_64", true),
            ("5.14.0-70.13.1.el9_0.x86_64", false),
            ("5.14.0-362.8.1.el9_3.x86_64", true),
            ("5.14.0-503.el9.aarch64", true),
            ("5.14.0-570.12.1.el9_6.x86_64", false),
            ("5.15.0-200.131.27.el9uek.x86_64", false),
            ("5.14.0-1054-oem", false),
        ] {
            assert_eq!(may_be_backported(release), is_unknown, "{release}");
        }
    }
}
