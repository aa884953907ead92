//! What a dump of one database leaves out: roles, and the database's own owner, grants and settings.

use serde::Deserialize;

use super::Mover;
use crate::error::Result;
use crate::error_class::ErrorClass;
use crate::pg::backend::log;
use crate::quote::{self, identifier, literal};

/// Gives each role's name and the statement that makes it, with no password.
pub(super) const ROLES: &str = "
    SELECT json_build_array(rolname, format('CREATE ROLE %I %sSUPERUSER %sINHERIT %sCREATEROLE %sCREATEDB %sLOGIN %sREPLICATION %sBYPASSRLS',
        rolname, no[rolsuper::int + 1], no[rolinherit::int + 1], no[rolcreaterole::int + 1], no[rolcreatedb::int + 1],
        no[rolcanlogin::int + 1], no[rolreplication::int + 1], no[rolbypassrls::int + 1])
        || ' CONNECTION LIMIT ' || rolconnlimit || coalesce(' VALID UNTIL ' || quote_literal(rolvaliduntil), ''))
    FROM pg_roles, (SELECT ARRAY['NO', '']) AS words (no) WHERE rolname !~ '^pg_' ORDER BY rolname";

/// Gives the two roles of each membership, and the statement that grants it. Only 16 and later have
/// the last two options.
const MEMBERSHIPS: &str = "
    SELECT json_build_array(pg_get_userbyid(roleid), pg_get_userbyid(member),
        format('GRANT %s TO %s', roleid::regrole, member::regrole) || coalesce(
            ' WITH ADMIN ' || admin_option || ', INHERIT ' || (to_jsonb(m) ->> 'inherit_option') || ', SET ' || (to_jsonb(m) ->> 'set_option'),
            CASE WHEN admin_option THEN ' WITH ADMIN OPTION' ELSE '' END))
    FROM pg_auth_members AS m";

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
    /// To be run in a transaction of its own.
    fn statement(&self, database: &str) -> String {
        let target = match (&self.role, self.is_of_database) {
            (None, _) => format!("DATABASE {database}"),
            (Some(role), true) => format!("ROLE {} IN DATABASE {database}", identifier(role)),
            (Some(role), false) => format!("ROLE {}", identifier(role)),
        };
        let name: Vec<String> = self.name.split('.').map(identifier).collect();
        let (name, value) = (name.join("."), literal(&self.value));
        if !LISTS_OF_NAMES.contains(&self.name.as_str()) {
            return format!("ALTER {target} SET {name} = {value}");
        }
        let own = literal(&self.name);
        format!(
            "SELECT pg_catalog.set_config({own}, {value}, true); ALTER {target} SET {name} FROM CURRENT"
        )
    }
}

impl Mover<'_> {
    /// A role that exists here is left as it is.
    pub(super) fn bring_roles(&mut self) -> Result<()> {
        let present: Vec<String> = self.here.session.query("SELECT rolname FROM pg_roles")?;
        let mut new: Vec<(String, String)> = self.there.session.query(ROLES)?;
        new.retain(|it| !present.contains(&it.0));
        if new.is_empty() {
            return Ok(());
        }
        let is_new = |role: &String| new.iter().any(|it| it.0 == *role);
        let mut statements: Vec<String> = new.iter().map(|it| it.1.clone()).collect();
        for (role, member, grant) in self
            .there
            .session
            .query::<(String, String, String)>(MEMBERSHIPS)?
        {
            statements.extend((is_new(&role) || is_new(&member)).then_some(grant));
        }
        self.here.session.run(&statements.join("; "))?;
        self.subscription.log(format_args!(
            "has created roles, with no passwords: {}",
            quote::list(&new, |it| identifier(&it.0))
        ));
        self.bring_settings(|it| it.role.as_ref().is_some_and(is_new))
    }

    pub(super) fn bring_database_properties(&mut self) -> Result<()> {
        let database = literal(&self.here.database()?);
        let statements: Vec<String> = self.there.session.query(&format!(
            "SELECT unnest(ARRAY[
                 format('ALTER DATABASE %s OWNER TO %s', {database}, datdba::regrole),
                 format('COMMENT ON DATABASE %s IS %L', {database}, shobj_description(oid, 'pg_database')),
                 format('REVOKE ALL ON DATABASE %s FROM PUBLIC', {database})
             ] || ARRAY(
                 SELECT format('GRANT %s ON DATABASE %s TO %s', privilege_type, {database},
                     CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
                     || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END
                 FROM aclexplode(coalesce(datacl, acldefault('d', datdba)))))
             FROM pg_database WHERE datname = current_database()"
        ))?;
        self.here.session.run(&statements.join("; "))?;
        self.bring_settings(|it| it.is_of_database)
    }

    /// A newer version may not know a setting, and can then do without it.
    fn bring_settings(&mut self, is_wanted: impl Fn(&Setting) -> bool) -> Result<()> {
        let database = self.here.database()?;
        let settings: Vec<Setting> = self.there.session.query(SETTINGS)?;
        for setting in settings.iter().filter(|it| is_wanted(it)) {
            match self.here.session.run(&setting.statement(&database)) {
                Err(error) if ErrorClass::of(error.sqlstate()).is_lasting() => log::info(format!(
                    "migration \"{}\" does without the setting {}, which this server refuses",
                    self.subscription.name, setting.name
                )),
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
