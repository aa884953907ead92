//! What would break, stay behind or differ. It changes nothing.

use pgrx::{PgLogLevel, PgSqlErrorCode};
use serde::Deserialize;

use super::globals::ROLES;
use super::publication::{HAS_GENERATED_IDENTITY, HAS_IDENTITY};
use super::{Mover, OWN_RELATIONS, Side, programs};
use crate::catalog;
use crate::catalog::migration::Migration;
use crate::error::{Result, failure};
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::{compat, report, user};
use crate::problems::Problems;
use crate::provider::{Capability, Provider};
use crate::quote::{self, literal};

#[derive(Deserialize)]
pub struct Finding {
    pub is_error: bool,
    pub kind: String,
    pub object: String,
    pub problem: String,
    pub fix: String,
}

/// A query for one kind of finding.
struct Check {
    is_error: bool,
    kind: &'static str,
    /// SQL for the object, the problem and the fix, and all that follows.
    select: String,
}

fn error(kind: &'static str, select: impl Into<String>) -> Check {
    Check {
        is_error: true,
        kind,
        select: select.into(),
    }
}

fn warning(kind: &'static str, select: impl Into<String>) -> Check {
    Check {
        is_error: false,
        ..error(kind, select)
    }
}

impl Check {
    fn sql(&self) -> String {
        let Check {
            is_error,
            kind,
            select,
        } = self;
        format!(
            "SELECT {is_error} AS is_error, '{kind}' AS kind, object::text, problem::text, fix::text
             FROM (SELECT {select}) AS found (object, problem, fix) ORDER BY 3"
        )
    }
}

fn text_array(items: &[String]) -> String {
    format!("ARRAY[{}]::text[]", quote::list(items, |it| literal(it)))
}

/// SQL for the values of a query here, as an array for a query there.
fn here(sql: &str) -> Result<String> {
    Ok(text_array(&catalog::query::<String>(sql, &[])?))
}

/// With no publications, it looks at the whole database, as `migrate` would move it.
pub fn run(provider: &mut Provider, publications: Option<&[String]>) -> Result<Vec<Finding>> {
    let tables = match publications {
        None => all_tables(),
        Some(names) => published(provider, names)?,
    };
    let mut there = of_settings(provider);
    there.extend(of_tables(&tables));
    there.extend(of_text(&tables)?);
    let mut ours = Vec::new();
    if publications.is_none() {
        there.extend(of_rights());
        there.extend(of_leftovers());
        there.extend(of_server()?);
        ours = of_this_server();
    }
    let mut found = Vec::new();
    for check in there {
        found.extend(provider.query(&check.sql())?);
    }
    for check in ours {
        found.extend(catalog::as_owner(|| {
            spi::query(&check.sql(), &[], Plan::Once)
        })?);
    }
    found.sort_by_key(|it: &Finding| !it.is_error);
    Ok(found)
}

fn all_tables() -> String {
    format!("(SELECT *, true AS is_updated FROM {OWN_RELATIONS} AS c WHERE relkind = 'r')")
}

/// SQL for the tables of these publications, with their partitions.
fn published(provider: &mut Provider, names: &[String]) -> Result<String> {
    provider.require_publications(names)?;
    let tables = provider.picture(names)?.tables;
    let members = tables.iter().flat_map(|table| {
        let below = table.shape.below(table.oid).iter().map(|it| it.oid);
        below.chain([table.oid]).map(|oid| oid.to_string())
    });
    Ok(format!(
        "(SELECT *, (SELECT bool_or(pubupdate OR pubdelete) FROM pg_publication WHERE pubname = ANY ({})) AS is_updated
          FROM {OWN_RELATIONS} AS c WHERE relkind = 'r' AND oid = ANY ({}::oid[]))",
        text_array(names),
        text_array(&Vec::from_iter(members))
    ))
}

fn of_settings(provider: &Provider) -> Vec<Check> {
    let copiers = crate::settings::max_copy_workers();
    let free = |setting: &str, view: &str| {
        format!("current_setting('{setting}')::int - (SELECT count(*) FROM {view})")
    };
    let (slots, senders) = (
        free("max_replication_slots", "pg_replication_slots"),
        free("max_wal_senders", "pg_stat_replication"),
    );
    let raise = "'Raise it on the provider, and restart that.'";
    let mut checks = vec![
        error("setting", "'wal_level', 'it is ' || current_setting('wal_level') || ' on the provider',
            'ALTER SYSTEM SET wal_level = logical; -- and restart the provider' WHERE current_setting('wal_level') <> 'logical'"),
        error("setting", format!("'max_replication_slots', 'no slot is free', {raise} WHERE {slots} < 1")),
        warning("setting", format!("'max_replication_slots', 'a copy that resumes, or comes later, needs a second free slot', {raise} WHERE {slots} = 1")),
        // This connection is one of them.
        error("setting", format!("'max_wal_senders', 'fewer than 3 are free', {raise} WHERE {senders} < 2")),
        warning("setting", format!("'max_wal_senders', 'fewer than {} are free, so a copy may have to wait', {raise} WHERE {senders} BETWEEN 2 AND {copiers} + 1", copiers + 3)),
    ];
    if !provider.has(Capability::Truncate) {
        checks.push(warning("version", "'TRUNCATE', 'PostgreSQL 10 does not publish it',
            'A migration, and any subscription with follow_schema, copies the table again by itself.'"));
    }
    checks
}

fn of_tables(tables: &str) -> Vec<Check> {
    vec![
        error("no_replica_identity", format!(
            "name, 'it has no primary key or replica identity, so once it is published its updates and deletes fail',
             format('ALTER TABLE %s REPLICA IDENTITY FULL', name)
             FROM {tables} AS c WHERE is_updated AND relpersistence = 'p' AND NOT {HAS_IDENTITY}")),
        error("privilege", format!(
            "name, 'the connection''s role cannot read it',
             format('GRANT USAGE ON SCHEMA %1$s TO %3$I; GRANT SELECT ON %2$s TO %3$I', relnamespace::regnamespace, name, current_user)
             FROM {tables} AS c WHERE NOT has_table_privilege(oid, 'SELECT') OR NOT has_schema_privilege(relnamespace, 'USAGE')")),
        error("privilege", format!(
            "name, 'row security would hide rows from the connection''s role', format('ALTER ROLE %I BYPASSRLS', current_user)
             FROM {tables} AS c WHERE row_security_active(oid)")),
        error("privilege", format!(
            "DISTINCT seqrelid::regclass, 'the connection''s role cannot read this sequence',
             format('GRANT SELECT ON SEQUENCE %s TO %I', seqrelid::regclass, current_user)
             FROM pg_sequence JOIN pg_depend ON (classid, objid) = ('pg_class'::regclass, seqrelid)
             WHERE refobjid IN (SELECT oid FROM {tables} AS c) AND NOT has_sequence_privilege(seqrelid, 'SELECT')")),
    ]
}

/// Whether text is stored and sorted alike.
fn of_text(tables: &str) -> Result<Vec<Check>> {
    let locale = "SELECT concat_ws(' ', datcollate, datctype, to_jsonb(d) ->> 'daticulocale', to_jsonb(d) ->> 'datlocale')
        FROM pg_database AS d WHERE datname = current_database()";
    let ours = literal(&catalog::value::<String>(locale, &[])?);
    let encoding = literal(&server::encoding());
    let collations = here("SELECT DISTINCT collname FROM pg_collation")?;
    Ok(vec![
        warning("collation", format!(
            "current_database(), format('its locale is %s there and %s here, so text may sort differently', theirs, {ours}),
             'Create this database with the same locale.' FROM ({locale}) AS d (theirs) WHERE theirs <> {ours}")),
        warning("encoding", format!(
            "current_database(), format('it is %s there and %s here, so a value that does not convert stops the work', theirs, {encoding}),
             format('Create this database with ENCODING %L.', theirs)
             FROM current_setting('server_encoding') AS theirs WHERE theirs <> {encoding}")),
        error("collation", format!(
            "DISTINCT collname, 'a column has this collation, which this server lacks',
             'Install its locale here, and call pg_import_system_collations(''pg_catalog'').'
             FROM {tables} AS c JOIN pg_attribute ON attrelid = c.oid JOIN pg_collation AS co ON co.oid = attcollation
             WHERE collnamespace = 'pg_catalog'::regnamespace AND collname <> ALL ({collations})")),
    ])
}

fn of_generated_identities(fix: &str) -> Check {
    error("generated_identity", format!(
        "name, 'a generated column is part of the replica identity that it has or would get, so its updates cannot be published',
         '{fix}' FROM {OWN_RELATIONS} AS c WHERE relkind = 'r' AND relpersistence = 'p' AND {HAS_GENERATED_IDENTITY}"))
}

/// What `migrate` and `cut_over` do on the provider.
fn of_rights() -> Vec<Check> {
    vec![
        of_generated_identities("Give it a primary key or a replica identity index on other columns."),
        error("hash_partitions",
            "DISTINCT partrelid::regclass, 'it is partitioned by the hash of an enum, which differs from server to server',
             'Partition it by list, or move it with create_subscription and publish_via_partition_root.'
             FROM pg_partitioned_table JOIN pg_opclass AS oc ON oc.oid = ANY (partclass) WHERE partstrat = 'h' AND opcname = 'enum_ops'"),
        error("privilege", format!(
            "DISTINCT relowner::regrole, 'only a table''s owner can publish it, and the connection''s role is not this one',
             format('GRANT %s TO %I', relowner::regrole, current_user)
             FROM {OWN_RELATIONS} AS c WHERE relkind = 'r' AND NOT pg_has_role(relowner, 'USAGE')")),
        error("privilege",
            "datname, 'only its owner can make the database read-only', format('GRANT %s TO %I', datdba::regrole, current_user)
             FROM pg_database WHERE datname = current_database() AND NOT pg_has_role(datdba, 'USAGE')"),
        error("privilege",
            "current_user, 'it cannot end the sessions of other roles', format('GRANT pg_signal_backend TO %I', current_user)
             WHERE NOT pg_has_role('pg_signal_backend', 'USAGE')"),
        error("privilege", format!(
            "name, 'the connection''s role cannot read this sequence', format('GRANT SELECT ON SEQUENCE %s TO %I', name, current_user)
             FROM {OWN_RELATIONS} AS c WHERE CASE relkind WHEN 'S' THEN NOT has_sequence_privilege(oid, 'SELECT') END
                 AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, refclassid) = ('pg_class'::regclass, c.oid, 'pg_class'::regclass))")),
        error("standby", "current_database(), 'a standby cannot be given a publication', 'Connect to its primary.' WHERE pg_is_in_recovery()"),
        error("trigger", format!(
            "format('%I on %s', tgname, name), 'it fires for replicated changes too, and so would act twice',
             format('ALTER TABLE %s ENABLE TRIGGER %I', name, tgname)
             FROM {OWN_RELATIONS} AS c JOIN pg_trigger ON tgrelid = c.oid WHERE tgenabled IN ('A', 'R')")),
        warning("setting",
            "pg_get_userbyid(setrole), 'the role turns default_transaction_read_only off, so a cut-over does not stop its writes',
             format('ALTER ROLE %s%s RESET default_transaction_read_only', setrole::regrole, ' IN DATABASE ' || quote_ident(datname))
             FROM pg_db_role_setting LEFT JOIN pg_database AS d ON d.oid = setdatabase, unnest(setconfig) AS item
             WHERE setrole <> 0 AND coalesce(datname = current_database(), true)
                 AND item ~* '^default_transaction_read_only=(of|f|n|0)'"),
    ]
}

/// What does not stream.
fn of_leftovers() -> Vec<Check> {
    let size = "pg_size_pretty(pg_table_size(oid))";
    vec![
        warning("unlogged_table", format!(
            "name, format('its %s are copied during the outage of the cut-over', {size}), format('ALTER TABLE %s SET LOGGED', name)
             FROM {OWN_RELATIONS} AS c WHERE relkind = 'r' AND relpersistence = 'u'")),
        warning("materialized_view", format!(
            "name, 'it is refreshed during the outage of the cut-over, unless it is empty there',
             format('REFRESH MATERIALIZED VIEW %s WITH NO DATA', name) FROM {OWN_RELATIONS} AS c WHERE relkind = 'm'")),
        warning("large_objects",
            "'pg_largeobject', format('%s large objects (%s) are copied during the outage of the cut-over', count(*),
                 pg_size_pretty(pg_table_size('pg_largeobject'))),
             'Remove those that nothing uses, with vacuumlo, and allow for the rest in the timeout.'
             FROM pg_largeobject_metadata HAVING count(*) > 0"),
        warning("publication",
            "pubname, 'it stays behind, with its slots', 'Create it here after the cut-over, and subscribe to it anew.'
             FROM pg_publication WHERE pubname !~ '^inflow_migration_'"),
        warning("subscription",
            "subname, 'it stays behind, and goes on writing there after a cut-over',
             format('ALTER SUBSCRIPTION %I DISABLE', subname)
             FROM pg_subscription JOIN pg_database AS d ON d.oid = subdbid WHERE datname = current_database()"),
        warning("extension",
            "extname, 'its subscriptions, inboxes and events stay behind', 'Drain and drop them there, and make them anew here.'
             FROM pg_extension WHERE extname = 'pg_inflow'"),
        warning("table_with_oids", format!(
            "name, 'the OIDs of its rows stay behind', format('ALTER TABLE %s SET WITHOUT OIDS', name)
             FROM {OWN_RELATIONS} AS c WHERE (SELECT to_jsonb(whole) ->> 'relhasoids' FROM pg_class AS whole WHERE whole.oid = c.oid) = 'true'")),
    ]
}

/// What the provider has and this server lacks, or has already.
fn of_server() -> Result<Vec<Check>> {
    let extensions = here("SELECT name FROM pg_available_extensions")?;
    let roles = here("SELECT rolname FROM pg_roles")?;
    let tablespaces = here("SELECT spcname FROM pg_tablespace")?;
    let relations = here(&format!("SELECT name FROM {OWN_RELATIONS} AS c"))?;
    let major = compat::MAJOR;
    Ok(vec![
        error("version", format!(
            "'pg_dump', format('that of PostgreSQL {major} cannot read a provider of %s', theirs), 'Migrate to a server that is no older.'
             FROM (SELECT current_setting('server_version_num')::int / 10000) AS v (theirs) WHERE theirs > {major}")),
        error("missing_extension", format!(
            "extname, 'this server does not have it', format('Install it here, or run this there: DROP EXTENSION %I', extname)
             FROM pg_extension WHERE extname <> ALL ({extensions})")),
        warning("missing_role", format!(
            "role ->> 0, 'it is created here, with no password', format('ALTER ROLE %I PASSWORD %L', role ->> 0, '...')
             FROM ({ROLES}) AS roles (role) WHERE role ->> 0 <> ALL ({roles})")),
        error("missing_tablespace", format!(
            "DISTINCT spcname, 'this server does not have it', format('CREATE TABLESPACE %I LOCATION %L', spcname, '...')
             FROM {OWN_RELATIONS} AS c JOIN pg_tablespace AS t ON t.oid = reltablespace WHERE spcname <> ALL ({tablespaces})")),
        error("object_exists", format!(
            "name, 'it exists here already', 'Drop it here, or migrate into a new database.'
             FROM {OWN_RELATIONS} AS c WHERE relkind NOT IN ('i', 'I') AND name = ANY ({relations})")),
    ])
}

fn of_this_server() -> Vec<Check> {
    let mut checks = vec![
        error("object_exists",
            "'pg_largeobject', 'this database has large objects, which a cut-over would replace', 'Migrate into a new database.'
             WHERE EXISTS (SELECT FROM pg_largeobject_metadata)"),
        warning("setting",
            "'wal_level', 'a cut-over with fall_back needs it to be logical here',
             'ALTER SYSTEM SET wal_level = logical; -- and restart this server' WHERE current_setting('wal_level') <> 'logical'"),
    ];
    let constant = |kind, texts: [&str; 3]| error(kind, quote::list(texts, literal));
    for program in ["pg_dump", "pg_restore", "psql"]
        .into_iter()
        .filter(|it| !programs::path_of(it).exists())
    {
        let fix = "Install PostgreSQL's client programs beside the server's.";
        checks.push(constant(
            "missing_program",
            [program, "this server does not have it", fix],
        ));
    }
    if server::is_superuser(user::current())
        && let Err(error) = Side::here()
    {
        let report = error.into_report();
        checks.push(constant(
            "privilege",
            [
                "pg_hba.conf",
                &report.message,
                &report.hint.unwrap_or_default(),
            ],
        ));
    }
    checks
}

/// Adds the errors among `findings` to `problems`.
pub fn note_errors(findings: Vec<Finding>, may_set_identity: bool, problems: &mut Problems) {
    for Finding {
        kind,
        object,
        problem,
        fix,
        ..
    } in findings.into_iter().filter(|it| it.is_error)
    {
        let hint = match kind.as_str() {
            "no_replica_identity" if may_set_identity => continue,
            "no_replica_identity" => format!(
                "Pass set_replica_identity => true to inflow.migrate, or run this there: {fix}"
            ),
            _ => fix,
        };
        problems.add(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            hint,
            "{object}: {problem}"
        ));
    }
}

/// Much may have changed on the provider since `migrate` was called.
pub(super) fn require_fit_to_cut_over(
    mover: &mut Mover,
    state: &Migration,
    has_way_back: bool,
) -> Result<()> {
    let mut there = of_tables(&all_tables());
    there.extend(of_rights());
    there.push(error("prepared", "gid, 'this transaction is prepared on the provider', 'Run COMMIT PREPARED or ROLLBACK PREPARED for it.'
        FROM pg_prepared_xacts WHERE database = current_database() AND prepared < now() - interval '1 second'"));
    let mut found = Vec::new();
    if has_way_back {
        there.push(error("privilege", "current_user, 'the way back needs a superuser on the provider', 'Connect as one, or do without fall_back.'
            WHERE NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user)"));
        there.push(error("setting", "'max_logical_replication_workers', 'the way back needs one on the provider', 'Raise it there, and restart.'
            WHERE current_setting('max_logical_replication_workers')::int <= (SELECT count(pid) FROM pg_stat_subscription)"));
        let level = error("setting", "'wal_level', 'the way back needs it to be logical here', 'Set it and restart, or do without fall_back.'
            WHERE current_setting('wal_level') <> 'logical'");
        let identities = of_generated_identities(
            "Give it a key on other columns in both databases, or do without fall_back.",
        );
        for check in [level, identities] {
            found.extend(mover.here.session.query(&check.sql())?);
        }
        warn_of_incomparable_rows(&mut mover.there.session)?;
    }
    for check in there {
        found.extend(mover.there.session.query(&check.sql())?);
    }
    let mut problems = Problems::default();
    note_errors(found, state.set_replica_identity, &mut problems);
    problems.into_result(&mover.subscription.name)
}

/// The built-in subscriber finds a row with no key by comparing all of its values.
fn warn_of_incomparable_rows(old: &mut Provider) -> Result<()> {
    let keyless = format!(
        "SELECT name FROM {OWN_RELATIONS} AS c WHERE relkind = 'r' AND relreplident = 'f'
             AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"
    );
    for table in old.query::<String>(&keyless)? {
        match old.perform(&format!(
            "SELECT FROM (SELECT DISTINCT * FROM ONLY {table} LIMIT 0) AS rows"
        )) {
            Err(error) if error.sqlstate() == PgSqlErrorCode::ERRCODE_UNDEFINED_FUNCTION => {
                let warning = failure!(
                    ERRCODE_WARNING,
                    "Give it a primary key in both databases before that.",
                    "the way back stops at the first update or delete in table {table}, which has no key and a column with no equality"
                );
                report::ereport(PgLogLevel::WARNING, warning);
            }
            outcome => outcome?,
        }
    }
    Ok(())
}
