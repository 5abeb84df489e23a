//! Sends several statements as one message, and reads their rows as they come.
//!
//! One message is one transaction on one server, also behind a pooler. It leaves nothing in the
//! session, and a node that dies cannot leave it open.

use std::pin::Pin;
use std::str::FromStr;
use std::time::Duration;

use futures::TryStreamExt;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow, SimpleQueryStream};

use crate::store::contract::{Fault, Reply, Trouble};
use crate::store::describe;
use crate::{Error, ErrorKind};

/// Two statements that shield ours from the defaults of the role and the database.
///
/// A serializable reader of the log could make a user's write fail. Row security could hide changes
/// without a word. The log's statistics are always out of date, so it is read by its index. Its
/// state need not outlast a crash, so no commit waits for a disk or a standby.
pub(super) const SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SELECT pg_catalog.set_config(name, setting, true) FROM (VALUES
        ('search_path', 'pg_catalog, pg_temp'), ('row_security', 'off'), ('enable_seqscan', 'off'),
        ('jit', 'off'), ('max_parallel_workers_per_gather', '0'), ('synchronous_commit', 'off'),
        ('lock_timeout', '1s'), ('statement_timeout', '0'), ('transaction_timeout', '0'))
    AS settings (name, setting) WHERE pg_catalog.current_setting(name, true) IS NOT NULL";

pub(super) struct SqlAnswers(Pin<Box<SimpleQueryStream>>);

impl SqlAnswers {
    /// Runs the statements under `SETTINGS`.
    pub(super) async fn to(client: &Client, statements: &str) -> Reply<Self> {
        let stream = client.simple_query_raw(&format!("{SETTINGS}; {statements}")).await?;
        let mut answers = Self(Box::pin(stream));
        answers.rows().await?;
        answers.rows().await?;
        Ok(answers)
    }

    /// Gives `None` at the end of each statement.
    pub(super) async fn next_row(&mut self) -> Reply<Option<SimpleQueryRow>> {
        loop {
            match self.0.try_next().await.map_err(explain)?.ok_or_else(unexpected)? {
                SimpleQueryMessage::Row(row) => return Ok(Some(row)),
                SimpleQueryMessage::CommandComplete(_) => return Ok(None),
                _ => {}
            }
        }
    }

    /// Those of the next statement.
    pub(super) async fn rows(&mut self) -> Reply<Vec<SimpleQueryRow>> {
        let mut rows = Vec::new();
        while let Some(row) = self.next_row().await? {
            rows.push(row);
        }
        Ok(rows)
    }
}

fn explain(cause: tokio_postgres::Error) -> Fault {
    let absences = [
        SqlState::UNDEFINED_TABLE,
        SqlState::INVALID_SCHEMA_NAME,
        SqlState::INSUFFICIENT_PRIVILEGE,
    ];
    if cause.code().is_some_and(|code| absences.contains(code)) {
        let cause = describe(&cause);
        return misconfigured(format!(
            "cannot read the log: {cause}; `rows` or `setup_sql` restores it"
        ));
    }
    cause.into()
}

/// The last row of the whole message, once its transaction has committed.
pub(super) async fn last_row(
    client: &Client,
    statements: &str,
) -> Result<Option<SimpleQueryRow>, tokio_postgres::Error> {
    let row = |message| match message {
        SimpleQueryMessage::Row(row) => Some(row),
        _ => None,
    };
    Ok(client.simple_query(statements).await?.into_iter().rev().find_map(row))
}

pub(super) fn optional<T: FromStr>(row: &SimpleQueryRow, column: &str) -> Reply<Option<T>> {
    row.try_get(column)?.map(|text| text.parse().map_err(|_| unexpected())).transpose()
}

pub(super) fn field<T: FromStr>(row: &SimpleQueryRow, column: &str) -> Reply<T> {
    optional(row, column)?.ok_or_else(unexpected)
}

/// NULL counts as false.
pub(super) fn is_true(row: &SimpleQueryRow, column: &str) -> Reply<bool> {
    Ok(row.try_get(column)? == Some("t"))
}

pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = Reply<T>>) -> Reply<T> {
    let silent = |_| {
        let cause = format!("the database did not answer within {limit:?}");
        Err(Fault { error: Error::new(ErrorKind::Store, cause), trouble: Trouble::Silent })
    };
    tokio::time::timeout(limit, work).await.unwrap_or_else(silent)
}

pub(super) fn misconfigured(cause: String) -> Fault {
    Fault { error: Error::config(cause), trouble: Trouble::Refused }
}

pub(super) fn unexpected() -> Fault {
    Fault::new(Trouble::Refused, "cannot follow the database", "its answer has an unknown form")
}
