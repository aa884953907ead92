//! A partition's bound comes from the provider as SQL. This reads it, and writes it anew from
//! constants alone.

use crate::quote;

const KEYWORDS: [&str; 14] = [
    "for",
    "values",
    "in",
    "from",
    "to",
    "with",
    "modulus",
    "remainder",
    "default",
    "minvalue",
    "maxvalue",
    "null",
    "true",
    "false",
];
/// Those that a list follows. After any other, a parenthesis would make a call.
const BEFORE_LIST: [&str; 4] = ["in", "from", "to", "with"];

/// `None` if it holds anything but keywords, numbers and strings.
pub fn rebuild(bound: &str) -> Option<String> {
    let (mut rest, mut tokens) = (bound.trim_start(), Vec::<String>::new());
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '(' if tokens
                .last()
                .is_some_and(|last| BEFORE_LIST.contains(&last.as_str())) =>
            {
                1
            }
            ')' | ',' => 1,
            '\'' => string_length(rest)?,
            _ => rest
                .find(|c: char| !c.is_ascii_alphanumeric() && c != '.')
                .unwrap_or(rest.len()),
        };
        let (token, after) = rest.split_at(length);
        let word = token.to_ascii_lowercase();
        let is_number = first.is_ascii_digit() && token.parse::<f64>().is_ok();
        tokens.push(match first {
            '\'' => quote::literal(&token[1..length - 1].replace("''", "'")),
            '(' | ')' | ',' if length == 1 => word,
            _ if is_number || KEYWORDS.contains(&word.as_str()) => word,
            _ => return None,
        });
        rest = after.trim_start();
    }
    Some(tokens.join(" "))
}

/// With both its quotes.
fn string_length(text: &str) -> Option<usize> {
    let mut end = 0;
    loop {
        end += text[end + 1..].find('\'')? + 2;
        if !text[end..].starts_with('\'') {
            return Some(end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_bound_is_read() {
        for (bound, rebuilt) in [
            ("DEFAULT", "default"),
            (
                "FOR VALUES FROM (MINVALUE, 1.5) TO ('-3', MAXVALUE)",
                "for values from ( minvalue , 1.5 ) to ( E'-3' , maxvalue )",
            ),
            (
                r"FOR VALUES IN ('it''s \', '', NULL, true)",
                r"for values in ( E'it''s \\' , E'' , null , true )",
            ),
            (
                "FOR VALUES WITH (modulus 4, remainder 0)",
                "for values with ( modulus 4 , remainder 0 )",
            ),
        ] {
            assert_eq!(rebuild(bound).as_deref(), Some(rebuilt));
        }
    }

    #[test]
    fn an_expression_is_refused() {
        for bound in [
            "FOR VALUES IN (f())",
            "FOR VALUES IN (modulus(1))",
            "DEFAULT; DROP TABLE t",
            "FOR VALUES IN ('a'::t)",
            "FOR VALUES IN ('a",
            "é",
        ] {
            assert_eq!(rebuild(bound), None, "{bound}");
        }
    }
}
