//! Changes to tables with tags or reports, each in one transaction with its rows there.

use std::collections::BTreeMap;

use deadpool_postgres::ClientWrapper;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::Postgres;
use super::arrays::{Arrays, Place, place, places};
use super::sql::indexes;
use super::statements::Statement;
use crate::shared::codec::digests_in;
use crate::shared::store::invalidation::names_reaching;
use crate::shared::store::request::{Action, NewValue, Request};
use crate::shared::store::server::Reply;

/// The columns of `indexes::ROWS`. Only a statement that writes reports needs the requests.
pub(super) fn rows<'a>(all: impl Iterator<Item = (Place<'a>, Option<&'a Request>)>) -> Arrays<'a> {
    let all = BTreeMap::from_iter(all);
    places(all.keys())
        .column(Type::BYTEA_ARRAY, &all, |((_, key), request)| {
            request.map(|request| &request.key[..]).filter(|full| full.len() != key.len())
        })
        .column(Type::INT8_ARRAY, all.values(), |request| {
            request.and_then(|it| it.space.keep_for).map(|span| span.as_millis() as i64)
        })
}

pub(super) fn rows_of<'a>(requests: &[&'a Request]) -> Arrays<'a> {
    rows(requests.iter().map(|request| (place(request), Some(*request))))
}

/// The columns of `indexes::NAMED`.
fn named<'a>(trip: &[&'a Request], names: fn(&Request, &NewValue) -> Vec<Vec<u8>>) -> Arrays<'a> {
    let values = trip.iter().filter_map(|request| Some((*request, request.action.value()?)));
    let all = Vec::from_iter(values.flat_map(|(request, value)| {
        names(request, value).into_iter().map(move |name| (place(request), value, name))
    }));
    places(all.iter().map(|(place, ..)| place))
        .column(Type::INT8_ARRAY, &all, |(_, value, _)| value.stamp)
        .column(Type::INT8_ARRAY, &all, |(_, value, _)| value.mark as i64)
        .column(Type::BYTEA_ARRAY, all, |(.., name)| name)
}

impl Postgres {
    /// Gives the rows of `change`.
    pub(super) async fn change_indexed(
        &self,
        client: &ClientWrapper,
        change: Statement<'_>,
        trip: &[&Request],
    ) -> Reply<Vec<Row>> {
        self.indexes.ready().await?;
        let has_tags = trip.iter().any(|request| request.space.is_tagged);
        let has_reports = trip.iter().any(|request| request.space.keep_for.is_some());
        let (rows, action) = (rows_of(trip), &trip[0].action);
        let tags = named(trip, |_, value| digests_in(&value.bytes).iter().map(Vec::from).collect());
        let checks = (has_tags && matches!(action, Action::Fill(_))).then(|| {
            let names = named(trip, |it, value| names_reaching(&it.space, &value.bytes).collect());
            let log = Arrays::default().and(Type::TEXT, &self.tag_log);
            (log, names.and(Type::TEXT, &self.tag_log))
        });

        let mut statements = vec![(indexes::LOCK, &rows)];
        if let Some((log, names)) = &checks {
            statements.extend([(indexes::LOCK_LOG, log), (indexes::REFUSE, names)]);
        }
        statements.extend(has_reports.then_some((indexes::UNREPORT, &rows)));
        let place_of_change = statements.len();
        statements.push(change);
        statements.extend(has_reports.then_some((indexes::REPORT, &rows)));
        statements.extend(has_tags.then_some((indexes::UNTAG, &rows)));
        match action {
            Action::Expire(_) if has_tags => statements.push((indexes::RETIME_TAGS, &rows)),
            _ if has_tags && action.value().is_some() => statements.push((indexes::TAG, &tags)),
            _ => {}
        }
        Ok(self.transact(client, &statements).await?.swap_remove(place_of_change))
    }
}
