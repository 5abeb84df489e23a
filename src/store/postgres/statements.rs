//! How statements are run: alone, or several in one transaction and one round trip.
//!
//! Writes run under `READ COMMITTED`, whatever the default is. They wait nine tenths of the store's
//! timeout for a lock, and are retried after a deadlock. On CockroachDB they are `SERIALIZABLE`,
//! since it takes no lock for `DO UPDATE … WHERE false`.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::{join_all, join3};
use tokio_postgres::types::Type;
use tokio_postgres::{Error, Row};

use super::arrays::{Arrays, Parameter};
use super::dialer::SqlConnection;
use super::fault::is_conflict;
use super::sql;
use super::state::Postgres;
use crate::backoff::Backoff;
use crate::store::contract::{Reply, millis};

/// The waits before a statement that lost a conflict is run again.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(16);

/// So that a short timeout does not end the connections of a node that is only busy.
const LEAST_IDLE_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum SessionKind {
    /// It is ours alone, so it may keep settings and prepared statements.
    Own,
    /// It may go to another client after any transaction, and must be left as it was found.
    Pooled,
    Cockroach,
}

pub(super) type Statement<'a> = (&'static str, &'a Arrays<'a>);

/// It goes to the server as soon as it is polled, so several can be sent in order.
enum Ready {
    Prepared(tokio_postgres::Statement),
    Text(String),
}

impl Ready {
    async fn run(
        &self,
        client: &SqlConnection,
        parameters: &[Parameter<'_>],
    ) -> Result<Vec<Row>, Error> {
        match self {
            Self::Text(text) => client.query_typed(text, parameters).await,
            Self::Prepared(prepared) => {
                client
                    .query(prepared, &Vec::from_iter(parameters.iter().map(|(value, _)| *value)))
                    .await
            }
        }
    }
}

fn is_plain_read(statement: &str) -> bool {
    statement.trim_start().starts_with("SELECT")
}

/// Retries conflicts, for as long as the caller's timeout allows.
async fn retrying<T, F: Future<Output = Result<T, Error>>>(attempt: impl Fn() -> F) -> Reply<T> {
    let mut backoff = Backoff::starting_at(FIRST_RETRY_PAUSE);
    loop {
        match attempt().await {
            Err(cause) if is_conflict(&cause) => {}
            result => return Ok(result?),
        }
        tracing::debug!("retrying a statement that lost a conflict");
        backoff.pause(LONGEST_RETRY_PAUSE).await;
    }
}

impl Postgres {
    pub(super) async fn query(
        &self,
        client: &SqlConnection,
        statement: &str,
        parameters: &[Parameter<'_>],
    ) -> Reply<Vec<Row>> {
        let session = self.session_of(client);
        // Only a transaction can have settings of its own, and a plain read needs none.
        if session == SessionKind::Pooled && !is_plain_read(statement) {
            let all = [(statement, parameters.to_vec())];
            return Ok(self.in_transaction(client, &all).await?.swap_remove(0));
        }
        retrying(|| async {
            self.ready(client, session, statement, parameters).await?.run(client, parameters).await
        })
        .await
    }

    /// The statements are sent together, so no lock is held while the network is crossed.
    pub(super) async fn transact(
        &self,
        client: &SqlConnection,
        statements: &[Statement<'_>],
    ) -> Reply<Vec<Vec<Row>>> {
        let all = statements.iter().map(|(statement, arrays)| (*statement, arrays.parameters()));
        let all = Vec::from_iter(all);
        self.in_transaction(client, &all).await
    }

    async fn in_transaction(
        &self,
        client: &SqlConnection,
        statements: &[(&str, Vec<Parameter<'_>>)],
    ) -> Reply<Vec<Vec<Row>>> {
        let session = self.session_of(client);
        let begin = self.begin(session);
        let attempt = || async {
            let mut all = Vec::new();
            for (statement, parameters) in statements {
                all.push((self.ready(client, session, statement, parameters).await?, parameters));
            }
            let runs =
                Vec::from_iter(all.iter().map(|(ready, parameters)| ready.run(client, parameters)));
            let begin = client.batch_execute(&begin);
            let commit = client.batch_execute("COMMIT");
            let (begun, rows, committed) = join3(begin, join_all(runs), commit).await;
            let rows = begun.and(rows.into_iter().collect())?;
            committed.and(Ok(rows))
        };
        retrying(attempt).await
    }

    fn session_of(&self, client: &SqlConnection) -> SessionKind {
        if self.is_cockroach.load(SeqCst) {
            SessionKind::Cockroach
        } else if client.greeting.is_direct && self.has_sessions.load(SeqCst) {
            SessionKind::Own
        } else {
            SessionKind::Pooled
        }
    }

    /// How long a statement waits for a lock. It is short of the timeout, so that the server ends
    /// the wait and the connection is kept.
    fn lock_limit(&self) -> String {
        format!("{}ms", millis(self.settings.timeout.mul_f64(0.9)).max(1))
    }

    /// How long a transaction waits for its next statement. By then this node has given it up.
    fn idle_limit(&self) -> String {
        format!("{}ms", millis(self.settings.timeout.max(LEAST_IDLE_LIMIT)))
    }

    fn begin(&self, session: SessionKind) -> String {
        let isolation = match session {
            SessionKind::Own => return "BEGIN".into(),
            // Under a stricter level, nearly every write would lose the race for the log's counter.
            SessionKind::Pooled => "READ COMMITTED",
            // There, `DO UPDATE … WHERE false` takes no lock, and only this level makes up for it.
            SessionKind::Cockroach => "SERIALIZABLE",
        };
        format!(
            "BEGIN ISOLATION LEVEL {isolation}; SET LOCAL lock_timeout = '{}';
             SET LOCAL idle_in_transaction_session_timeout = '{}'",
            self.lock_limit(),
            self.idle_limit()
        )
    }

    async fn ready(
        &self,
        client: &SqlConnection,
        session: SessionKind,
        statement: &str,
        parameters: &[Parameter<'_>],
    ) -> Result<Ready, Error> {
        let mut statement = self.schema.qualify(statement);
        if session == SessionKind::Pooled && !client.greeting.is_direct && is_plain_read(&statement)
        {
            statement = sql::only_on_a_primary(&statement).into();
        }
        // This signature tells other nodes how long this one waits: see `rescue`.
        let signed =
            format!("/* ebbcache waits {} ms */{statement}", millis(self.settings.timeout));
        match session {
            SessionKind::Cockroach => Ok(Ready::Text(sql::indexes::with_plain_joins(&statement))),
            SessionKind::Pooled => Ok(Ready::Text(signed)),
            SessionKind::Own => {
                if client.statement_cache.size() == 0 {
                    let limits = [self.lock_limit(), self.idle_limit()];
                    let limits = limits.each_ref().map(|limit| (limit as _, Type::TEXT));
                    client.query_typed(sql::SET_UP_SESSION, &limits).await?;
                }
                let types = Vec::from_iter(parameters.iter().map(|(_, kind)| kind.clone()));
                client.prepare_typed_cached(&signed, &types).await.map(Ready::Prepared)
            }
        }
    }
}

#[test]
fn only_cockroach_runs_its_transactions_as_serializable() {
    let settings = crate::store::contract::StoreSettings::new("postgres://host?sslmode=disable");
    let postgres = Postgres::new(&settings).unwrap();
    let begin = |session| postgres.begin(session);
    assert!(begin(SessionKind::Cockroach).starts_with("BEGIN ISOLATION LEVEL SERIALIZABLE;"));
    assert!(begin(SessionKind::Pooled).starts_with("BEGIN ISOLATION LEVEL READ COMMITTED;"));
}
