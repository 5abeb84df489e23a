//! Two processes whose tables are linked. Give it a store's URL, such as `redis://localhost`.
//!
//! A file stands for the database. The second process changes it and deletes the key, which makes
//! the first one load again. No value passes through the store.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ebbcache::{BoxError, LoadingTable, Store, Table};
use tokio::process::Command;

fn files(store: &Store) -> LoadingTable<PathBuf, String> {
    Table::builder()
        .link(store, "files")
        .loader_fn(|path: PathBuf| async { Ok(Some(tokio::fs::read_to_string(path).await?)) })
        .build()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("usage: linked <store URL>")?;
    let store = Store::builder(&url).prefix("ebbcache-example").connect().await?;
    match std::env::args_os().nth(2) {
        None => first(&store, &url).await?,
        Some(path) => second(&store, path.as_ref()).await?,
    }
    // It sends the invalidations that are still waiting, and fails if it cannot.
    Ok(store.close().await?)
}

async fn first(store: &Store, url: &str) -> Result<(), BoxError> {
    let (files, file) = (files(store), tempfile::NamedTempFile::new()?);
    let path = file.path();
    tokio::fs::write(path, "low tide").await?;
    println!("first process reads {:?}", files.get(path).await?);

    let mut changes = files.watch(path);
    if !Command::new(std::env::current_exe()?).arg(url).arg(path).status().await?.success() {
        return Err("the second process failed".into());
    }
    tokio::time::timeout(Duration::from_secs(5), changes.recv()).await?;
    println!("first process has dropped its entry, and reads {:?}", files.get(path).await?);
    Ok(())
}

async fn second(store: &Store, path: &Path) -> Result<(), BoxError> {
    println!("second process changes the file, and deletes its key");
    tokio::fs::write(path, "high tide").await?;
    files(store).delete(path).await;
    Ok(())
}
