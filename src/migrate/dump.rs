//! A schema as `pg_dump` has it: a list of entries, in an order in which they can be run. Plain Rust.

use rustc_hash::FxHashMap;

/// A catalog and an OID in it.
pub(super) type Address = (u32, u32);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Entry {
    /// Its number in the archive.
    pub id: u32,
    /// Of its object, or else of the first that it depends on.
    pub address: Address,
    /// As `pg_restore --list` shows it, such as `FK CONSTRAINT`.
    pub kind: String,
    /// It is the same in both databases, and is what users are shown.
    pub label: String,
    /// The tablespace and access method in force.
    pub settings: String,
    pub sql: String,
    /// It belongs after the rows.
    pub is_late: bool,
    /// It would act on the migration's own work, and so comes with the switch: default privileges on
    /// the objects that are restored, and a check that is not valid on the rows that are copied again.
    pub is_last: bool,
}

const LATE: [&str; 12] = [
    "INDEX",
    "INDEX ATTACH",
    "CONSTRAINT",
    "FK CONSTRAINT",
    "CHECK CONSTRAINT",
    "TRIGGER",
    "EVENT TRIGGER",
    "RULE",
    "POLICY",
    "ROW SECURITY",
    "STATISTICS",
    "DEFAULT ACL",
];

impl Entry {
    /// Whether changes find their rows by it, so that it must come before them.
    pub fn is_key(&self) -> bool {
        self.primary_key().is_some() || self.sql.contains(" REPLICA IDENTITY USING INDEX ")
    }

    /// For a primary key: the statement up to its table's name, its own name, and its definition.
    pub fn primary_key(&self) -> Option<[&str; 3]> {
        let (table, rest) = self.sql.split_once("\n    ADD CONSTRAINT ")?;
        let (name, definition) = rest.split_once(" PRIMARY KEY (")?;
        (self.kind == "CONSTRAINT").then_some([table, name, definition.lines().next()?])
    }

    /// Whether it reads a whole table.
    pub fn is_heavy(&self) -> bool {
        LATE[..5].contains(&self.kind.as_str())
    }

    /// It would act on the provider's changes a second time.
    pub fn fires_on_replica(&self) -> bool {
        let words = [" ENABLE ALWAYS ", " ENABLE REPLICA "];
        self.kind == "TRIGGER" && words.iter().any(|it| self.sql.contains(it))
    }

    pub fn may_hold_password(&self) -> bool {
        ["USER MAPPING", "SERVER"].contains(&self.kind.as_str())
    }
}

/// Reads what `pg_restore --verbose` writes.
pub(super) fn parse(script: &str) -> Vec<Entry> {
    let end = script.rfind("\n-- Completed on ").unwrap_or(script.len());
    let mut parts = script[..end].split("\n--\n-- TOC entry ");
    let mut settings = [String::new(), String::new()];
    take_settings(parts.next().unwrap_or_default(), &mut settings);
    let mut entries: Vec<Entry> = Vec::new();
    let mut places = FxHashMap::<u32, usize>::default();
    let mut namesakes = FxHashMap::<String, u32>::default();
    for part in parts {
        let Some((mut entry, dependencies, body)) = read_head(part) else {
            // It only looks like an entry, in the body of a function.
            if let Some(last) = entries.last_mut() {
                last.sql += &format!("\n--\n-- TOC entry {}", take_settings(part, &mut settings));
            }
            continue;
        };
        entry.settings = settings.concat();
        entry.sql = take_settings(body, &mut settings).trim_start().to_owned();
        entry.is_last = entry.kind == "DEFAULT ACL"
            || (entry.kind == "CHECK CONSTRAINT" && entry.sql.ends_with(" NOT VALID;"));
        for needed in dependencies.iter().filter_map(|id| places.get(id)) {
            entry.is_last |= entries[*needed].is_last;
            entry.is_late |= entries[*needed].is_late;
            if entry.address.1 == 0 {
                entry.address = entries[*needed].address;
            }
        }
        // Operators of one name differ only in their arguments.
        let count = namesakes.entry(entry.label.clone()).or_default();
        *count += 1;
        if *count > 1 {
            entry.label += &format!(" ({count})");
        }
        places.insert(entry.id, entries.len());
        entries.push(entry);
    }
    entries.retain(|it| !it.label.to_lowercase().ends_with("extension pg_inflow"));
    entries
}

/// Returns the text without the lines at its end that set something for the next entry.
fn take_settings<'a>(mut text: &'a str, settings: &mut [String; 2]) -> &'a str {
    let names = [
        "SET default_tablespace = ",
        "SET default_table_access_method = ",
    ];
    loop {
        text = text.trim_end();
        let (rest, last) = text.rsplit_once('\n').unwrap_or(("", text));
        match names.iter().position(|name| last.starts_with(name)) {
            Some(place) => (settings[place], text) = (last.to_owned(), rest),
            None => return text,
        }
    }
}

fn read_head(part: &str) -> Option<(Entry, Vec<u32>, &str)> {
    let (head, body) = part.split_once("\n--\n")?;
    let numbers = |line: &str| -> Vec<u32> {
        let words = line.split(|it: char| !it.is_ascii_digit());
        words.filter_map(|it| it.parse().ok()).collect()
    };
    let line = |start: &str| head.lines().find_map(|it| it.strip_prefix(start));
    let [id, class, oid] = numbers(head.lines().next()?)[..] else {
        return None;
    };
    let (name, rest) = line("-- Name: ")?.rsplit_once("; Type: ")?;
    let (kind, rest) = rest.split_once("; Schema: ")?;
    let schema = rest.rsplit_once("; Owner: ")?.0;
    let label = match (schema, kind) {
        ("-", "ACL" | "COMMENT") => format!("{} on {name}", kind.to_lowercase()),
        (_, "ACL" | "COMMENT") => format!("{} on {name} in {schema}", kind.to_lowercase()),
        ("-", _) => format!("{} {name}", kind.to_lowercase()),
        _ => format!("{} {schema}.{name}", kind.to_lowercase()),
    };
    let entry = Entry {
        id,
        address: (class, oid),
        kind: kind.to_owned(),
        label,
        is_late: LATE.contains(&kind),
        ..Entry::default()
    };
    Some((
        entry,
        line("-- Dependencies:").map(numbers).unwrap_or_default(),
        body,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_get_their_settings_and_the_lateness_of_what_they_need() {
        let script = "SET a = 1;\n\nSET default_tablespace = '';\n\n--\n-- TOC entry 5 (class 1259 OID 7)\n\
            -- Name: t; Type: TABLE; Schema: s; Owner: o\n--\n\nCREATE t;\n\nSET default_tablespace = x;\n\n\
            --\n-- TOC entry 6 (class 1259 OID 8)\n-- Name: i; Type: INDEX; Schema: s; Owner: o; Tablespace: x\n--\n\n\
            CREATE i;\n\n\n--\n-- TOC entry 9 (class 0 OID 0)\n-- Dependencies: 6\n\
            -- Name: INDEX i; Type: COMMENT; Schema: s; Owner: o\n--\n\nCOMMENT;\n\n-- Completed on today\n";
        let entries = parse(script);
        let seen = entries.iter().map(|it| {
            (
                &*it.label,
                it.address.1,
                &*it.settings,
                &*it.sql,
                it.is_late,
            )
        });
        let expected = [
            (
                "table s.t",
                7,
                "SET default_tablespace = '';",
                "CREATE t;",
                false,
            ),
            (
                "index s.i",
                8,
                "SET default_tablespace = x;",
                "CREATE i;",
                true,
            ),
            (
                "comment on INDEX i in s",
                8,
                "SET default_tablespace = x;",
                "COMMENT;",
                true,
            ),
        ];
        assert_eq!(Vec::from_iter(seen), expected);
    }
}
