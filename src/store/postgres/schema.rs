//! Finds or creates the tables. `docs/postgres.md` has the same SQL, for those who run it by hand.
//!
//! CockroachDB commits before each change of the schema. So there, each table's indexes are inside
//! its `CREATE TABLE`.

use std::borrow::Cow;
use std::time::Duration;

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::arrays::Parameter;
use super::fault::{describe, is_conflict};
use crate::Error;
use crate::store::contract::{Fault, Reply, Trouble};

const VERSION: i64 = 1;
/// Racing `CREATE TABLE IF NOT EXISTS` statements fail, each at most once for each table.
const ATTEMPTS: usize = 20;
/// PostgreSQL would cut a longer name short.
const MAX_NAME_BYTES: usize = 63;

const ENTRIES: &str = "CREATE TABLE IF NOT EXISTS ebbcache_entries (
    space TEXT NOT NULL,
    key BYTEA NOT NULL,
    value BYTEA,
    expired_at TIMESTAMPTZ NOT NULL,
    written_at TIMESTAMPTZ NOT NULL DEFAULT now(),
    stamp INT8 NOT NULL DEFAULT 0,
    ends_at TIMESTAMPTZ,
    idle_ms INT8,
    lease INT8,
    leased_until TIMESTAMPTZ,
    PRIMARY KEY (space, key)
)";
const NOTICES: &str = "CREATE TABLE IF NOT EXISTS ebbcache_notices (
    prefix TEXT NOT NULL,
    number INT8 NOT NULL,
    notice BYTEA NOT NULL,
    expired_at TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (prefix, number)
)";
const FEEDS: &str =
    "CREATE TABLE IF NOT EXISTS ebbcache_feeds (prefix TEXT PRIMARY KEY, latest INT8 NOT NULL)";
const VERSIONS: &str = "CREATE TABLE IF NOT EXISTS ebbcache_schema (version INT8 PRIMARY KEY)";
const INDEXES: [&str; 2] = [
    "CREATE INDEX IF NOT EXISTS ebbcache_entries_expiry ON ebbcache_entries (expired_at)",
    "CREATE INDEX IF NOT EXISTS ebbcache_notices_expiry ON ebbcache_notices (expired_at)",
];
/// The job's default of 100 deletes a second would fall behind the writes, which each add a notice.
/// It should not run more often than `gc.ttlseconds`, which is 4 hours by default.
const ROW_LEVEL_TTL: &str = " WITH (ttl_expiration_expression = 'expired_at', \
    ttl_job_cron = '0 */4 * * *', ttl_delete_rate_limit = 10000)";
const MARK: &str = "INSERT INTO ebbcache_schema VALUES (1) ON CONFLICT DO NOTHING";

const TAGS: &str = "CREATE TABLE IF NOT EXISTS ebbcache_tags (
    space TEXT NOT NULL,
    key BYTEA NOT NULL,
    stamp INT8 NOT NULL,
    tag BYTEA NOT NULL,
    expired_at TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (space, key, stamp, tag)
)";
const EXPIRIES: &str = "CREATE TABLE IF NOT EXISTS ebbcache_expiries (
    space TEXT NOT NULL,
    key BYTEA NOT NULL,
    stamp INT8 NOT NULL,
    full_key BYTEA,
    value BYTEA NOT NULL,
    due_at TIMESTAMPTZ NOT NULL,
    expired_at TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (space, key, stamp)
)";
/// The conditions keep the planner from using those indexes to find a key.
const MORE_INDEXES: [&str; 4] = [
    "CREATE INDEX IF NOT EXISTS ebbcache_tags_tag ON ebbcache_tags (tag, space, key) \
     WHERE tag IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS ebbcache_tags_expiry ON ebbcache_tags (expired_at)",
    "CREATE INDEX IF NOT EXISTS ebbcache_expiries_due ON ebbcache_expiries (space, due_at) \
     WHERE due_at < expired_at",
    "CREATE INDEX IF NOT EXISTS ebbcache_expiries_expiry ON ebbcache_expiries (expired_at)",
];
/// CockroachDB commits before each statement of this kind. So its indexes are inside their tables'
/// own, where an interruption cannot leave them out.
const TAGS_INDEXES: &str = "INDEX (tag, space, key) WHERE tag IS NOT NULL, INDEX (expired_at)";
const EXPIRIES_INDEXES: &str = "INDEX (space, due_at) WHERE due_at < expired_at";

/// Default privileges may grant new tables to other roles, as Supabase's do to its public one. This
/// takes those rights back, from the tables that its own transaction has made.
const CLOSE_NEW_TABLES: &str = r"DO $$ DECLARE given record; BEGIN
    FOR given IN SELECT DISTINCT t.oid::regclass AS name, grantee FROM pg_class t, aclexplode(relacl)
        WHERE relname LIKE 'ebbcache\_%' AND age(t.xmin) = 0 AND grantee <> relowner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', given.name,
            CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END);
    END LOOP;
END $$";

const MISSING_RIGHTS: &str = "
    SELECT needed || ' on ' || name FROM unnest($2) AS tables (name),
         unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS rights (needed)
    WHERE NOT has_table_privilege($1 || name, needed)";

/// Some tables, and what makes them.
struct Tables {
    names: &'static [&'static str],
    statements: Vec<String>,
}

fn index_tables(is_cockroach: bool) -> Tables {
    let with =
        |table: &str, indexes| format!("{},\n    {indexes}\n)", table.trim_end_matches("\n)"));
    let statements = if is_cockroach {
        vec![with(TAGS, TAGS_INDEXES), with(EXPIRIES, EXPIRIES_INDEXES) + ROW_LEVEL_TTL]
    } else {
        [TAGS, EXPIRIES].into_iter().chain(MORE_INDEXES).map(String::from).collect()
    };
    Tables { names: &["ebbcache_tags", "ebbcache_expiries"], statements }
}

/// `MARK` follows them, so a schema that has a version is whole.
fn main_tables(is_cockroach: bool) -> Tables {
    let (with, indexes) = if is_cockroach { (ROW_LEVEL_TTL, &[][..]) } else { ("", &INDEXES[..]) };
    let rest = indexes.iter().chain(&[FEEDS, VERSIONS]).map(|statement| statement.to_string());
    let first = [ENTRIES, NOTICES].map(|table| format!("{table}{with}"));
    Tables {
        names: &["ebbcache_entries", "ebbcache_notices", "ebbcache_feeds", "ebbcache_schema"],
        statements: first.into_iter().chain(rest).collect(),
    }
}

pub(crate) fn check_schema_name(name: &str) -> Result<(), Error> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains('\0') {
        let cause = format!("a schema's name must be 1 to {MAX_NAME_BYTES} bytes, with no NUL");
        return Err(Error::config(cause));
    }
    Ok(())
}

pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Where the tables are. Statements name it, since a pooler would lose a session's search path.
pub(super) struct Schema {
    /// `None` leaves it to the role's search path.
    quoted: Option<String>,
}

impl Schema {
    pub(super) fn new(name: Option<&str>) -> Result<Self, Error> {
        name.map(check_schema_name).transpose()?;
        Ok(Self { quoted: name.map(quote) })
    }

    pub(super) fn qualify<'a>(&self, statement: &'a str) -> Cow<'a, str> {
        let Some(schema) = &self.quoted else { return statement.into() };
        // An index goes where its table is, and may not name a schema itself.
        let table = if statement.starts_with("CREATE INDEX") { " ON " } else { " " };
        statement
            .replace(&format!("{table}ebbcache_"), &format!("{table}{schema}.ebbcache_"))
            .into()
    }

    /// Says whether the server is CockroachDB.
    pub(super) async fn ensure(&self, client: &Client) -> Reply<bool> {
        let server = client.query_typed_one("SELECT version()", &[]).await?;
        let is_cockroach = server.try_get::<_, &str>(0)?.contains("CockroachDB");
        let version = racing(|| self.find_or_create(client, is_cockroach)).await?;
        if version != VERSION {
            let cause = format!(
                "the database has ebbcache's schema {version}, and this release knows {VERSION}"
            );
            return Err(Fault { error: Error::config(cause), trouble: Trouble::Refused });
        }
        self.check_rights(client, &["ebbcache_entries", "ebbcache_notices", "ebbcache_feeds"])
            .await?;
        Ok(is_cockroach)
    }

    /// The tables for tags and reports.
    pub(super) async fn ensure_indexes(&self, client: &Client, is_cockroach: bool) -> Reply<()> {
        let find_or_create = || async {
            let find = self.qualify("SELECT 1 FROM ebbcache_tags, ebbcache_expiries LIMIT 0");
            match client.batch_execute(&find).await {
                Err(cause) if cause.code() == Some(&SqlState::UNDEFINED_TABLE) => {}
                found => return found,
            }
            self.create(client, index_tables(is_cockroach), is_cockroach).await
        };
        racing(find_or_create).await?;
        self.check_rights(client, &["ebbcache_tags", "ebbcache_expiries"]).await
    }

    async fn check_rights(&self, client: &Client, tables: &[&str]) -> Reply<()> {
        let qualifier = self.quoted.as_ref().map(|schema| format!("{schema}.")).unwrap_or_default();
        let parameters: &[Parameter] = &[(&qualifier, Type::TEXT), (&tables, Type::TEXT_ARRAY)];
        let missing = client.query_typed(MISSING_RIGHTS, parameters).await?;
        let missing = missing.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
        if !missing.is_empty() {
            return Err(lacking("this role lacks the permission for", missing.join(", ")));
        }
        Ok(())
    }

    async fn find_or_create(
        &self,
        client: &Client,
        is_cockroach: bool,
    ) -> Result<i64, tokio_postgres::Error> {
        let find = self.qualify("SELECT max(version) FROM ebbcache_schema");
        let absences = [SqlState::UNDEFINED_TABLE, SqlState::INVALID_SCHEMA_NAME];
        let found = match client.query_typed_one(&find, &[]).await {
            Err(cause) if cause.code().is_some_and(|code| absences.contains(code)) => None,
            result => result?.try_get(0)?,
        };
        if let Some(version) = found {
            return Ok(version);
        }
        let create = || self.create(client, main_tables(is_cockroach), is_cockroach);
        match (create().await, &self.quoted) {
            // Only now, since even `IF NOT EXISTS` needs the right to create schemas.
            (Err(cause), Some(schema)) if cause.code() == Some(&SqlState::INVALID_SCHEMA_NAME) => {
                client.batch_execute(&format!("CREATE SCHEMA IF NOT EXISTS {schema}")).await?;
                create().await?;
            }
            (result, _) => result?,
        }
        client.batch_execute(&self.qualify(MARK)).await?;
        Ok(VERSION)
    }

    /// Makes the tables, closed to other roles.
    async fn create(
        &self,
        client: &Client,
        Tables { names, statements }: Tables,
        is_cockroach: bool,
    ) -> Result<(), tokio_postgres::Error> {
        let statements = Vec::from_iter(statements.iter().map(|it| self.qualify(it)));
        if !is_cockroach {
            // One message is one transaction.
            let all = format!("{}; {CLOSE_NEW_TABLES}", statements.join(";"));
            return client.batch_execute(&all).await;
        }
        for statement in statements {
            client.batch_execute(&statement).await?;
        }
        let tables = self.qualify(&format!(" {}", names.join(", "))).into_owned();
        let others = format!(
            "SELECT DISTINCT grantee FROM [SHOW GRANTS ON TABLE {tables}]
             WHERE grantee NOT IN ('admin', 'root', current_user)"
        );
        for row in client.query_typed(&others, &[]).await? {
            let role = quote(row.try_get(0)?);
            client.batch_execute(&format!("REVOKE ALL ON TABLE {tables} FROM {role}")).await?;
        }
        Ok(())
    }
}

/// Tries again where another node was creating the same tables.
async fn racing<T, F>(attempt: impl Fn() -> F) -> Reply<T>
where
    F: Future<Output = Result<T, tokio_postgres::Error>>,
{
    let mut attempts_left = ATTEMPTS;
    loop {
        match attempt().await {
            Err(cause) if attempts_left > 0 && is_race(&cause) => attempts_left -= 1,
            Err(cause) if cause.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                let what = "this role may not create or read ebbcache's tables";
                return Err(lacking(what, describe(&cause)));
            }
            result => return Ok(result?),
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(5..50))).await;
    }
}

fn lacking(what: &str, cause: String) -> Fault {
    Fault::new(Trouble::Refused, what, cause)
        .with_remedy(Some("docs/postgres.md has the SQL to run"))
}

fn is_race(cause: &tokio_postgres::Error) -> bool {
    let races = [
        SqlState::UNIQUE_VIOLATION,
        SqlState::DUPLICATE_TABLE,
        SqlState::DUPLICATE_OBJECT,
        SqlState::DUPLICATE_SCHEMA,
    ];
    is_conflict(cause) || cause.code().is_some_and(|code| races.contains(code))
}

#[test]
fn the_manual_has_the_sql_that_the_code_runs() {
    let manual = include_str!("../../../docs/postgres.md");
    assert!(manual.contains(&format!("{};\n{MARK}", main_tables(false).statements.join(";\n"))));
    assert!(manual.contains(&index_tables(false).statements.join(";\n")));
    assert!(
        [ROW_LEVEL_TTL.trim(), TAGS_INDEXES, EXPIRIES_INDEXES].iter().all(|it| manual.contains(it))
    );
}

#[test]
fn each_statement_for_cockroach_makes_a_whole_table() {
    let all = [main_tables(true).statements, index_tables(true).statements].concat();
    assert!(all.iter().all(|statement| statement.starts_with("CREATE TABLE")));
    assert_eq!(all.concat().matches("INDEX (").count(), 3);
    assert!(all[4].ends_with(
        "tag),\n    INDEX (tag, space, key) WHERE tag IS NOT NULL, INDEX (expired_at)\n)"
    ));
}
