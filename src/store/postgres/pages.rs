//! Work on many entries, a page at a time: lists, clears and purges.

use std::time::SystemTime;

use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::arrays::{Arrays, Asked, Parameter, asked};
use super::dialer::SqlConnection;
use super::indexed::entries;
use super::long_keys::{full_key, is_hashed};
use super::sql::{self, indexes};
use super::state::Postgres;
use crate::store::contract::{
    Clear, Cursor, KeyPage, List, Logged, PAGE, Purge, Reach, Reply, Space,
};

/// The most keys over 1,024 bytes in a page of a list, which so stays under 5 MiB.
const LONG_KEYS_PER_PAGE: usize = 64;

/// A cursor is a table's path, a slash and a key. A zero byte makes the least key after this one,
/// so busy writers cannot hold up the pages.
fn cursor_after(path: &str, key: &[u8]) -> Cursor {
    [path.as_bytes(), b"/", key, &[0]].concat()
}

/// The path and the key that a page starts from.
fn start<'a>(space: &Space, cursor: &'a [u8]) -> (String, &'a [u8]) {
    match cursor.iter().position(|byte| *byte == b'/') {
        Some(slash) => (String::from_utf8_lossy(&cursor[..slash]).into(), &cursor[slash + 1..]),
        None if space.is_every_table() => (String::new(), &[]),
        None => (space.path.to_string(), &[]),
    }
}

/// The path and the key in a row's first two columns.
fn place_in(row: &Row) -> Reply<(&str, &[u8])> {
    Ok((row.try_get(0)?, row.try_get(1)?))
}

impl Postgres {
    /// Gives rows that each have a path and a key, and the next cursor.
    async fn page(
        &self,
        client: &SqlConnection,
        space: &Space,
        cursor: &[u8],
    ) -> Reply<(Vec<Row>, Option<Cursor>)> {
        let (path, key) = start(space, cursor);
        let statement = if space.is_every_table() { sql::KEYS_OF_ALL } else { sql::KEYS };
        let parameters: &[Parameter] = &[(&path, Type::TEXT), (&key, Type::BYTEA)];
        let found = self.query(client, statement, parameters).await?;
        let last_of_full_page = found.get(PAGE - 1).map(place_in).transpose()?;
        let next = last_of_full_page.map(|(path, key)| cursor_after(path, key));
        Ok((found, next))
    }

    pub(super) async fn list(&self, client: &SqlConnection, list: &List) -> Reply<KeyPage> {
        let path = &*list.space.path;
        let (found, mut next) = self.page(client, &list.space, &list.cursor).await?;
        let mut keys = Vec::new();
        let mut hashed = Vec::new();
        for row in &found {
            let (_, key) = place_in(row)?;
            if is_hashed(key) {
                hashed.push(key)
            } else {
                keys.push(key.into())
            }
            if hashed.len() == LONG_KEYS_PER_PAGE {
                next = Some(cursor_after(path, key));
                break;
            }
        }
        if hashed.is_empty() {
            return Ok(KeyPage { keys, next });
        }

        let parameters: &[Parameter] = &[(&path, Type::TEXT), (&hashed, Type::BYTEA_ARRAY)];
        let mut count = 0;
        for row in self.query(client, sql::LONG_KEYS, parameters).await? {
            match full_key(row.try_get(0)?, row.try_get(1)?) {
                Some(key) => keys.push(key.into()),
                None => count += 1,
            }
        }
        if count > 0 {
            let table = &*list.space.table;
            tracing::warn!(table, count, "`keys` skips long keys that an earlier release wrote");
        }
        Ok(KeyPage { keys, next })
    }

    pub(super) async fn clear(
        &self,
        client: &SqlConnection,
        Clear { space, reach, cursor }: &Clear,
        deadline: SystemTime,
    ) -> Reply<Option<Cursor>> {
        if *reach == Reach::All && !space.is_indexed() {
            let (path, key) = start(space, cursor);
            let arrays = asked(&[])
                .and(Type::TIMESTAMPTZ, deadline)
                .and(Type::TEXT, path)
                .and(Type::BYTEA, key);
            let last = self.query(client, sql::CLEAR_PAGE, &arrays.parameters()).await?;
            let last = last.first().map(place_in).transpose()?;
            return Ok(last.map(|(path, key)| cursor_after(path, key)));
        }
        let (found, next) = self.page(client, space, cursor).await?;
        let mut rows = Vec::new();
        for row in &found {
            let (path, key) = place_in(row)?;
            if space.covers(path.as_bytes()) {
                rows.push(Asked::at(space, path, key));
            }
        }
        if *reach != Reach::All {
            self.end_leases(client, &rows).await?;
        }
        let least_age = reach.least_age(Instant::now());
        for row in &mut rows {
            row.span = least_age;
        }
        if space.is_indexed() {
            self.erase(client, &rows, deadline).await?;
        } else if !rows.is_empty() {
            let arrays = asked(&Vec::from_iter(&rows)).and(Type::TIMESTAMPTZ, deadline);
            self.query(client, sql::CLEAR, &arrays.parameters()).await?;
        }
        Ok(next)
    }

    pub(super) async fn purge(
        &self,
        client: &SqlConnection,
        purges: &[&Purge],
        deadline: SystemTime,
    ) -> Reply<Vec<Option<Cursor>>> {
        self.index_tables.ready().await?;
        // The log commits before the entries are sought, so a fill either sees it or is found.
        self.put_under_way(client, purges, deadline).await?;

        let starts = Vec::from_iter(purges.iter().map(|purge| start(&purge.space, &purge.cursor)));
        let most = PAGE.div_ceil(purges.len());
        let arrays = Arrays::default()
            .column(Type::BYTEA_ARRAY, purges, |purge| &purge.logged.digest[..])
            .column(Type::TEXT_ARRAY, &starts, |(path, _)| path)
            .column(Type::BYTEA_ARRAY, &starts, |(_, key)| *key)
            .column(Type::TEXT_ARRAY, purges, |Purge { space, .. }| {
                (!space.is_every_table()).then_some(&*space.path)
            })
            .and(Type::INT8, most as i64);
        let found = self.query(client, indexes::FIND_TAGGED, &arrays.parameters()).await?;

        let now = Instant::now();
        let mut cursors = vec![None; purges.len()];
        let mut counts = vec![0; purges.len()];
        let mut rows = Vec::new();
        for row in &found {
            let (path, key) = place_in(row)?;
            let nth = row.try_get::<_, i64>(2)? as usize - 1;
            let Purge { space, logged: Logged { digest, .. }, reach, .. } = purges[nth];
            let span = reach.least_age(now);
            rows.push(Asked { span, bytes: Some(digest.into()), ..Asked::at(space, path, key) });
            counts[nth] += 1;
            if counts[nth] == most {
                cursors[nth] = Some(cursor_after(path, key));
            }
        }
        self.erase(client, &rows, deadline).await?;
        Ok(cursors)
    }

    /// Deletes entries together with their tags and reports: see `indexes::ERASE`.
    async fn erase(
        &self,
        client: &SqlConnection,
        rows: &[Asked<'_>],
        deadline: SystemTime,
    ) -> Reply<()> {
        if rows.is_empty() {
            return Ok(());
        }
        self.index_tables.ready().await?;
        let entries = entries(rows);
        let terms = asked(&Vec::from_iter(rows)).and(Type::TIMESTAMPTZ, deadline);
        let statements =
            [(indexes::LOCK, &entries), (indexes::ERASE, &terms), (indexes::UNTAG, &entries)];
        self.transact(client, &statements).await.map(drop)
    }
}
