//! Finds the table that the user means, and makes its trigger.

use std::time::Duration;

use tokio::time::Instant;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::answers::{SqlAnswers, field, is_true, last_row, misconfigured, optional, unexpected};
use super::common::Common;
use super::log::read_only;
use super::names::{LogNames, Trigger, literal};
use super::scripts::{TURN, WhenBusy};
use super::shape::Flaw;
use super::{scripts, shape};
use crate::backoff::Backoff;
use crate::store::contract::{Fault, Reply, Trouble};
use crate::store::{SqlConnection, describe, quote};

/// How long a node keeps asking for its turn to run the script.
const TURN_LIMIT: Duration = Duration::from_secs(10);
/// The script may then wait 10 s for a vacuum, and 5 s for the table.
pub(super) const SETUP_LIMIT: Duration = Duration::from_secs(30);

/// Before this, PostgreSQL had no `pg_current_snapshot`.
const OLDEST_SERVER: u32 = 130_000;

/// Checks that the server can be followed. Gives the log's names, and the role of this session.
pub(super) async fn survey(
    client: &SqlConnection,
    schema: Option<String>,
) -> Reply<(LogNames, String)> {
    let query = "SELECT version() AS name, current_setting('server_version_num') AS version,
        current_schema() AS schema, current_user AS role";
    let row = last_row(client, query).await?.ok_or_else(unexpected)?;
    let is_cockroach = field::<String>(&row, "name")?.contains("CockroachDB");
    if is_cockroach || field::<u32>(&row, "version")? < OLDEST_SERVER {
        let server = if is_cockroach { "CockroachDB" } else { "older" };
        let cause = format!("`Database` needs PostgreSQL 13 or later, and this server is {server}");
        return Err(misconfigured(cause));
    }
    if client.is_read_only() {
        return Err(read_only());
    }
    let lacking = || misconfigured("the role's search path has no schema; give `schema`".into());
    let schema = schema.or(optional(&row, "schema")?).ok_or_else(lacking)?;
    Ok((LogNames::new(schema), field(&row, "role")?))
}

/// Looks for `sql_table` as the user's own queries would: in the URL's schema, then on the role's
/// search path.
pub(super) async fn find(
    client: &Client,
    names: &LogNames,
    url_schema: Option<&str>,
    sql_table: &str,
    columns: &[&str],
) -> Reply<Trigger> {
    let unknown = |cause: &str| misconfigured(format!("cannot follow `{sql_table}`: {cause}"));
    if sql_table.contains('\0') {
        return Err(unknown("a name has no NUL"));
    }
    let first = literal(&url_schema.map(|it| format!("{},", quote(it))).unwrap_or_default());
    let query = format!(
        "SELECT pg_catalog.set_config('search_path',
            pg_catalog.rtrim({first} || pg_catalog.current_setting('search_path'), ','), true);
        SELECT nspname, relname FROM (SELECT) AS one
        LEFT JOIN pg_catalog.pg_class c ON c.oid = pg_catalog.to_regclass({})
        LEFT JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace",
        literal(sql_table)
    );
    let row = match last_row(client, &query).await {
        Err(cause) if is_about_the_request(&cause) => return Err(unknown(&describe(&cause))),
        row => row?.ok_or_else(unexpected)?,
    };
    let Some(table) = optional(&row, "relname")? else {
        return Err(unknown("there is no such table"));
    };
    Trigger::new(names, field(&row, "nspname")?, table, columns)
        .map_err(|error| Fault { error, trouble: Trouble::Refused })
}

/// Class 42 is a bad name or a missing right, and 0A something that is not supported.
fn is_about_the_request(cause: &tokio_postgres::Error) -> bool {
    cause.code().is_some_and(|code| ["42", "0A"].iter().any(|it| code.code().starts_with(it)))
}

/// It fails for a flaw that no script can mend.
pub(super) async fn flaw(
    common: &Common,
    client: &Client,
    trigger: &Trigger,
) -> Reply<Option<Flaw>> {
    let query = shape::query(&common.names, [trigger].into_iter());
    let rows = SqlAnswers::to(client, &query).await?.rows().await?;
    match shape::read(rows.first().ok_or_else(unexpected)?)?.err() {
        Some(flaw) if !flaw.needs_setup() => {
            Err(Fault { error: flaw.error(trigger), trouble: Trouble::Refused })
        }
        flaw => Ok(flaw),
    }
}

/// Runs the script if the trigger has a flaw that `is_to_mend`. With none, it takes no lock and
/// needs no right to make anything.
pub(super) async fn mend(
    common: &Common,
    client: &Client,
    trigger: &Trigger,
    is_to_mend: fn(&Flaw) -> bool,
) -> Reply<()> {
    let (began, mut backoff) = (Instant::now(), Backoff::starting_at(Duration::from_millis(20)));
    while flaw(common, client, trigger).await?.as_ref().is_some_and(is_to_mend) {
        if try_script(common, client, trigger).await? {
            break;
        }
        if began.elapsed() > TURN_LIMIT {
            let cause = "another setup is waiting for a locked table";
            return Err(Fault::new(Trouble::Refused, &cannot_make(trigger), cause));
        }
        backoff.pause(Duration::from_millis(500)).await;
    }
    Ok(())
}

fn cannot_make(trigger: &Trigger) -> String {
    format!("cannot make the trigger on {}", trigger.quoted_table())
}

/// Says whether this node had the turn.
async fn try_script(common: &Common, client: &Client, trigger: &Trigger) -> Reply<bool> {
    let script = |busy| scripts::setup(&common.names, trigger, &common.role, busy);
    // It has to see what other nodes have just made, and its commit has to outlast a crash.
    let statements = format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0;
        SELECT pg_catalog.pg_try_advisory_xact_lock({TURN}) AS has_turn; {}",
        script(WhenBusy::GiveUp)
    );
    let cause = match last_row(client, &statements).await {
        Ok(row) => return is_true(&row.ok_or_else(unexpected)?, "has_turn"),
        Err(cause) => cause,
    };
    let (what, why) = (cannot_make(trigger), describe(&cause));
    Err(match cause.code() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            let script = script(WhenBusy::Wait);
            misconfigured(format!("{what}: {why}. Run this as a role with the right:\n\n{script}"))
        }
        Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            Fault::new(Trouble::Refused, &what, "another transaction keeps it locked")
        }
        _ if is_about_the_request(&cause) => misconfigured(format!("{what}: {why}")),
        _ => cause.into(),
    })
}
