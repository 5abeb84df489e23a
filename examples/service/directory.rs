//! Pages of users. A user is on many pages, and a tag finds them all.

use std::ops::RangeInclusive;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use deadpool_postgres::Pool;
use ebbcache::{BoxError, Loader, LoadingTable, Outdated, Rows, Table, async_trait};

use crate::users::User;
use crate::{Reply, unavailable};

/// Keyed by the id that the page starts from.
pub type Directory = LoadingTable<i64, Vec<User>>;

struct Pages(Pool);

#[async_trait]
impl Loader<i64, Vec<User>> for Pages {
    async fn load(&self, first: &i64) -> Result<Option<Vec<User>>, BoxError> {
        let sql = "SELECT id, name FROM users WHERE id BETWEEN $1 AND $2 ORDER BY id";
        let rows = self.0.get().await?.query(sql, &[first, ids_from(*first).end()]).await?;
        Ok(Some(rows.iter().map(User::from).collect()))
    }
}

fn ids_from(first: i64) -> RangeInclusive<i64> {
    first..=first.saturating_add(9)
}

fn tag(user: i64) -> String {
    format!("user:{user}")
}

pub fn open(pool: Pool, rows: &Rows, ttl: Duration) -> Directory {
    Table::<i64, Vec<User>>::builder()
        .name("directory")
        .max_entries(10_000)
        .expiry(ttl)
        // Ids that no user has yet are tagged too, so that a new user reaches its pages.
        .tags_by(|first, _| ids_from(*first).map(tag))
        .follow(rows, |row| Ok(Outdated::Tag(tag(row.parse("id")?))))
        .max_concurrent_loads(8)
        .load_timeout(Duration::from_secs(3))
        .loader(Pages(pool))
        .build()
}

pub fn routes(directory: Directory) -> Router {
    Router::new().route("/directory/{first}", get(page)).with_state(directory)
}

async fn page(
    State(directory): State<Directory>,
    Path(first): Path<i64>,
) -> Reply<Json<Vec<User>>> {
    Ok(Json(directory.get(&first).await.map_err(unavailable)?.unwrap_or_default()))
}
