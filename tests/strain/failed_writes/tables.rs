//! The kinds of table, and the calls that invalidate their keys.

use ebbcache::{Builder, Error, SharedTable, Store, Table};
use serde::{Deserialize, Serialize, Serializer, ser};

use crate::fleet::{HOUR, ms};

pub type Rows = SharedTable<String, Row>;

/// Keys and values are text, which the proxy can find in a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row(#[serde(serialize_with = "unless_unencodable")] pub String);

pub const KEY: &str = "the-key";
/// What the source held before the write under test.
pub const OLD: &str = "the-old-row";
pub const NEW: &str = "the-new-row";
pub const UNENCODABLE: &str = "unencodable";

fn unless_unencodable<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    match text {
        UNENCODABLE => Err(ser::Error::custom("it has no encoding")),
        _ => serializer.serialize_str(text),
    }
}

pub fn row(text: &str) -> Row {
    Row(text.into())
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub has_loader: bool,
    pub is_tagged: bool,
}

impl Shape {
    pub const INITS: Self = Self { has_loader: false, is_tagged: false };
    pub const TAGGED_INITS: Self = Self { has_loader: false, is_tagged: true };
    pub const LOADER: Self = Self { has_loader: true, is_tagged: false };
    pub const TAGGED_LOADER: Self = Self { has_loader: true, is_tagged: true };
    pub const ALL: [Self; 4] = [Self::INITS, Self::TAGGED_INITS, Self::LOADER, Self::TAGGED_LOADER];
}

/// One table of the fleet. If it is tagged, its name is the tag of every entry.
#[derive(Clone)]
pub struct Subject {
    pub name: String,
    pub shape: Shape,
}

impl Subject {
    pub fn new(shape: Shape, case: &str) -> Self {
        let tags = if shape.is_tagged { "tagged" } else { "plain" };
        let source = if shape.has_loader { "loader" } else { "inits" };
        Self { name: format!("{tags}-{source}-{case}"), shape }
    }

    /// It has no loader yet.
    pub fn builder(&self) -> Builder<String, Row> {
        let (builder, tag) = (Table::builder().name(&self.name).expiry(HOUR), self.name.clone());
        if self.shape.is_tagged { builder.tags_by(move |_, _| [tag.clone()]) } else { builder }
    }

    pub async fn on(&self, store: &Store) -> Rows {
        let load = |_| async { Ok(Some(row(OLD))) };
        match self.shape.has_loader {
            true => self.builder().loader_fn(load).build_shared(store).await.unwrap(),
            false => self.builder().build_shared(store).await.unwrap(),
        }
    }

    /// A view of what the store holds: it keeps no copies, and loads nothing.
    pub async fn view(&self, store: &Store) -> Rows {
        self.builder().local_ttl(ms(0)).build_shared(store).await.unwrap()
    }

    /// Stores the old row as a value that can be loaded again.
    pub async fn load(&self, table: &Rows, key: &str) {
        let found = match self.shape.has_loader {
            true => table.get(key).await.unwrap(),
            false => Some(table.get_or_init(key, || async { row(OLD) }).await),
        };
        assert_eq!(found, Some(row(OLD)));
    }

    /// The fault, if the store holds anything else.
    pub async fn expect(&self, store: &Store, key: &str, wanted: Option<&str>) -> Option<String> {
        let found = self.view(store).await.get(key).await.unwrap().map(|row| row.0);
        let is_wrong = found.as_deref() != wanted;
        is_wrong.then(|| format!("{}: {key} is {found:?}, not {wanted:?}", self.name))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Invalidation {
    Delete,
    DeleteMany,
    Clear,
    Tag,
    TagInAllTables,
}

impl Invalidation {
    pub fn all_for(shape: Shape) -> Vec<Self> {
        let mut all = vec![Self::Delete, Self::DeleteMany, Self::Clear];
        if shape.is_tagged {
            all.extend([Self::Tag, Self::TagInAllTables]);
        }
        all
    }

    /// It reaches at least `keys`, and fails only if every call that it makes does.
    pub async fn run(self, subject: &Subject, store: &Store, keys: &[&str]) -> Result<(), Error> {
        let table = subject.on(store).await;
        match self {
            Self::Delete => {
                let mut outcome = table.delete(keys[0]).await;
                for key in &keys[1..] {
                    outcome = outcome.or(table.delete(*key).await);
                }
                outcome.map(drop)
            }
            Self::DeleteMany => {
                let keys = Vec::from_iter(keys.iter().map(|key| key.to_string()));
                table.delete_many(keys).await.map(drop)
            }
            Self::Clear => table.clear().await,
            Self::Tag => table.invalidate_tag(&subject.name).await,
            Self::TagInAllTables => store.invalidate_tag(&subject.name).await,
        }
    }
}
