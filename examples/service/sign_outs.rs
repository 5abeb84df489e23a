//! One row for each login that expires, whichever copy of the service hears of it.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use deadpool_postgres::Pool;
use ebbcache::{BoxError, Expirations};
use tokio_util::sync::CancellationToken;

use crate::{Reply, unavailable};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub async fn record(mut ended: Expirations<String, i64>, database: Pool, stop: CancellationToken) {
    while let Some(Some((token, user))) = stop.run_until_cancelled(ended.recv()).await {
        // Asking for the next report tells the store that this one is done, so it is retried here.
        while let Err(error) = insert(&database, &token, user).await {
            tracing::warn!("cannot record a sign-out yet: {error}");
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

/// A report can come twice, and the key keeps that to one row.
async fn insert(database: &Pool, token: &str, user: i64) -> Result<(), BoxError> {
    let sql = "INSERT INTO sign_outs (token, user_id) VALUES ($1, $2) ON CONFLICT DO NOTHING";
    database.get().await?.execute(sql, &[&token, &user]).await?;
    Ok(())
}

pub fn routes(database: Pool) -> Router {
    Router::new().route("/users/{id}/sign-outs", get(count)).with_state(database)
}

async fn count(State(database): State<Pool>, Path(id): Path<i64>) -> Reply<Json<i64>> {
    let client = database.get().await.map_err(unavailable)?;
    let row = client.query_one("SELECT count(*) FROM sign_outs WHERE user_id = $1", &[&id]).await;
    Ok(Json(row.map_err(unavailable)?.get(0)))
}
