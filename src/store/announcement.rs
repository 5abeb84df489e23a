//! What linked tables tell each other. `docs/contributing/stored-format.md` describes the bytes.

use std::sync::Arc;

use rmpv::ValueRef;

use super::contract::{Notice, Subject, Token};
use crate::engine::LinkScope;

/// A linked table on one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LinkId {
    pub(crate) name: Arc<str>,
    /// The table ignores what carries its own token.
    pub(crate) origin: Token,
}

/// One invalidation, for the tables on other nodes that are linked with these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Announcement {
    pub(crate) tables: Arc<[LinkId]>,
    pub(crate) scope: LinkScope,
}

/// One notice of them all, which keeps their order.
pub(super) fn encode(announcements: &[Announcement]) -> Vec<u8> {
    let all = announcements.chunk_by(|one, next| one.tables == next.tables);
    let mut body = Vec::new();
    // Writing to a vector cannot fail.
    _ = rmpv::encode::write_value_ref(&mut body, &ValueRef::Array(all.map(pack_series).collect()));
    Notice { table: "", origin: 0, subject: Subject::Links(&body) }.encode()
}

fn pack_series(series: &[Announcement]) -> ValueRef<'_> {
    let tables = series[0].tables.iter().map(|LinkId { name, origin }| {
        ValueRef::Array(vec![ValueRef::from(&**name), ValueRef::from(*origin)])
    });
    let scopes = series.iter().map(|announcement| match &announcement.scope {
        LinkScope::Key(key) => ValueRef::Binary(key),
        LinkScope::Tag(tag) => ValueRef::from(&**tag),
        LinkScope::WholeTable => ValueRef::Nil,
    });
    ValueRef::Array([ValueRef::Array(tables.collect())].into_iter().chain(scopes).collect())
}

/// Successive announcements for the same tables.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Series {
    pub(super) tables: Vec<LinkId>,
    pub(super) scopes: Vec<LinkScope>,
}

pub(super) fn decode(mut body: &[u8]) -> Option<Vec<Series>> {
    let ValueRef::Array(all) = rmpv::decode::read_value_ref(&mut body).ok()? else { return None };
    all.iter().map(unpack_series).collect()
}

fn unpack_series(series: &ValueRef<'_>) -> Option<Series> {
    let (tables, scopes) = series.as_array()?.split_first()?;
    let table = |table: &ValueRef<'_>| match &table.as_array()?[..] {
        [ValueRef::String(name), ValueRef::Integer(origin)] => {
            Some(LinkId { name: name.as_str()?.into(), origin: origin.as_i64()? })
        }
        _ => None,
    };
    let scope = |scope: &ValueRef<'_>| match scope {
        ValueRef::Binary(key) => LinkScope::Key((*key).into()),
        ValueRef::String(tag) => {
            tag.as_str().map_or(LinkScope::WholeTable, |it| LinkScope::Tag(it.into()))
        }
        _ => LinkScope::WholeTable,
    };
    let tables = tables.as_array()?.iter().map(table).collect::<Option<_>>()?;
    Some(Series { tables, scopes: scopes.iter().map(scope).collect() })
}
