//! The requests of a round trip as statements take them: an array for each column.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use sha2::{Digest, Sha256};
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use crate::shared::store::request::{Request, Token};
use crate::shared::store::server::Reply;

/// An index entry holds about 2,700 bytes, the space included.
const MAX_PLAIN_KEY: usize = 1_024;
/// Starts a hashed key. No encoded key starts with it.
pub(super) const HASHED_KEY: u8 = 0xFE;

pub(super) fn row_key(key: &[u8]) -> Cow<'_, [u8]> {
    if key.len() <= MAX_PLAIN_KEY {
        key.into()
    } else {
        [&[HASHED_KEY][..], &Sha256::digest(key)].concat().into()
    }
}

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

    pub(super) fn parameters(&self) -> Vec<super::Parameter<'_>> {
        self.0.iter().map(|(value, kind)| (&**value as _, kind.clone())).collect()
    }
}

/// A space and a row's key.
pub(super) type Place<'a> = (&'a str, Cow<'a, [u8]>);

pub(super) fn place(request: &Request) -> Place<'_> {
    (&request.space.path, row_key(&request.key))
}

/// The first two columns of most statements.
pub(super) fn places<'a: 'b, 'b>(all: impl Iterator<Item = &'b Place<'a>> + Clone) -> Arrays<'a> {
    let spaces = Arrays::default().column(Type::TEXT_ARRAY, all.clone(), |place| place.0);
    spaces.column(Type::BYTEA_ARRAY, all, |place| place.1.clone())
}

/// In the order of locking. Of reads that want one lease, the last asks for it.
pub(super) fn sorted<'a>(requests: &[&'a Request]) -> Vec<(Place<'a>, &'a Request)> {
    let rival = |it: &Request| it.action.as_read().map_or(it.action.token(), |_| 0);
    let sorted = BTreeMap::from_iter(requests.iter().map(|it| ((place(it), rival(it)), *it)));
    sorted.into_iter().map(|((place, _), request)| (place, request)).collect()
}

/// The columns of `sql::ASKED`.
pub(super) fn asked<'a>(sorted: &[(Place<'a>, &'a Request)]) -> Arrays<'a> {
    let actions = || sorted.iter().map(|(_, request)| &request.action);
    places(sorted.iter().map(|(place, _)| place))
        .column(Type::INT8_ARRAY, actions(), |action| action.token())
        .column(Type::INT8_ARRAY, actions(), |action| action.spans()[0])
        .column(Type::INT8_ARRAY, actions(), |action| action.spans()[1])
        // A statement that began earlier would see a value that is born expired as live.
        .column(Type::BYTEA_ARRAY, actions(), |action| {
            action.value().filter(|value| !value.expiry.is_over()).map(|value| &value.bytes)
        })
}

/// Says for which requests a statement gave a row.
pub(super) fn done(requests: &[&Request], rows: &[Row]) -> Reply<Vec<bool>> {
    let done = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?)));
    let done = done.collect::<Reply<HashSet<(&str, &[u8], Token)>>>()?;
    let is_done =
        |it: &&Request| done.contains(&(&it.space.path, &row_key(&it.key), it.action.token()));
    Ok(requests.iter().map(is_done).collect())
}
