//! The requests of a round trip as statements take them: an array for each column.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use tokio_postgres::Row;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};

use super::long_keys::{row_key, row_value};
use crate::store::contract::{EntryId, NewValue, Reply, Space, Token, millis};

pub(super) type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

/// A statement's parameters, in order.
#[derive(Default)]
pub(super) struct Arrays<'a>(Vec<(Box<dyn ToSql + Send + Sync + 'a>, Type)>);

impl<'a> Arrays<'a> {
    pub(super) fn and(mut self, kind: Type, value: impl ToSql + Send + Sync + 'a) -> Self {
        self.0.push((Box::new(value), kind));
        self
    }

    pub(super) fn column<R, T: ToSql + Send + Sync + 'a>(
        self,
        kind: Type,
        rows: impl IntoIterator<Item = R>,
        cell: impl FnMut(R) -> T,
    ) -> Self {
        self.and(kind, Vec::from_iter(rows.into_iter().map(cell)))
    }

    pub(super) fn parameters(&self) -> Vec<Parameter<'_>> {
        self.0.iter().map(|(value, kind)| (&**value as _, kind.clone())).collect()
    }
}

/// One row of `sql::ASKED`. Each statement says what it takes from the columns after the key.
pub(super) struct Asked<'a> {
    pub(super) space: &'a Space,
    /// That of `space`, unless that stands for every table.
    pub(super) path: &'a str,
    pub(super) key: Cow<'a, [u8]>,
    /// It differs from `key` if that is a hash.
    pub(super) full_key: &'a [u8],
    pub(super) token: Token,
    pub(super) span: Option<Duration>,
    pub(super) idle: Option<Duration>,
    pub(super) bytes: Option<Cow<'a, [u8]>>,
}

impl<'a> Asked<'a> {
    pub(super) fn at(space: &'a Space, path: &'a str, full_key: &'a [u8]) -> Self {
        let key = row_key(full_key);
        Self { space, path, key, full_key, token: 0, span: None, idle: None, bytes: None }
    }

    pub(super) fn about(entry: &'a EntryId) -> Self {
        Self::at(&entry.space, &entry.space.path, &entry.key)
    }

    /// The token is the stamp, and the span is the TTL.
    pub(super) fn storing(entry: &'a EntryId, value: &'a NewValue) -> Self {
        let NewValue { bytes, expiry, stamp } = value;
        // A statement that began earlier would see a value that is born expired as live.
        let bytes = (!expiry.is_over()).then(|| row_value(&entry.key, bytes));
        Self { token: *stamp, span: expiry.ttl, idle: expiry.idle, bytes, ..Self::about(entry) }
    }
}

/// The positions of the rows, in the order of locking. Of rows with the same key and token, only
/// the last is kept.
pub(super) fn lock_order(rows: &[Asked<'_>]) -> Vec<usize> {
    let named = rows.iter().enumerate().map(|(nth, row)| ((row.path, &row.key, row.token), nth));
    BTreeMap::from_iter(named).into_values().collect()
}

/// One row for each key, in the order of locking. Of reads that want one lease, the last asks.
pub(super) fn one_for_each_key<'r, 'a>(rows: &'r [Asked<'a>]) -> Vec<&'r Asked<'a>> {
    BTreeMap::from_iter(rows.iter().map(|row| ((row.path, &row.key), row))).into_values().collect()
}

/// The first two columns of most statements.
pub(super) fn places<'r>(rows: &[&'r Asked<'_>]) -> Arrays<'r> {
    Arrays::default().column(Type::TEXT_ARRAY, rows, |row| row.path).column(
        Type::BYTEA_ARRAY,
        rows,
        |row| &row.key[..],
    )
}

/// The columns of `sql::ASKED`.
pub(super) fn asked<'r>(rows: &[&'r Asked<'_>]) -> Arrays<'r> {
    places(rows)
        .column(Type::INT8_ARRAY, rows, |row| row.token)
        .column(Type::INT8_ARRAY, rows, |row| row.span.map(millis))
        .column(Type::INT8_ARRAY, rows, |row| row.idle.map(millis))
        .column(Type::BYTEA_ARRAY, rows, |row| row.bytes.as_deref())
}

pub(super) fn asked_in_order<'r>(rows: &'r [Asked<'_>], order: &[usize]) -> Arrays<'r> {
    asked(&Vec::from_iter(order.iter().map(|nth| &rows[*nth])))
}

/// Says for which of the rows a statement gave a space, a key and a token.
pub(super) fn done(rows: &[Asked<'_>], given: &[Row]) -> Reply<Vec<bool>> {
    let done = given.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?)));
    let done = done.collect::<Reply<HashSet<(&str, &[u8], Token)>>>()?;
    Ok(rows.iter().map(|row| done.contains(&(row.path, &row.key, row.token))).collect())
}

/// The first value of the first row, or else false or zero.
pub(super) fn scalar<T: FromSqlOwned + Default>(rows: Vec<Row>) -> Reply<T> {
    Ok(rows.first().map(|row| row.try_get(0)).transpose()?.unwrap_or_default())
}
