//! The service's own database, which is not the cache's store.

use deadpool_postgres::{Manager, Pool};
use ebbcache::BoxError;
use tokio_postgres::NoTls;

/// The lock lets copies of the service start at once.
const SCHEMA: &str = "
    SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS users (id INT8 PRIMARY KEY, name TEXT NOT NULL);
    INSERT INTO users SELECT n, 'user ' || n FROM generate_series(1, 100) AS n ON CONFLICT DO NOTHING;
    CREATE TABLE IF NOT EXISTS sign_outs (
        user_id INT8, token TEXT, at TIMESTAMPTZ NOT NULL DEFAULT now(), PRIMARY KEY (user_id, token)
    )";

pub async fn open(url: &str) -> Result<Pool, BoxError> {
    let database = Pool::builder(Manager::new(url.parse()?, NoTls)).build()?;
    database.get().await?.batch_execute(SCHEMA).await?;
    Ok(database)
}
