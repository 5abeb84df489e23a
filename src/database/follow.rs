//! Makes a table follow some rows, and turns changed rows into its keys and tags.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;

use super::dependent::{Dependent, Loss, Removal};
use super::handle::Rows;
use super::row::{BadColumn, Outdated, Row};
use crate::catch_panic::catch_panic;
use crate::engine::{Engine, invalidate_together};
use crate::pace::ENTRIES_PER_YIELD;
use crate::remote::{self, Follower};
use crate::{BoxError, Builder, Key, Table, Value};

type Outdates<K> = Box<dyn Fn(&Row) -> Result<Outdated<K>, BoxError> + Send + Sync>;

impl<K: Key, V: Value, L> Builder<K, V, L> {
    /// Drops entries when these rows change, whatever program changes them.
    ///
    /// After each commit, `outdates` sees each changed row as it was and as it is. The table drops
    /// what it names, with any running load and remembered miss. If it fails or panics, the table
    /// drops everything. It runs in the database's task, so other tables wait while it does.
    ///
    /// Call `follow` once for each SQL table that the values are made from. A node that cannot
    /// prove that it follows drops its entries within 3 s, and keeps new ones for at most 1 s until
    /// it can. The [guide](crate::guide::following) has more.
    ///
    /// ```
    /// # async fn example(db: ebbcache::Database) -> Result<(), ebbcache::Error> {
    /// use ebbcache::{Outdated, Table};
    /// let rows = db.rows("users", &["id"]).await?;
    /// let names = Table::<i64, String>::builder()
    ///     .follow(&rows, |row| Ok(Outdated::Key(row.parse("id")?)))
    ///     .build();
    /// # Ok(()) }
    /// ```
    pub fn follow(
        mut self,
        rows: &Rows,
        outdates: impl Fn(&Row) -> Result<Outdated<K>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let rows = rows.clone();
        self.follows.push(Box::new(move |table| join(table, rows, Box::new(outdates))));
        self
    }
}

fn join<K: Key, V: Value>(table: &Table<K, V>, rows: Rows, outdates: Outdates<K>) {
    let engine = &table.engine;
    let following = Arc::new(Following {
        engine: engine.weak.clone(),
        follower: Arc::new(Follower::new(engine)),
        rows,
        outdates,
        has_warned: AtomicBool::new(false),
    });
    engine.attach(following.clone());
    following.rows.watch.add(&(following.clone() as _));
}

struct Following<K, V> {
    engine: Weak<Engine<K, V>>,
    follower: Arc<Follower>,
    /// Keeps the database's task running for as long as the table lives.
    rows: Rows,
    outdates: Outdates<K>,
    has_warned: AtomicBool,
}

impl<K: Key, V: Value> Dependent for Following<K, V> {
    fn follower(&self) -> &Follower {
        &self.follower
    }

    fn judge<'a>(&'a self, rows: &'a [Row]) -> BoxFuture<'a, Loss> {
        Box::pin(async move {
            let Some(engine) = self.engine.upgrade() else { return Loss::Nothing };
            let follower = self.follower.clone();
            let mut doomed =
                Doomed { engine, follower, keys: HashSet::new(), tags: HashSet::new() };
            for (done, row) in rows.iter().enumerate() {
                if done % ENTRIES_PER_YIELD == ENTRIES_PER_YIELD - 1 {
                    tokio::task::yield_now().await;
                }
                // The key's `Hash` and `Eq` are the user's code too.
                let added = catch_unwind(AssertUnwindSafe(|| self.add(&mut doomed, row)));
                match added.unwrap_or_else(|_| Err("it panicked".into())) {
                    Ok(true) => {}
                    Ok(false) => return Loss::Everything,
                    Err(cause) => {
                        self.warn_once(&doomed.engine.name, &cause);
                        return Loss::Everything;
                    }
                }
            }
            let is_empty = doomed.keys.is_empty() && doomed.tags.is_empty();
            if is_empty { Loss::Nothing } else { Loss::Part(Box::new(doomed)) }
        })
    }
}

impl<K: Key, V: Value> Following<K, V> {
    /// Says whether any of the table may stay. An error is the text to log.
    fn add(&self, doomed: &mut Doomed<K, V>, row: &Row) -> Result<bool, String> {
        // A closure that failed for another table may have left the mark.
        row.take_misreading();
        let outdated = (self.outdates)(row).map_err(|cause| match cause.downcast::<BadColumn>() {
            Ok(ours) => ours.0,
            // The user's own text may quote the row.
            Err(_) => "it gave an error".into(),
        });
        if row.take_misreading() {
            return Err("it asked for a column that `rows` did not name".into());
        }
        match outdated? {
            Outdated::Key(key) => _ = doomed.keys.insert(key),
            Outdated::Tag(_) if doomed.engine.tagging.is_none() => {
                return Err("it gave a tag, and the table has no `tags_by`".into());
            }
            Outdated::Tag(tag) => _ = doomed.tags.insert(tag),
            Outdated::All => return Ok(false),
            Outdated::Nothing => {}
        }
        Ok(true)
    }

    fn warn_once(&self, table: &str, cause: &str) {
        if !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(table, cause, "the closure of `follow` failed, which empties the table");
        }
    }
}

/// The keys and tags that one poll has outdated in one table.
struct Doomed<K, V> {
    engine: Arc<Engine<K, V>>,
    follower: Arc<Follower>,
    keys: HashSet<K>,
    tags: HashSet<String>,
}

impl<K: Key, V: Value> Removal for Doomed<K, V> {
    fn steps(&self) -> Box<dyn Iterator<Item = usize> + Send + '_> {
        let engine = &self.engine;
        let keys = self.keys.iter().map(|key| {
            if catch_panic(&engine.name, || remote::drop_key(engine, key)).is_none() {
                Follower::drop_all([&*self.follower]);
            }
            1
        });
        let tags = self.tags.iter().flat_map(|tag| {
            invalidate_together(vec![engine.clone()], tag).map(|entries| entries.max(1))
        });
        Box::new(keys.chain(tags))
    }
}

impl<K, V> Drop for Doomed<K, V> {
    fn drop(&mut self) {
        catch_panic(&self.engine.name, || self.keys.clear());
    }
}
