//! Users: read through a batch loader, and dropped when their rows change.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use deadpool_postgres::Pool;
use ebbcache::{
    BatchLoader, BoxError, Database, Error, LoadingTable, Outdated, Table, async_trait,
};
use serde::{Deserialize, Serialize};
use tokio_postgres::Row;

use crate::directory::{self, Directory};
use crate::{Reply, unavailable};

const MAX_IDS: usize = 1_000;
const MAX_NAME_BYTES: usize = 200;
const NO_SUCH_USER: (StatusCode, &str) = (StatusCode::NOT_FOUND, "no such user\n");

#[derive(Clone, Serialize, Deserialize)]
pub struct User {
    pub id: i64,
    name: String,
}

impl From<&Row> for User {
    fn from(row: &Row) -> Self {
        Self { id: row.get("id"), name: row.get("name") }
    }
}

#[derive(Serialize)]
pub struct Answer {
    #[serde(flatten)]
    user: User,
    stale: bool,
}

struct Select(Pool);

#[async_trait]
impl BatchLoader<i64, User> for Select {
    async fn load_many(&self, ids: &[i64]) -> Result<HashMap<i64, User>, BoxError> {
        let rows = self
            .0
            .get()
            .await?
            .query("SELECT id, name FROM users WHERE id = ANY($1)", &[&ids])
            .await?;
        Ok(rows.iter().map(User::from).map(|user| (user.id, user)).collect())
    }
}

#[derive(Clone)]
pub struct Users {
    pub table: LoadingTable<i64, User>,
    pub directory: Directory,
    pool: Pool,
    commits: Database,
}

impl Users {
    pub async fn open(pool: Pool, commits: Database, ttl: Duration) -> Result<Self, Error> {
        let rows = commits.rows("users", &["id"]).await?;
        let table = Table::builder()
            .name("users")
            .follow(&rows, |row| Ok(Outdated::Key(row.parse("id")?)))
            .max_entries(100_000)
            .expiry(ttl)
            .jitter(0.1)
            .not_found_ttl(Duration::from_secs(5))
            .max_concurrent_loads(8)
            .load_timeout(Duration::from_secs(3))
            .error_backoff(Duration::from_millis(500))
            .stale_if_error(Duration::from_secs(3_600))
            .batch_loader(Select(pool.clone()))
            .build();
        Ok(Self { table, directory: directory::open(pool.clone(), &rows, ttl), pool, commits })
    }

    pub fn routes(self) -> Router {
        let one = get(async |State(users): State<Self>, Path(id)| users.find(id).await);
        Router::new()
            .route("/users", get(many))
            .route("/users/{id}", one.put(rename))
            .with_state(self)
    }

    pub async fn find(&self, id: i64) -> Reply<Json<Answer>> {
        let entry = self.table.get_entry(&id).await.map_err(unavailable)?.ok_or(NO_SUCH_USER)?;
        Ok(Json(Answer { user: entry.value, stale: entry.stale }))
    }
}

#[derive(Deserialize)]
struct Ids {
    ids: String,
}

async fn many(
    State(users): State<Users>,
    Query(Ids { ids }): Query<Ids>,
) -> Reply<Json<Vec<User>>> {
    let ids = ids.split(',').map(|id| id.trim().parse()).collect::<Result<Vec<i64>, _>>().ok();
    let refusal =
        (StatusCode::BAD_REQUEST, "ids must be 1 to 1,000 integers, with commas between\n");
    let ids = ids.filter(|ids| ids.len() <= MAX_IDS).ok_or(refusal)?;
    let mut found = users.table.get_many(ids.clone()).await.map_err(unavailable)?;
    Ok(Json(ids.iter().filter_map(|id| found.remove(id)).collect()))
}

async fn rename(
    State(users): State<Users>,
    Path(id): Path<i64>,
    name: String,
) -> Reply<StatusCode> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains('\0') {
        return Err((StatusCode::BAD_REQUEST, "a name is 1 to 200 bytes of text\n"));
    }
    let client = users.pool.get().await.map_err(unavailable)?;
    let update = client.execute("UPDATE users SET name = $2 WHERE id = $1", &[&id, &name]).await;
    // Loaders need the pool while this request waits below.
    drop(client);
    if update.map_err(unavailable)? == 0 {
        return Err(NO_SUCH_USER);
    }
    // Every copy of the service drops the user by itself. This only lets the client read its write
    // back at once from this one.
    if let Err(cause) = users.commits.catch_up().await {
        tracing::warn!(%cause, "the old name may be served for a few seconds");
    }
    Ok(StatusCode::NO_CONTENT)
}
