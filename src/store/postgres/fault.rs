//! What the database's errors mean.

use deadpool::managed::PoolError;
use tokio_postgres::error::SqlState;

use super::sql;
use crate::Error;
use crate::store::contract::{Fault, Trouble};

pub(super) fn is_conflict(cause: &tokio_postgres::Error) -> bool {
    matches!(
        cause.code(),
        Some(&SqlState::T_R_SERIALIZATION_FAILURE | &SqlState::T_R_DEADLOCK_DETECTED)
    )
}

/// The driver's own text is only a category. The server's detail stays out: it may quote a row.
pub(crate) fn describe(cause: &tokio_postgres::Error) -> String {
    match (cause.as_db_error(), std::error::Error::source(cause)) {
        (Some(refusal), _) => format!("{} ({})", refusal.message(), refusal.code().code()),
        (None, Some(source)) => format!("{cause}: {source}"),
        (None, None) => cause.to_string(),
    }
}

fn judge(code: Option<&str>, cause: String) -> Fault {
    let is = |class| code.is_some_and(|code| code.starts_with(class));
    let refused = "the SQL database refused";
    // Class 08 is a lost connection, 57P a shutdown or a start, and 28 a refused login. PgBouncer
    // and CockroachDB give 08P01 for much else.
    let is_login =
        ["authentication failed", "password missing"].iter().any(|it| cause.contains(it));
    let (trouble, what, remedy) = match code {
        _ if is_login => {
            (Trouble::Denied, "the SQL database refused the login", Some(Fault::CHECK_THE_LOGIN))
        }
        Some(_) if is("28") => (Trouble::Denied, "the SQL database refused the login", None),
        None => (Trouble::Unreachable, "cannot reach the SQL database", None),
        // A division by zero is how `sql::ON_TIME` ends a statement.
        Some("22012") => return Fault::past_deadline(),
        Some("22P02") if cause.contains(sql::NO_PRIMARY) => return Fault::not_primary(),
        Some("25006") => (Trouble::NotPrimary, "the SQL database takes no writes", None),
        Some("08P01") if cause.contains("message size") => {
            (Trouble::Refused, refused, Some("raise sql.conn.max_read_buffer_message_size"))
        }
        Some(_) if is("08") || is("57P") => (Trouble::Unreachable, refused, None),
        Some(_) => (Trouble::Refused, refused, None),
    };
    Fault::new(trouble, what, cause).with_remedy(remedy)
}

impl From<tokio_postgres::Error> for Fault {
    fn from(cause: tokio_postgres::Error) -> Self {
        // TLS with no provider.
        if let Some(error) = std::error::Error::source(&cause).and_then(|it| it.downcast_ref()) {
            return Self { error: Error::clone(error), trouble: Trouble::Denied };
        }
        judge(cause.code().map(SqlState::code), describe(&cause))
    }
}

impl From<PoolError<Fault>> for Fault {
    fn from(cause: PoolError<Fault>) -> Self {
        match cause {
            PoolError::Backend(fault) => fault,
            _ => judge(None, "its pool has closed".into()),
        }
    }
}

#[test]
fn a_message_that_is_too_large_is_no_outage() {
    let trouble = |text: &str| judge(Some("08P01"), text.into()).trouble;
    let too_large = "message size 20 MiB bigger than maximum allowed message size 16 MiB";
    assert!(trouble(too_large) == Trouble::Refused);
    assert!(trouble("server conn crashed?") == Trouble::Unreachable);
}
