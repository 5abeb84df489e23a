//! A batch loader over SQLite, and invalidation after an update.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbcache::{BatchLoader, BoxError, Table, async_trait};
use rusqlite::Connection;
use rusqlite::types::Value;

#[derive(Clone)]
struct Database(Arc<Mutex<Connection>>);

impl Database {
    /// SQLite blocks, so its calls stay off the runtime's workers.
    async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, BoxError> {
        let connection = self.0.clone();
        let call = move || Ok(call(&*connection.lock().map_err(|_| "an earlier call panicked")?)?);
        tokio::task::spawn_blocking(call).await?
    }
}

#[async_trait]
impl BatchLoader<i64, String> for Database {
    async fn load_many(&self, ids: &[i64]) -> Result<HashMap<i64, String>, BoxError> {
        println!("  one query for {ids:?}");
        let ids: Vec<Value> = ids.iter().copied().map(Value::from).collect();
        self.run(|db| {
            let mut select = db.prepare("SELECT id, name FROM ports WHERE id IN rarray(?1)")?;
            select.query_map([Rc::new(ids)], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
        })
        .await
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let connection = Connection::open_in_memory()?;
    rusqlite::vtab::array::load_module(&connection)?;
    connection.execute_batch(
        "CREATE TABLE ports (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
         INSERT INTO ports VALUES (1, 'Dover'), (2, 'Calais'), (3, 'Ostend');",
    )?;
    let database = Database(Arc::new(Mutex::new(connection)));
    let ports = Table::builder()
        .expiry(Duration::from_secs(300))
        .not_found_ttl(Duration::from_secs(10))
        .batch_loader(database.clone())
        .build();

    println!("port 1: {:?}", ports.get(&1).await?);
    println!("ports 1 to 4: {} found", ports.get_many(1..=4).await?.len());
    println!("port 4, a remembered miss: {:?}", ports.get(&4).await?);

    // Commit, then delete: a load that read the old row in between is not kept.
    database
        .run(|db| db.execute("UPDATE ports SET name = ?1 WHERE id = ?2", ("Oostende", 3)))
        .await?;
    ports.delete(&3).await;
    let renamed = ports.get(&3).await?;
    println!("port 3 after the update: {renamed:?}");
    assert_eq!((renamed.as_deref(), ports.stats().loads), (Some("Oostende"), 5));
    Ok(())
}
