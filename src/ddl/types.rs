//! The local type for each of the provider's, made if it is missing and can be.

use pgrx::pg_sys::{self, Oid};

use crate::catalog::{self, run_as_user};
use crate::error::{Result, failure};
use crate::protocol::Malformed;
use crate::provider::Provider;
use crate::provider::definitions::TypeDefinition;
use crate::quote::{self, identifier, literal};

pub struct Types(Vec<TypeDefinition>);

pub fn ensure_schema(name: &str) -> Result<()> {
    // IF NOT EXISTS would ask for the right to create it even where it exists.
    if catalog::run("SELECT FROM pg_namespace WHERE nspname = $1", &[&name])? == 0 {
        run_as_user(&format!("CREATE SCHEMA {}", identifier(name)))?;
    }
    Ok(())
}

fn find_local(remote: &TypeDefinition) -> Result<Option<Oid>> {
    let sql = "SELECT t.oid::int8 FROM pg_type AS t JOIN pg_namespace AS n ON n.oid = typnamespace WHERE (nspname, typname) = ($1, $2)";
    Ok(catalog::first::<u32>(sql, &[&remote.schema, &remote.name])?.map(Oid::from))
}

impl Types {
    pub fn fetch(provider: &mut Provider, types: impl IntoIterator<Item = u32>) -> Result<Types> {
        provider.type_definitions(types).map(Types)
    }

    /// As SQL writes it.
    pub fn name(&self, remote: u32, typmod: i32) -> Result<String> {
        self.name_within(remote, typmod, 0)
    }

    fn name_within(&self, remote: u32, typmod: i32, depth: usize) -> Result<String> {
        catalog::value(
            "SELECT format_type($1, $2::int)",
            &[&self.local_within(remote, depth)?, &i64::from(typmod)],
        )
    }

    pub fn local(&self, remote: u32) -> Result<Oid> {
        self.local_within(remote, 0)
    }

    fn local_within(&self, remote: u32, depth: usize) -> Result<Oid> {
        let definition = self
            .0
            .iter()
            .find(|known| known.oid == remote)
            .filter(|_| depth <= self.0.len());
        let definition =
            definition.ok_or(Malformed::Invalid("a type is unknown, or made of itself"))?;
        if let Some(element) = definition.element {
            let element = self.local_within(element, depth + 1)?;
            return catalog::value::<u32>(
                "SELECT typarray::int8 FROM pg_type WHERE oid = $1",
                &[&element],
            )
            .map(Oid::from);
        }
        if let Some(local) = find_local(definition)? {
            return Ok(local);
        }
        let name = quote::qualified(&definition.schema, &definition.name);
        let field = |(name, data_type, typmod): &(String, u32, i32)| {
            Ok(format!(
                "{} {}",
                identifier(name),
                self.name_within(*data_type, *typmod, depth + 1)?
            ))
        };
        let statement = match definition.kind as u8 {
            pg_sys::TYPTYPE_ENUM => {
                format!(
                    "CREATE TYPE {name} AS ENUM ({})",
                    quote::list(&definition.labels, |label| literal(label))
                )
            }
            pg_sys::TYPTYPE_COMPOSITE => {
                format!(
                    "CREATE TYPE {name} AS ({})",
                    definition
                        .fields
                        .iter()
                        .map(field)
                        .collect::<Result<Vec<_>>>()?
                        .join(", ")
                )
            }
            pg_sys::TYPTYPE_DOMAIN => {
                let base = self.name_within(definition.base, definition.base_typmod, depth + 1)?;
                format!(
                    "CREATE DOMAIN {name} AS {base}{}",
                    if definition.not_null { " NOT NULL" } else { "" }
                )
            }
            _ => {
                let hint = "Run CREATE EXTENSION or CREATE TYPE for it here, as on the provider.";
                return Err(failure!(
                    ERRCODE_UNDEFINED_OBJECT,
                    hint,
                    "type {name} does not exist here"
                ));
            }
        };
        ensure_schema(&definition.schema)?;
        run_as_user(&statement)?;
        Ok(find_local(definition)?.ok_or(Malformed::Invalid("a type's name is too long"))?)
    }

    /// Gives local enums the labels that they lack, in the provider's order. They can be used only
    /// after the commit.
    pub fn add_enum_labels(&self) -> Result<()> {
        for definition in self
            .0
            .iter()
            .filter(|definition| !definition.labels.is_empty())
        {
            let Some(local) = find_local(definition)? else {
                continue;
            };
            let present: Vec<String> = catalog::query(
                "SELECT enumlabel FROM pg_enum WHERE enumtypid = $1",
                &[&local],
            )?;
            let (name, labels) = (
                quote::qualified(&definition.schema, &definition.name),
                &definition.labels,
            );
            for (place, label) in labels
                .iter()
                .enumerate()
                .filter(|(_, label)| !present.is_empty() && !present.contains(label))
            {
                let next = labels[place..].iter().find(|later| present.contains(later));
                let before =
                    next.map_or(String::new(), |next| format!(" BEFORE {}", literal(next)));
                run_as_user(&format!(
                    "ALTER TYPE {name} ADD VALUE {}{before}",
                    literal(label)
                ))?;
            }
        }
        Ok(())
    }
}

/// Whether every value of the first type is also one of the second. Each is a type and its
/// modifier.
pub fn fits_in((from, from_mod): (Oid, i32), (to, to_mod): (Oid, i32)) -> bool {
    use pg_sys::{
        BPCHAROID, FLOAT4OID, FLOAT8OID, INT2OID, INT4OID, INT8OID, NUMERICOID, TEXTOID, VARCHAROID,
    };
    // The digits before and after the point.
    let digits = |typmod: i32| {
        let scale = (((typmod - 4) & 0x7FF) ^ 0x400) - 0x400;
        (((typmod - 4) >> 16) - scale, scale)
    };
    let integer_digits = |oid| {
        [(INT2OID, 5), (INT4OID, 10), (INT8OID, 19)]
            .iter()
            .find(|pair| pair.0 == oid)
            .map(|pair| pair.1)
    };
    match (from, to) {
        (NUMERICOID, NUMERICOID) if from_mod >= 0 && to_mod >= 0 => {
            digits(to_mod).0 >= digits(from_mod).0 && digits(to_mod).1 >= digits(from_mod).1
        }
        (pg_sys::INTERVALOID | pg_sys::BITOID, _) if from == to => to_mod < 0 || to_mod == from_mod,
        _ if from == to || (from, to) == (BPCHAROID, VARCHAROID) => {
            to_mod < 0 || (0..=to_mod).contains(&from_mod)
        }
        (VARCHAROID | BPCHAROID | TEXTOID, TEXTOID | VARCHAROID) => to_mod < 0,
        (FLOAT4OID, FLOAT8OID) => true,
        (_, NUMERICOID) => integer_digits(from).is_some_and(|needed| {
            to_mod < 0 || (digits(to_mod).0 >= needed && digits(to_mod).1 >= 0)
        }),
        _ => integer_digits(from)
            .zip(integer_digits(to))
            .is_some_and(|(needed, room)| room >= needed),
    }
}

#[cfg(test)]
mod tests {
    use pg_sys::{INT4OID, INT8OID, NUMERICOID, TEXTOID, VARCHAROID};

    use super::*;

    #[test]
    fn a_type_fits_only_in_one_that_loses_nothing() {
        let numeric = |precision: i32, scale: i32| (NUMERICOID, (precision << 16 | scale) + 4);
        for (narrow, wide) in [
            ((INT4OID, -1), (INT8OID, -1)),
            ((INT4OID, -1), numeric(10, 0)),
            ((VARCHAROID, 9), (VARCHAROID, 14)),
            ((VARCHAROID, 9), (TEXTOID, -1)),
            (numeric(10, 2), numeric(12, 3)),
            (numeric(10, 2), (NUMERICOID, -1)),
        ] {
            assert!(
                fits_in(narrow, wide) && !fits_in(wide, narrow),
                "{narrow:?} {wide:?}"
            );
        }
        assert!(!fits_in(numeric(10, 2), numeric(10, 4)) && !fits_in((INT4OID, -1), (TEXTOID, -1)));
    }
}
