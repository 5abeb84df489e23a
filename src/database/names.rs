//! The names of what we make in the database, and users' text as SQL.

use sha2::{Digest, Sha256};

use crate::Error;
use crate::store::quote;

const MAX_COLUMNS: usize = 100;

/// A string constant, which reads the same under any `standard_conforming_strings`.
pub(super) fn literal(text: &str) -> String {
    let escapes = if text.contains('\\') { "E" } else { "" };
    format!("{escapes}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// A block of code as a constant, between marks that it does not contain.
pub(super) fn dollar_quoted(code: &str) -> String {
    let mut mark = String::from("$ebbcache");
    while code.contains(&mark) {
        mark.push('_');
    }
    format!("{mark}$\n{code}\n{mark}$")
}

pub(super) fn list<T>(items: impl IntoIterator<Item = T>, text: impl FnMut(T) -> String) -> String {
    Vec::from_iter(items.into_iter().map(text)).join(", ")
}

/// The objects that all triggers share, each with its schema and quoted.
pub(super) struct LogNames {
    /// Not quoted.
    pub(super) schema: String,
    pub(super) log: String,
    pub(super) state: String,
    pub(super) until: String,
    pub(super) version: String,
}

impl LogNames {
    pub(super) fn new(schema: String) -> Self {
        let name = |suffix| format!("{}.ebbcache_log{suffix}", quote(&schema));
        Self {
            log: name(""),
            state: name("_state"),
            until: name("_until"),
            version: name("_version"),
            schema,
        }
    }

    pub(super) fn function(&self, trigger: &Trigger) -> String {
        format!("{}.{}", quote(&self.schema), trigger.name())
    }
}

/// Logs some columns of one SQL table.
pub(super) struct Trigger {
    /// Marks its rows in the log. Every node that asks for the same gets the same.
    pub(super) id: i64,
    pub(super) schema: String,
    pub(super) table: String,
    /// In the order in which they are logged.
    pub(super) columns: Vec<String>,
}

impl Trigger {
    pub(super) fn new(
        log: &LogNames,
        schema: String,
        table: String,
        columns: &[&str],
    ) -> Result<Self, Error> {
        if columns.len() > MAX_COLUMNS || columns.iter().any(|name| name.contains('\0')) {
            let cause = format!("`rows` takes up to {MAX_COLUMNS} columns, with no NUL in a name");
            return Err(Error::config(cause));
        }
        let mut columns = Vec::from_iter(columns.iter().map(|name| name.to_string()));
        columns.sort();
        columns.dedup();

        let mut digest = Sha256::new();
        for name in [&log.schema, &schema, &table].into_iter().chain(&columns) {
            digest.update(name);
            digest.update([0]);
        }
        let digest: [u8; 32] = digest.finalize().into();
        let id = i64::from_be_bytes(std::array::from_fn(|place| digest[place])) & i64::MAX;
        Ok(Self { id, schema, table, columns })
    }

    /// The name of its function.
    pub(super) fn name(&self) -> String {
        format!("ebbcache_{:016x}", self.id)
    }

    pub(super) fn quoted_table(&self) -> String {
        format!("{}.{}", quote(&self.schema), quote(&self.table))
    }
}
