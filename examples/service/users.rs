//! Users: read through a batch loader, and invalidated on update.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use deadpool_postgres::Pool;
use ebbcache::{BatchLoader, BoxError, Error, SharedTable, Store, Table, async_trait};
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

struct Rows(Pool);

#[async_trait]
impl BatchLoader<i64, User> for Rows {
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
    pub table: SharedTable<i64, User>,
    pub directory: Directory,
    database: Pool,
}

impl Users {
    pub async fn open(database: Pool, store: &Store, ttl: Duration) -> Result<Self, Error> {
        let builder = Table::builder()
            .name("users")
            .max_entries(100_000)
            .expiry(ttl)
            .jitter(0.1)
            .not_found_ttl(Duration::from_secs(5))
            .max_concurrent_loads(8)
            .load_timeout(Duration::from_secs(3))
            .error_backoff(Duration::from_millis(500))
            .stale_if_error(Duration::from_secs(3_600))
            .batch_loader(Rows(database.clone()));
        let directory = directory::open(database.clone(), store, ttl).await?;
        Ok(Self { table: builder.build_shared(store).await?, directory, database })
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
    // In a task of its own, or a client that hangs up could stop it between the two steps.
    let commit_then_delete = tokio::spawn(async move {
        let database = users.database.get().await?;
        let updated =
            database.execute("UPDATE users SET name = $2 WHERE id = $1", &[&id, &name]).await;
        // Both are tried, since the node repeats only an invalidation that it was asked for.
        let tag = directory::tag(id);
        let (user, pages) =
            tokio::join!(users.table.delete(&id), users.directory.invalidate_tag(&tag));
        user.and(pages)?;
        Ok::<_, BoxError>(updated? == 1)
    });
    let found = commit_then_delete.await.map_err(unavailable)?.map_err(unavailable)?;
    found.then_some(StatusCode::NO_CONTENT).ok_or(NO_SUCH_USER)
}
