//! The one gate for text that comes from a profiled process or a foreign file.

use std::sync::Arc;

/// The longest label value, in bytes.
pub const MAX_LABEL: usize = 256;
/// The longest function name or path, in bytes.
pub const MAX_NAME: usize = 2048;

const ELLIPSIS: char = '…';

/// Makes `bytes` safe to print: valid UTF-8 of at most `limit` bytes, with nothing that a terminal would obey.
///
/// Bad bytes and control characters become escapes, so that two different names stay different. A cut ends in `…`.
pub fn clean(bytes: &[u8], limit: usize) -> Arc<str> {
    let is_plain = bytes.len() <= limit && bytes.iter().all(|byte| (b' '..=b'~').contains(byte));
    if let Some(plain) = is_plain.then(|| str::from_utf8(bytes).ok()).flatten() {
        return plain.into();
    }
    let mut text = String::new();
    // Escaping never shortens, so the rest would be cut anyway. The margin keeps a last character whole.
    for chunk in bytes[..bytes.len().min(limit + 4)].utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_hazard(character) {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit.saturating_sub(ELLIPSIS.len_utf8())));
        text.push(ELLIPSIS);
    }
    text.into()
}

/// Control characters, line separators, direction overrides, and the two code points that XML forbids.
fn is_hazard(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// The part of a C string before its terminator.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// The last part of a path.
pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Lower-case hexadecimal digits, as build ids are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

/// Decodes a text file as editors save it: UTF-8 with or without a byte order mark, or UTF-16 with one.
pub fn decode_file(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn escapes_and_bad_bytes_stay_visible() {
        assert_eq!(&*clean(b"a\x1b[2J\nb\xff", 64), r"a\u{1b}[2J\nb\xff");
        assert_eq!(&*clean("naïve<T>".as_bytes(), 64), "naïve<T>");
        assert_eq!(&*clean(b"abcdefghij", 8), "abcde…");
    }

    #[test]
    fn byte_order_marks_are_understood() {
        assert_eq!(decode_file(b"\xef\xbb\xbfa"), "a");
        assert_eq!(decode_file(b"\xff\xfea\0"), "a");
        assert_eq!(decode_file(b"\xfe\xff\0a"), "a");
    }

    proptest! {
        #[test]
        fn clean_text_is_bounded_harmless_and_stable(bytes: Vec<u8>, limit in 3..80usize) {
            let text = clean(&bytes, limit);
            prop_assert!(text.len() <= limit);
            prop_assert!(!text.chars().any(char::is_control));
            prop_assert_eq!(clean(text.as_bytes(), limit), text);
        }
    }
}
