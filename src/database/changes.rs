//! Reads the rows that some transactions changed, in bounded time and memory.

use std::ops::Range;
use std::sync::Arc;

use super::answers::{SqlAnswers, field, is_true, unexpected};
use super::names::{LogNames, list};
use super::row::Row;
use super::snapshot::Xid;
use super::watch::Watch;
use crate::store::contract::Reply;

/// Of one trigger in one poll. Past this, it is quicker to drop everything.
const MAX_ROWS: usize = 100_000;
/// Of all triggers in one poll.
const MAX_BYTES: usize = 32 << 20;

/// What one trigger has logged.
pub(super) enum Changes {
    Rows(Vec<Row>),
    /// Any row may have changed.
    Unknown,
}

/// `OFFSET 0` keeps the planner to one look in the index for each trigger and range.
pub(super) fn query(names: &LogNames, watches: &[Arc<Watch>], ended: &[Range<Xid>]) -> String {
    let sources = list(watches, |watch| watch.trigger.id.to_string());
    let starts = list(ended, |range| range.start.to_string());
    let ends = list(ended, |range| range.end.to_string());
    let widest = watches.iter().map(|watch| watch.trigger.columns.len()).max().unwrap_or(0);
    let texts = String::from_iter((1..=widest).map(|column| format!("texts[{column}], ")));
    format!(
        "SELECT {texts}place - 1 AS place, texts IS NULL AS is_unreadable
        FROM unnest('{{{sources}}}'::int8[]) WITH ORDINALITY AS wanted (source, place), LATERAL (
            SELECT texts
            FROM unnest('{{{starts}}}'::xid8[], '{{{ends}}}'::xid8[]) AS ended (low, high),
            LATERAL (SELECT texts FROM {}
                WHERE source = wanted.source AND xid >= low AND xid < high OFFSET 0) AS logged
            LIMIT {}) AS changed",
        names.log,
        MAX_ROWS + 1
    )
}

/// Reads the rows of `query`, and gives each watch's changes.
pub(super) async fn read(answers: &mut SqlAnswers, watches: &[Arc<Watch>]) -> Reply<Vec<Changes>> {
    let shapes = Vec::from_iter(watches.iter().map(|watch| watch.shape()));
    let mut all = Vec::from_iter(watches.iter().map(|_| Changes::Rows(Vec::new())));
    let mut bytes = 0;
    while let Some(logged) = answers.next_row().await? {
        let place: usize = field(&logged, "place")?;
        let changes = all.get_mut(place).ok_or_else(unexpected)?;
        let Changes::Rows(rows) = changes else { continue };
        let is_readable = !is_true(&logged, "is_unreadable")?;
        let has_room = rows.len() < MAX_ROWS && bytes < MAX_BYTES;
        let Some(shape) = shapes[place].as_ref().filter(|_| is_readable && has_room) else {
            *changes = Changes::Unknown;
            continue;
        };

        let trigger = &watches[place].trigger;
        let mut values = Vec::with_capacity(trigger.columns.len());
        for column in 0..trigger.columns.len() {
            let text = logged.try_get(column)?;
            bytes += size_of::<String>() + text.map_or(0, str::len);
            values.push(text.map(|text| shape.spell(column, text)));
        }
        bytes += size_of::<Row>();
        rows.push(Row::new(trigger.clone(), values));
    }
    Ok(all)
}
