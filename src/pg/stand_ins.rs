//! Characters that stand for the bytes of a database's text which have no Unicode equivalent.
//!
//! `SQL_ASCII` holds any bytes, and `WIN1252` five that mean nothing. A value that passes through a
//! Rust string must come back with them, so each becomes a private-use character, and back again.

const FIRST: u32 = 0x10_FF00;
/// The first byte of each of them in UTF-8.
const LEAD: u8 = 0xF4;

/// `bytes` must hold no ASCII, which every encoding shares.
pub fn standing_for(bytes: &[u8]) -> impl Iterator<Item = char> {
    bytes
        .iter()
        .filter_map(|&byte| char::from_u32(FIRST + u32::from(byte)))
}

fn byte_of(character: char) -> Option<u8> {
    let byte = u8::try_from(u32::from(character).checked_sub(FIRST)?).ok()?;
    (!byte.is_ascii()).then_some(byte)
}

#[inline]
pub fn are_in(text: &str) -> bool {
    text.as_bytes().contains(&LEAD) && text.chars().any(|it| byte_of(it).is_some())
}

/// Reads bytes of no known encoding as UTF-8, as far as they are that.
pub fn read(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match byte_of(character) {
                // One that was stored as such must not come back as the byte that it stands for.
                Some(_) => text.extend(standing_for(character.encode_utf8(&mut [0; 4]).as_bytes())),
                None => text.push(character),
            }
        }
        text.extend(standing_for(chunk.invalid()));
    }
    text
}

/// Puts the bytes back, and has `convert` append the text between them.
pub fn restore(text: &str, mut convert: impl FnMut(&str, &mut Vec<u8>)) -> Vec<u8> {
    let (mut bytes, mut start) = (Vec::with_capacity(text.len()), 0);
    for (at, character) in text.char_indices() {
        if let Some(byte) = byte_of(character) {
            convert(&text[start..at], &mut bytes);
            bytes.push(byte);
            start = at + character.len_utf8();
        }
    }
    convert(&text[start..], &mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back() {
        let alphabet = [b'a', 0x80, 0x8F, 0xA9, 0xBD, 0xBE, 0xBF, 0xC3, LEAD, 0xFF];
        for number in 0..100_000 {
            let bytes = [1, 10, 100, 1000, 10_000].map(|place| alphabet[number / place % 10]);
            let copy = |text: &str, to: &mut Vec<u8>| to.extend(text.as_bytes());
            assert_eq!(restore(&read(&bytes), copy), bytes);
        }
    }

    #[test]
    fn what_is_utf8_stays_readable() {
        assert_eq!(read(b"\xC3\xA9 \xE9"), "é \u{10FFE9}");
    }
}
