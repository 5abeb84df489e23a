//! Pages of users. A renamed user is on many pages, and a tag finds them all. A new user
//! would be on none yet, so a route that added one would `clear` the pages.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use deadpool_postgres::Pool;
use ebbcache::{BoxError, Error, Loader, SharedTable, Store, Table, async_trait};

use crate::users::User;
use crate::{Reply, unavailable};

/// Keyed by the id that the page starts from.
pub type Directory = SharedTable<i64, Vec<User>>;

struct Pages(Pool);

#[async_trait]
impl Loader<i64, Vec<User>> for Pages {
    async fn load(&self, first: &i64) -> Result<Option<Vec<User>>, BoxError> {
        let sql = "SELECT id, name FROM users WHERE id >= $1 ORDER BY id LIMIT 10";
        Ok(Some(self.0.get().await?.query(sql, &[first]).await?.iter().map(User::from).collect()))
    }
}

pub fn tag(user: i64) -> String {
    format!("user:{user}")
}

pub async fn open(database: Pool, store: &Store, ttl: Duration) -> Result<Directory, Error> {
    let builder = Table::<i64, Vec<User>>::builder()
        .name("directory")
        .max_entries(10_000)
        .expiry(ttl)
        .tags_by(|_, page| page.iter().map(|user| tag(user.id)).collect::<Vec<_>>())
        .max_concurrent_loads(8)
        .load_timeout(Duration::from_secs(3))
        .loader(Pages(database));
    builder.build_shared(store).await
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
