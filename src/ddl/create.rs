//! Creating the tables that are missing. Defaults, checks and other expressions are never carried
//! over.

use super::bound;
use super::types::{self, Types};
use crate::catalog::{self, run_as_user};
use crate::error::Result;
use crate::pg::backend::new_objects::{self, Standbys};
use crate::pg::modify::find_by_name;
use crate::protocol::Malformed;
use crate::provider::Provider;
use crate::provider::definitions::TableDefinition;
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::quote::{self, identifier};

/// A column's name, type and collation.
pub fn column_definition(types: &Types, column: &PublishedColumn) -> Result<String> {
    let mut definition = format!(
        "{} {}",
        identifier(&column.name),
        types.name(column.type_oid, column.typmod)?
    );
    if let Some((schema, name)) = &column.collation {
        let collation = quote::qualified(schema, name);
        if catalog::value("SELECT to_regcollation($1) IS NOT NULL", &[&collation])? {
            definition += &format!(" COLLATE {collation}");
        }
    }
    Ok(definition)
}

fn names(columns: &[String]) -> String {
    quote::list(columns, |name| identifier(name))
}

/// `None` unless it is partitioned by plain columns that are published.
fn partitioning(member: &TableDefinition, published: &PublishedTable) -> Option<String> {
    let method = [('h', "HASH"), ('l', "LIST"), ('r', "RANGE")]
        .iter()
        .find(|(code, _)| member.strategy == Some(*code))?
        .1;
    let key: Vec<String> = member
        .partition_key
        .iter()
        .cloned()
        .collect::<Option<_>>()?;
    covers(published, &key).then(|| format!("{method} ({})", names(&key)))
}

fn covers(published: &PublishedTable, columns: &[String]) -> bool {
    !columns.is_empty()
        && columns
            .iter()
            .all(|name| published.columns.iter().any(|column| column.name == *name))
}

/// Creates a published table if it is missing, with the partitioned tables above it and the
/// partitions below it. A table that exists gets new partitions only if it is partitioned as the
/// provider's is.
pub fn table(provider: &mut Provider, published: &PublishedTable) -> Result<()> {
    let exists = |schema: &str, name: &str| find_by_name(schema, name).ok();
    if exists(&published.schema, &published.name).is_some() && !published.partitioned {
        return Ok(());
    }
    let members = provider.table_definitions(published.oid)?;
    let own_place = members
        .iter()
        .position(|member| member.oid == published.oid)
        .unwrap_or(0);
    let standbys = standbys()?;
    // The provider's OID and the local name of each member that can take partitions.
    let mut parents: Vec<(u32, String)> = Vec::new();
    for (place, member) in members.iter().enumerate() {
        let name = quote::qualified(&member.schema, &member.name);
        let partitioning = partitioning(member, published);
        let parent = parents
            .iter()
            .find(|(oid, _)| member.parent == Some(*oid))
            .map(|(_, name)| name.clone());
        if let Some(local) = exists(&member.schema, &member.name) {
            let sql = "SELECT replace(pg_get_partkeydef($1), '\"', '') IS NOT DISTINCT FROM replace($2, '\"', '') AND $2 IS NOT NULL";
            parents.extend(
                catalog::value::<bool>(sql, &[&local, &partitioning])?
                    .then_some((member.oid, name)),
            );
            continue;
        }
        // One above is of use only if it can be partitioned, and one below only if it has a parent
        // here.
        if (place < own_place && partitioning.is_none()) || (place > own_place && parent.is_none())
        {
            continue;
        }
        new_objects::unlocking(standbys, || {
            let body = match &parent {
                // A partition must have its parent's columns, which by now may be more than the
                // provider's.
                Some(parent) => format!(
                    "LIKE {parent} INCLUDING DEFAULTS INCLUDING CONSTRAINTS INCLUDING GENERATED"
                ),
                None => column_definitions(provider, published)?,
            };
            types::ensure_schema(&member.schema)?;
            let partition_by = partitioning
                .as_ref()
                .map_or(String::new(), |by| format!(" PARTITION BY {by}"));
            run_as_user(&format!("CREATE TABLE {name} ({body}){partition_by}"))?;
            add_identity(&name, member, published)?;
            parent.map_or(Ok(()), |parent| attach(&parent, &name, member))
        })?;
        parents.extend(partitioning.map(|_| (member.oid, name)));
    }
    Ok(())
}

/// WAL that is archived or kept counts, since a standby that reads it need not be connected now.
fn standbys() -> Result<Standbys> {
    let sql = "SELECT current_setting('archive_mode') <> 'off' OR current_setting('wal_keep_size') <> '0'
        OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
        OR EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datid IS NULL)";
    Ok(if catalog::value(sql, &[])? {
        Standbys::Possible
    } else {
        Standbys::None
    })
}

/// Creates the types that are missing.
fn column_definitions(provider: &mut Provider, published: &PublishedTable) -> Result<String> {
    let columns = &published.columns;
    let types = Types::fetch(provider, columns.iter().map(|column| column.type_oid))?;
    let define = |column: &PublishedColumn| {
        Ok(column_definition(&types, column)? + if column.not_null { " NOT NULL" } else { "" })
    };
    Ok(columns
        .iter()
        .map(define)
        .collect::<Result<Vec<_>>>()?
        .join(", "))
}

fn attach(parent: &str, name: &str, member: &TableDefinition) -> Result<()> {
    let bound = member.bound.as_deref().and_then(bound::rebuild);
    let bound = bound.ok_or(Malformed::Invalid(
        "a partition's bound holds more than constants",
    ))?;
    run_as_user(&format!(
        "ALTER TABLE {parent} ATTACH PARTITION {name} {bound}"
    ))?;
    Ok(())
}

fn add_identity(name: &str, member: &TableDefinition, published: &PublishedTable) -> Result<()> {
    if covers(published, &member.primary_key) {
        run_as_user(&format!(
            "ALTER TABLE {name} ADD PRIMARY KEY ({})",
            names(&member.primary_key)
        ))?;
    }
    let identity = match member.identity {
        'f' => "FULL".to_owned(),
        'n' => "NOTHING".to_owned(),
        'i' if covers(published, &member.identity_index) => {
            if member.identity_index != member.primary_key {
                run_as_user(&format!(
                    "CREATE UNIQUE INDEX ON {name} ({})",
                    names(&member.identity_index)
                ))?;
            }
            let sql = "SELECT quote_ident(relname) FROM pg_index JOIN pg_class ON oid = indexrelid
                       WHERE indrelid = $1::regclass ORDER BY indisprimary LIMIT 1";
            format!("USING INDEX {}", catalog::value::<String>(sql, &[&name])?)
        }
        _ => return Ok(()),
    };
    run_as_user(&format!("ALTER TABLE {name} REPLICA IDENTITY {identity}")).map(drop)
}
