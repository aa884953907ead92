//! What a dump of one database leaves out: roles, and the database's own owner, grants and settings.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Mover;
use super::plan::hash;
use crate::catalog::to_json;
use crate::error::Result;
use crate::error_class::ErrorClass;
use crate::quote::{self, identifier, literal};

/// Gives each role's name, and what follows CREATE or ALTER for it. That has no password.
pub(super) const ROLES: &str = "
    SELECT json_build_array(rolname, format('ROLE %I %sSUPERUSER %sINHERIT %sCREATEROLE %sCREATEDB %sLOGIN %sREPLICATION %sBYPASSRLS',
        rolname, no[rolsuper::int + 1], no[rolinherit::int + 1], no[rolcreaterole::int + 1], no[rolcreatedb::int + 1],
        no[rolcanlogin::int + 1], no[rolreplication::int + 1], no[rolbypassrls::int + 1])
        || ' CONNECTION LIMIT ' || rolconnlimit || coalesce(' VALID UNTIL ' || quote_literal(rolvaliduntil), ''))
    FROM pg_roles, (SELECT ARRAY['NO', '']) AS words (no) WHERE rolname !~ '^pg_' ORDER BY rolname";

/// Gives a [`Fact`] for each. Only 16 and later have the last two options, and several grantors.
const MEMBERSHIPS: &str = "
    SELECT ARRAY[pg_get_userbyid(roleid), pg_get_userbyid(member)]::text[], format('REVOKE %s FROM %s', roleid::regrole, member::regrole),
        format('REVOKE %1$s FROM %2$s; GRANT %1$s TO %2$s', roleid::regrole, member::regrole) || coalesce(
            ' WITH ADMIN ' || bool_or(admin_option) || ', INHERIT ' || max(to_jsonb(m) ->> 'inherit_option')
                || ', SET ' || max(to_jsonb(m) ->> 'set_option'),
            CASE WHEN bool_or(admin_option) THEN ' WITH ADMIN OPTION' ELSE '' END)
    FROM pg_auth_members AS m GROUP BY roleid, member";

/// Whether the database is read-only is the migration's to say.
const SETTINGS: &str = "
    SELECT CASE WHEN setrole <> 0 THEN pg_get_userbyid(setrole) END AS role, setdatabase <> 0 AS is_of_database,
        split_part(item, '=', 1) AS name, substr(item, strpos(item, '=') + 1) AS value
    FROM pg_db_role_setting, unnest(setconfig) AS item
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
        AND (setrole <> 0 OR (setdatabase <> 0 AND item !~ '^default_transaction_read_only='))";

/// Their values are lists of quoted names, which a literal would make one name.
const LISTS_OF_NAMES: [&str; 4] = [
    "search_path",
    "temp_tablespaces",
    "session_preload_libraries",
    "local_preload_libraries",
];

#[derive(Deserialize)]
struct Setting {
    role: Option<String>,
    is_of_database: bool,
    name: String,
    value: String,
}

impl Setting {
    fn fact(&self, database: &str) -> Fact {
        let target = match (&self.role, self.is_of_database) {
            (None, _) => format!("DATABASE {database}"),
            (Some(role), true) => format!("ROLE {} IN DATABASE {database}", identifier(role)),
            (Some(role), false) => format!("ROLE {}", identifier(role)),
        };
        let name: Vec<String> = self.name.split('.').map(identifier).collect();
        let (name, value) = (name.join("."), literal(&self.value));
        let own = literal(&self.name);
        Fact {
            roles: Vec::from_iter(self.role.clone().filter(|_| !self.is_of_database)),
            undo: format!("ALTER {target} RESET {name}"),
            statement: match LISTS_OF_NAMES.contains(&self.name.as_str()) {
                true => format!(
                    "SELECT pg_catalog.set_config({own}, {value}, true); ALTER {target} SET {name} FROM CURRENT"
                ),
                false => format!("ALTER {target} SET {name} = {value}"),
            },
            is_optional: true,
        }
    }
}

/// One thing that holds of a role or of the database.
#[derive(Deserialize)]
struct Fact {
    /// It is brought if we have created one of these, or if there are none.
    roles: Vec<String>,
    /// What takes it back, which also tells it from the others.
    undo: String,
    statement: String,
    /// A newer version may not know a setting, and can then do without it.
    #[serde(default)]
    is_optional: bool,
}

/// What has been brought. A later look follows only what the provider has changed since, so that
/// changes made here stay.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Brought {
    created_roles: BTreeSet<String>,
    /// The hash of each fact's statement, by what undoes it. A setting may hold a secret.
    facts: BTreeMap<String, u64>,
}

impl Mover<'_> {
    fn facts(&mut self) -> Result<Vec<Fact>> {
        let database = self.here.database()?;
        let name = literal(&database);
        let mut facts: Vec<Fact> = self.there.session.query(&format!(
            "SELECT roles, undo, statement FROM (
                 SELECT ARRAY[role ->> 0], format('ALTER ROLE %I NOLOGIN', role ->> 0), 'ALTER ' || (role ->> 1)
                 FROM ({ROLES}) AS roles (role)
                 UNION ALL {MEMBERSHIPS}
                 UNION ALL
                 SELECT '{{}}', fact.* FROM pg_database, LATERAL (
                     VALUES ('-- owner', format('ALTER DATABASE %s OWNER TO %s', {name}, datdba::regrole)),
                         ('-- comment', format('COMMENT ON DATABASE %s IS %L', {name}, shobj_description(oid, 'pg_database')))
                     UNION ALL
                     SELECT format('REVOKE %s FROM %s', what, whom),
                         format('REVOKE %1$s FROM %2$s; GRANT %1$s TO %2$s', what, whom)
                             || CASE WHEN bool_or(is_grantable) THEN ' WITH GRANT OPTION' ELSE '' END
                     FROM aclexplode(coalesce(datacl, acldefault('d', datdba))), format('%s ON DATABASE %s', privilege_type, {name}) AS what,
                         coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS whom
                     GROUP BY what, whom
                 ) AS fact WHERE datname = current_database()
             ) AS facts (roles, undo, statement)"
        ))?;
        let settings: Vec<Setting> = self.there.session.query(SETTINGS)?;
        facts.extend(settings.iter().map(|it| it.fact(&database)));
        Ok(facts)
    }

    fn record_brought(&self, brought: &Brought) -> String {
        let (id, brought) = (self.subscription.id, literal(&to_json(brought)));
        format!("UPDATE inflow.migration SET globals = {brought} WHERE subscription_id = {id}")
    }

    /// A role that exists here is left as it is.
    fn create_roles(&mut self, brought: &mut Brought) -> Result<()> {
        let present: Vec<String> = self.here.session.query("SELECT rolname FROM pg_roles")?;
        let mut new: Vec<(String, String)> = self.there.session.query(ROLES)?;
        new.retain(|it| !present.contains(&it.0));
        if new.is_empty() {
            return Ok(());
        }
        brought
            .created_roles
            .extend(new.iter().map(|it| it.0.clone()));
        let create = String::from_iter(new.iter().map(|it| format!("CREATE {}; ", it.1)));
        let record = self.record_brought(brought);
        self.here.session.run(&(create + &record))?;
        self.subscription.log(format_args!(
            "has created roles, with no passwords: {}",
            quote::list(&new, |it| identifier(&it.0))
        ));
        Ok(())
    }

    /// Every statement may run twice, so a crash before the record does no harm.
    pub(super) fn bring_globals(&mut self) -> Result<()> {
        let id = self.subscription.id;
        let sql =
            format!("SELECT ARRAY[globals] FROM inflow.migration WHERE subscription_id = {id}");
        let [mut brought]: [Brought; 1] = self.here.session.value(&sql)?;
        self.create_roles(&mut brought)?;
        let mut facts = self.facts()?;
        facts.retain(|it| {
            it.roles.is_empty() || it.roles.iter().any(|it| brought.created_roles.contains(it))
        });
        let now = BTreeMap::from_iter(
            facts
                .iter()
                .map(|it| (it.undo.clone(), hash(&it.statement))),
        );
        if brought.facts.is_empty() {
            let database = self.here.database()?;
            self.here
                .session
                .run(&format!("REVOKE ALL ON DATABASE {database} FROM PUBLIC"))?;
        }
        for undo in brought.facts.keys().filter(|it| !now.contains_key(*it)) {
            self.run_global(undo, undo, true)?;
        }
        for fact in facts
            .iter()
            .filter(|it| brought.facts.get(&it.undo) != now.get(&it.undo))
        {
            self.run_global(&fact.statement, &fact.undo, fact.is_optional)?;
        }
        brought.facts = now;
        let record = self.record_brought(&brought);
        self.here.session.run(&record)
    }

    /// `undo` names the fact with no secret.
    fn run_global(&mut self, statement: &str, undo: &str, is_optional: bool) -> Result<()> {
        match self.here.session.run(statement) {
            Err(error) if is_optional && ErrorClass::of(error.sqlstate()).is_lasting() => {
                self.subscription.log(format_args!(
                    "does without what this server refuses, as after: {undo}"
                ));
                Ok(())
            }
            outcome => outcome,
        }
    }
}
