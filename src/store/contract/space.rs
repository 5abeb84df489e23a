//! How tables and entries are named in a store.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use super::admission::Admission;
use super::notice::{Notice, Subject};
use super::token::Token;

pub(crate) type EncodedKey = Arc<[u8]>;

/// One table's part of a store.
#[derive(Default)]
pub(crate) struct Space {
    /// The prefix, a colon and the table's name, escaped.
    pub(crate) path: Arc<str>,
    /// Empty in the space that stands for every table of a prefix.
    pub(crate) table: Arc<str>,
    pub(crate) has_loader: bool,
    pub(crate) is_tagged: bool,
    /// How long it keeps a report, if it has reports.
    pub(crate) keep_for: Option<Duration>,
    pub(crate) admission: Admission,
}

impl Space {
    /// Its entries have more in the store than their own records.
    pub(crate) fn is_indexed(&self) -> bool {
        self.is_tagged || self.keep_for.is_some()
    }

    pub(crate) fn is_every_table(&self) -> bool {
        self.table.is_empty()
    }

    /// Whether the table at `path` is this one, or one of those that it stands for.
    pub(crate) fn covers(&self, path: &[u8]) -> bool {
        match path.strip_prefix(self.path.as_bytes()) {
            // A table's escaped name has no colon, as a longer prefix would, and no brace.
            Some(name) if self.is_every_table() => {
                !name.is_empty() && !name.contains(&b':') && !name.contains(&b'{')
            }
            Some(rest) => rest.is_empty(),
            None => false,
        }
    }
}

#[derive(Clone)]
pub(crate) struct EntryId {
    pub(crate) space: Arc<Space>,
    pub(crate) key: EncodedKey,
}

/// Two handles of one table name the same entries.
impl PartialEq for EntryId {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key && self.space.path == other.space.path
    }
}

impl Eq for EntryId {}

impl Hash for EntryId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.space.path.as_bytes());
        state.write(&self.key);
    }
}

impl EntryId {
    pub(crate) fn notice(&self, origin: Token) -> Vec<u8> {
        Notice { table: &self.space.table, origin, subject: Subject::Key(&self.key) }.encode()
    }
}

#[test]
fn a_space_covers_no_table_of_another_prefix() {
    let every = Space { path: "shop:".into(), ..Space::default() };
    let one = Space { path: "shop:a".into(), table: "a".into(), ..Space::default() };
    let paths = ["shop:a", "shop:ab", "shop:live:a", "shop:a{7}", "shop:", "other:a"];
    let covered = |space: &Space| paths.map(|path| space.covers(path.as_bytes()));
    assert_eq!(covered(&every), [true, true, false, false, false, false]);
    assert_eq!(covered(&one), [true, false, false, false, false, false]);
}
