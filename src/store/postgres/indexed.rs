//! Writes to tables with tags or reports, each in one transaction with its rows there.
//!
//! A fill locks the log's counter before it checks the log. So an invalidation either is logged
//! before that check, or finds the committed index rows.

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::arrays::{Arrays, Asked, one_for_each_key, places};
use super::dialer::SqlConnection;
use super::sql::{self, indexes};
use super::state::Postgres;
use super::statements::Statement;
use crate::store::codec::Envelope;
use crate::store::contract::{Digest, Fill, LogPosition, Reply, millis, names_reaching};

/// What a statement does to its entries, which their tags must follow.
#[derive(Clone, Copy)]
pub(super) enum Effect<'a> {
    /// One for each row. They store only values whose tags have not been invalidated meanwhile.
    Fills(&'a [&'a Fill]),
    Stores,
    Retimes,
    Removes,
}

/// The columns of `indexes::ROWS`.
pub(super) fn entries<'r>(rows: &'r [Asked<'_>]) -> Arrays<'r> {
    let rows = one_for_each_key(rows);
    places(&rows)
        .column(Type::BYTEA_ARRAY, &rows, |row| {
            (row.key.len() != row.full_key.len()).then_some(row.full_key)
        })
        .column(Type::INT8_ARRAY, &rows, |row| row.space.keep_for.map(millis))
}

fn digests<'r>(row: &'r Asked<'_>) -> &'r [Digest] {
    Envelope::of(row.bytes.as_deref().unwrap_or_default()).digests
}

/// The columns of `indexes::NAMED`, from each row with its lease's position and one of its names.
fn named<'r>(all: Vec<(&'r Asked<'_>, LogPosition, Vec<u8>)>) -> Arrays<'r> {
    places(&Vec::from_iter(all.iter().map(|(row, ..)| *row)))
        .column(Type::INT8_ARRAY, &all, |(row, ..)| row.token)
        .column(Type::INT8_ARRAY, &all, |(_, position, _)| *position as i64)
        .column(Type::BYTEA_ARRAY, all, |(.., name)| name)
}

fn tags_of<'r>(rows: &'r [Asked<'_>]) -> Arrays<'r> {
    let mut all = Vec::new();
    for row in rows {
        all.extend(digests(row).iter().map(|digest| (row, 0, digest.to_vec())));
    }
    named(all)
}

/// The names under which the log would have an invalidation that outdates one of these fills.
fn names_outdating<'r>(rows: &'r [Asked<'_>], fills: &[&Fill]) -> Arrays<'r> {
    let mut all = Vec::new();
    for (row, fill) in rows.iter().zip(fills) {
        let names = names_reaching(row.space, digests(row));
        all.extend(names.into_iter().map(|name| (row, fill.leased_at, name)));
    }
    named(all)
}

impl Postgres {
    /// Runs a statement that writes these rows' entries, and gives what it returns.
    pub(super) async fn write(
        &self,
        client: &SqlConnection,
        write: Statement<'_>,
        rows: &[Asked<'_>],
        effect: Effect<'_>,
    ) -> Reply<Vec<Row>> {
        // An atomic change keeps the tags that another version has given its value.
        let has_tags = rows.iter().any(|row| row.space.is_tagged || !digests(row).is_empty());
        let has_reports = rows.iter().any(|row| row.space.keep_for.is_some());
        if !has_tags && !has_reports {
            let (statement, arrays) = write;
            return self.query(client, statement, &arrays.parameters()).await;
        }
        self.index_tables.ready().await?;
        let entries = entries(rows);
        let tags = tags_of(rows);
        let log = Arrays::default().and(Type::TEXT, &self.tag_log);
        let names;

        let mut statements = vec![(indexes::LOCK, &entries)];
        if has_tags && let Effect::Fills(fills) = effect {
            names = names_outdating(rows, fills)
                .and(Type::TEXT, &self.tag_log)
                .and(Type::TEXT, &self.tags_under_way);
            statements.extend([(sql::LOCK_LOG, &log), (indexes::REFUSE, &names)]);
        }
        if has_reports {
            statements.push((indexes::UNREPORT, &entries));
        }
        let place_of_write = statements.len();
        statements.push(write);
        if has_reports {
            statements.push((indexes::REPORT, &entries));
        }
        if has_tags {
            statements.push((indexes::UNTAG, &entries));
            match effect {
                Effect::Fills(_) | Effect::Stores => statements.push((indexes::TAG, &tags)),
                Effect::Retimes => statements.push((indexes::RETIME_TAGS, &entries)),
                Effect::Removes => {}
            }
        }
        Ok(self.transact(client, &statements).await?.swap_remove(place_of_write))
    }
}
