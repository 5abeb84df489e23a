//! How statements are run: alone, or several in one transaction and one round trip.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use deadpool_postgres::ClientWrapper;
use futures::future::{join_all, join3};
use tokio_postgres::types::Type;
use tokio_postgres::{Error, Row};

use super::arrays::{Arrays, Parameter};
use super::fault::is_conflict;
use super::sql;
use super::state::Postgres;
use crate::backoff::Backoff;
use crate::store::contract::Reply;

/// The waits before a statement that lost a conflict is run again.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(16);

pub(super) type Statement<'a> = (&'static str, &'a Arrays<'a>);

/// It goes to the server as soon as it is polled, so several can be sent in order.
enum Ready {
    Prepared(tokio_postgres::Statement),
    Text(String),
}

impl Ready {
    async fn run(
        &self,
        client: &ClientWrapper,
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
        client: &ClientWrapper,
        statement: &str,
        parameters: &[Parameter<'_>],
    ) -> Reply<Vec<Row>> {
        retrying(|| async {
            self.ready(client, statement, parameters).await?.run(client, parameters).await
        })
        .await
    }

    /// The statements are sent together, so no lock is held while the network is crossed.
    pub(super) async fn transact(
        &self,
        client: &ClientWrapper,
        statements: &[Statement<'_>],
    ) -> Reply<Vec<Vec<Row>>> {
        let attempt = || async {
            let mut all = Vec::new();
            for (statement, arrays) in statements {
                let parameters = arrays.parameters();
                all.push((self.ready(client, statement, &parameters).await?, parameters));
            }
            let runs =
                Vec::from_iter(all.iter().map(|(ready, parameters)| ready.run(client, parameters)));
            let begin = client.batch_execute("BEGIN");
            let commit = client.batch_execute("COMMIT");
            let (begun, rows, committed) = join3(begin, join_all(runs), commit).await;
            let rows = begun.and(rows.into_iter().collect())?;
            committed.and(Ok(rows))
        };
        retrying(attempt).await
    }

    async fn ready(
        &self,
        client: &ClientWrapper,
        statement: &str,
        parameters: &[Parameter<'_>],
    ) -> Result<Ready, Error> {
        let statement = self.schema.qualify(statement);
        if self.is_cockroach.load(SeqCst) {
            return Ok(Ready::Text(sql::indexes::with_plain_joins(&statement)));
        }
        if !self.has_sessions.load(SeqCst) {
            return Ok(Ready::Text(statement.into()));
        }
        if client.statement_cache.size() == 0 {
            // Short of the timeout, so that the server ends the wait and the connection is kept.
            let lock_ms = self.settings.timeout.mul_f64(0.9).as_millis().max(1).to_string();
            client.query_typed(sql::SET_UP_SESSION, &[(&lock_ms, Type::TEXT)]).await?;
        }
        let types = Vec::from_iter(parameters.iter().map(|(_, kind)| kind.clone()));
        client.prepare_typed_cached(&statement, &types).await.map(Ready::Prepared)
    }
}
