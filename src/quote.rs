//! Puts users' text into SQL as text. Each result is right in every version and under every
//! setting.

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", identifier(schema), identifier(name))
}

pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// Replication commands have a grammar of their own, in which a backslash is plain.
pub fn replication_literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Joins what `quote` makes of each item, with commas.
pub fn list<T>(items: impl IntoIterator<Item = T>, quote: impl FnMut(T) -> String) -> String {
    items.into_iter().map(quote).collect::<Vec<_>>().join(", ")
}

/// In bytes. The server cuts a longer identifier short.
pub const LONGEST_NAME: usize = 63;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_backslashes_cannot_end_the_text() {
        assert_eq!(qualified("a\"b", "c.d"), r#""a""b"."c.d""#);
        assert_eq!(literal(r"it's \'"), r"E'it''s \\'''");
        assert_eq!(replication_literal(r"it's \"), r"'it''s \'");
    }
}
