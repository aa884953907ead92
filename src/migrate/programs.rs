//! The server's own `pg_dump`, `pg_restore` and `psql`.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{fs, io};

use tempfile::TempDir;

use super::Side;
use crate::error::{Error, Result, failure};
use crate::pg::backend::conninfo::parse_connection_string;
use crate::pg::backend::{program, server};
use crate::pg::text;

/// The server empties this when it starts, of all that begins with the directory's own name.
const TEMPORARY_FILES: &str = "base/pgsql_tmp";

/// The database may be read-only to others, and none of its triggers is to fire.
const FOR_WRITING: &str = "-c default_transaction_read_only=off -c session_replication_role=replica -c statement_timeout=0";

/// What a program works on.
#[derive(Clone, Copy)]
pub(super) enum Access<'a> {
    Files,
    Read(&'a Side),
    Write(&'a Side),
}

/// Runs programs, and holds their files until it is dropped.
pub(super) struct Programs {
    directory: TempDir,
    deadline: Option<Instant>,
}

pub(super) fn path_of(program: &str) -> PathBuf {
    std::env::current_exe()
        .unwrap_or_default()
        .with_file_name(program)
}

pub(super) fn file_error(error: io::Error) -> Error {
    failure!(
        ERRCODE_IO_ERROR,
        "Check the space in the data directory.",
        "could not use a temporary file of the migration: {error}"
    )
}

fn in_server_encoding(value: &str) -> OsString {
    OsString::from_vec(text::to_server(value).into_owned())
}

impl Programs {
    pub fn new(deadline: Option<Instant>) -> Result<Self> {
        fs::create_dir_all(TEMPORARY_FILES).map_err(file_error)?;
        let directory = TempDir::with_prefix_in("pgsql_tmp_inflow", TEMPORARY_FILES);
        Ok(Programs {
            directory: directory.map_err(file_error)?,
            deadline,
        })
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.path().join(file)
    }

    pub fn write(&self, file: &str, contents: &str) -> Result<()> {
        fs::write(self.path(file), text::to_server(contents)).map_err(file_error)
    }

    pub fn read(&self, file: &str) -> Result<String> {
        let bytes = fs::read(self.path(file)).map_err(file_error)?;
        Ok(text::from_server(&bytes).into_owned())
    }

    /// Files are named as for [`path`](Self::path).
    pub fn run(&self, name: &str, access: Access, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(path_of(name));
        match access {
            Access::Files => {}
            Access::Read(side) => connect(&mut command, side, "")?,
            Access::Write(side) => connect(&mut command, side, FOR_WRITING)?,
        }
        command
            .args(arguments.iter().map(|it| in_server_encoding(it)))
            .current_dir(self.directory.path())
            .env("PGAPPNAME", "pg_inflow migration")
            .env("PGCLIENTENCODING", server::encoding())
            .env("LC_ALL", "C")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(self.path("errors")).map_err(file_error)?);
        match program::run(&mut command, self.deadline) {
            Ok(Some(status)) if status.success() => Ok(()),
            Ok(Some(status)) => {
                // Later lines may quote a statement, with a password in it.
                let errors = self.read("errors")?;
                let first = errors
                    .lines()
                    .find(|it| it.to_lowercase().contains("error:"));
                Err(failure!(
                    ERRCODE_EXTERNAL_ROUTINE_EXCEPTION,
                    "The logs of the two servers may say more.",
                    "{name} failed: {}",
                    first.map_or(status.to_string(), str::to_owned)
                ))
            }
            Ok(None) => Err(failure!(
                ERRCODE_QUERY_CANCELED,
                "Pass a longer timeout.",
                "timed out waiting for {name}"
            )),
            Err(error) => Err(failure!(
                ERRCODE_UNDEFINED_FILE,
                "Install PostgreSQL's client programs beside the server's.",
                "could not run {}: {error}",
                path_of(name).display()
            )),
        }
    }
}

/// Anyone on the machine can read a command line, so no password goes there.
fn connect(command: &mut Command, side: &Side, settings: &str) -> Result<()> {
    let mut options = parse_connection_string(&side.conninfo)?;
    if !settings.is_empty() {
        add_settings(&mut options, settings);
    }
    if let Some((_, password)) = options.iter().find(|it| it.0 == "password") {
        command.env("PGPASSWORD", in_server_encoding(password));
    }
    let is_secret = |keyword: &str| {
        ["password", "secret", "_key"]
            .iter()
            .any(|it| keyword.ends_with(it))
    };
    options.retain(|it| !is_secret(&it.0) && it.0 != "replication" && it.0 != "client_encoding");
    // The server reads these files from its data directory, and the program runs in another.
    for (keyword, path) in &mut options {
        if [
            "passfile",
            "sslcert",
            "sslkey",
            "sslrootcert",
            "sslcrl",
            "sslcrldir",
        ]
        .contains(&&**keyword)
            && !["", "system"].contains(&&**path)
        {
            *path = std::path::absolute(&path)
                .map_err(file_error)?
                .display()
                .to_string();
        }
    }
    let conninfo = format!("--dbname={}", connection_string(&options));
    command
        .arg(in_server_encoding(&conninfo))
        .arg("--no-password");
    Ok(())
}

pub(super) fn connection_string(options: &[(String, String)]) -> String {
    let pair = |(keyword, value): &(String, String)| {
        format!(
            "{keyword}='{}'",
            value.replace('\\', r"\\").replace('\'', r"\'")
        )
    };
    Vec::from_iter(options.iter().map(pair)).join(" ")
}

/// They come after those that the connection has, and so override them.
pub(super) fn add_settings(options: &mut Vec<(String, String)>, settings: &str) {
    let own = options.extract_if(.., |it| it.0 == "options").next();
    let all = format!("{} {settings}", own.unwrap_or_default().1);
    options.push(("options".to_owned(), all));
}
