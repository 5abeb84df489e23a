//! What the closure of `follow` is given, and what it answers.

use std::any::type_name;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::names::Trigger;
use crate::BoxError;

/// The named columns of a row, as it was before a change or after it.
///
/// ```
/// use ebbcache::{BoxError, Outdated, Row};
/// fn seat(row: &Row) -> Result<Outdated<(String, u32)>, BoxError> {
///     Ok(Outdated::Key((row.parse("flight")?, row.parse("seat")?)))
/// }
/// ```
pub struct Row {
    trigger: Arc<Trigger>,
    /// In the order of the trigger's columns.
    values: Vec<Option<String>>,
    /// A closure has asked for a column that is not here, and may have taken that for NULL.
    is_misread: AtomicBool,
}

/// What a changed row makes out of date in one table.
///
/// ```
/// use ebbcache::{BoxError, Outdated, Row};
/// fn front_page(row: &Row) -> Result<Outdated<String>, BoxError> {
///     Ok(if row.parse("is_published")? { Outdated::All } else { Outdated::Nothing })
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outdated<K> {
    /// The entry with this key.
    Key(K),
    /// The entries that [`tags_by`](crate::Builder::tags_by) gave this tag. In a table without
    /// tags, it means `All`.
    Tag(String),
    /// Every entry.
    All,
    /// No entry.
    Nothing,
}

impl Row {
    pub(super) fn new(trigger: Arc<Trigger>, values: Vec<Option<String>>) -> Self {
        Self { trigger, values, is_misread: AtomicBool::new(false) }
    }

    /// The column's text, or `None` for NULL. It is the same whoever wrote the row: `true` and
    /// `false`, `2026-01-31`, `2026-01-31T09:30:00` with a `Z` if it has a time zone, and `\x00ff`
    /// for bytes. Other types read as `psql` shows them.
    ///
    /// A column that was not named in [`rows`](crate::Database::rows) gives `None` too, and the
    /// table then drops everything.
    ///
    /// ```
    /// use ebbcache::{BoxError, Outdated, Row};
    /// fn team(row: &Row) -> Result<Outdated<String>, BoxError> {
    ///     Ok(row.text("team").map_or(Outdated::Nothing, |team| Outdated::Key(team.into())))
    /// }
    /// ```
    pub fn text(&self, column: &str) -> Option<&str> {
        let place = self.trigger.columns.iter().position(|name| name == column);
        self.is_misread.fetch_or(place.is_none(), Relaxed);
        self.values.get(place?)?.as_deref()
    }

    /// Parses the column's [`text`](Self::text). It fails for NULL.
    ///
    /// ```
    /// use ebbcache::{BoxError, Outdated, Row};
    /// fn user(row: &Row) -> Result<Outdated<uuid::Uuid>, BoxError> {
    ///     Ok(Outdated::Key(row.parse("id")?))
    /// }
    /// ```
    pub fn parse<T: FromStr>(&self, column: &str) -> Result<T, BoxError> {
        let text = self.text(column);
        let text = text.ok_or_else(|| BadColumn(format!("the row has no value in `{column}`")))?;
        let cause = |_| BadColumn(format!("`{column}` does not parse as {}", type_name::<T>()));
        Ok(text.parse().map_err(cause)?)
    }

    /// Whether it was misread since this was last asked.
    pub(super) fn take_misreading(&self) -> bool {
        self.is_misread.swap(false, Relaxed)
    }
}

/// An error of `Row::parse`. It quotes no value, so it may be logged.
#[derive(Debug)]
pub(super) struct BadColumn(pub(super) String);

impl fmt::Display for BadColumn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadColumn {}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.trigger.columns.iter().zip(&self.values)).finish()
    }
}
