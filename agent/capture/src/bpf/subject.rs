//! Puts into words the file or peer that a program found.

use sojourn_abi::*;
use sojourn_model::text;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub fn describe(subject: &Subject) -> Option<Arc<str>> {
    let all = subject.bytes.as_flattened();
    let found = &all[..all.len().min(subject.length as usize)];
    let peer = |address: IpAddr| SocketAddr::new(address.to_canonical(), u16::from_be_bytes([all[0], all[1]]));
    let inode = u64::from_ne_bytes(*all.first_chunk()?);
    let described: Vec<u8> = match subject.found {
        FOUND_TEXT => text::until_nul(found).into(),
        FOUND_NAMES | FOUND_SOME_NAMES => {
            let names: Vec<_> = found.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty()).collect();
            [if subject.found == FOUND_NAMES { "/" } else { "…/" }.as_bytes(), &names.join(&b'/')].concat()
        }
        FOUND_IPV4 => peer((*all[2..].first_chunk::<4>()?).into()).to_string().into(),
        FOUND_IPV6 => peer((*all[2..].first_chunk::<16>()?).into()).to_string().into(),
        // After the address family, a path or else a NUL and an abstract name.
        FOUND_UNIX => match found.get(2..)? {
            [0, name @ ..] => [b"unix:@", name].concat(),
            path => [b"unix:", text::until_nul(path)].concat(),
        },
        FOUND_PIPE => format!("pipe:[{inode}]").into(),
        FOUND_SOCKET => format!("socket:[{inode}]").into(),
        _ => return None,
    };
    Some(text::clean(&described, text::MAX_LABEL))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_path_is_marked_and_a_hostile_one_stays_text() {
        for (found, bytes, expected) in [
            (FOUND_NAMES, &b"a\x1b\0tmp\0"[..], r"/tmp/a\u{1b}"),
            (FOUND_SOME_NAMES, b"b\0a\0", "…/a/b"),
            (FOUND_UNIX, b"\x01\0\0bus", "unix:@bus"),
            (FOUND_IPV6, b"\0\x50\0\0\0\0\0\0\0\0\0\0\xff\xff\x7f\0\0\x01", "127.0.0.1:80"),
        ] {
            let mut subject = Subject { found, length: bytes.len() as u32, bytes: [[b'x'; SUBJECT_BYTES]; 2] };
            subject.bytes[0][..bytes.len()].copy_from_slice(bytes);
            assert_eq!(describe(&subject).as_deref(), Some(expected));
        }
    }
}
