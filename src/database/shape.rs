//! What the catalog says of a followed table.
//!
//! `TRUNCATE`, a partition that comes or goes, a rename and a disabled trigger log nothing. But
//! each rewrites a row of the catalog, which gives that row a new `xmin`.

use const_format::formatcp;
use tokio_postgres::SimpleQueryRow;

use super::answers::{field, is_true, optional};
use super::names::{LogNames, Trigger, list, literal};
use super::scripts::{FIRES, FIRES_IN_REPLICATION, readers_rights};
use crate::Error;
use crate::store::contract::Reply;
use crate::store::quote;

#[derive(Clone, PartialEq)]
pub(super) struct Shape {
    /// Of all the catalog's rows that bear on the table's log.
    digest: String,
    /// The function that writes each named column as text.
    outputs: Vec<String>,
}

impl Shape {
    /// Turns a logged column into the form that Rust's parsers take.
    pub(super) fn spell(&self, column: usize, logged: &str) -> String {
        match (self.outputs.get(column).map(String::as_str), logged) {
            (Some("boolout"), "t") => "true".into(),
            (Some("boolout"), "f") => "false".into(),
            (Some("timestamp_out"), _) => logged.replacen(' ', "T", 1),
            (Some("timestamptz_out"), _) => logged.replacen(' ', "T", 1).replacen("+00", "Z", 1),
            _ => logged.into(),
        }
    }
}

/// Why a table's changes may not all be logged. A text is the name of a table or a column.
pub(super) enum Flaw {
    NoTable,
    NoColumn(String),
    NotATable(String),
    NoLog,
    NoTrigger(String),
    Disabled(String),
    /// `ENABLE TRIGGER` leaves it so.
    OffForReplication(String),
}

impl Flaw {
    /// Whether the setup script mends it.
    pub(super) fn needs_setup(&self) -> bool {
        !matches!(self, Self::NoTable | Self::NoColumn(_) | Self::NotATable(_))
    }

    pub(super) fn error(&self, trigger: &Trigger) -> Error {
        let cause = match self {
            Self::NoTable => "the table is gone".into(),
            Self::NoColumn(column) => format!("it has no stored column `{column}`"),
            Self::NotATable(table) => format!("{table} is no table that this database stores"),
            Self::NoLog => "the log or the trigger's function is gone, or lacks a right".into(),
            Self::NoTrigger(table) => format!("the trigger on {table} is gone"),
            Self::Disabled(table) => format!("the trigger on {table} is disabled"),
            Self::OffForReplication(table) => {
                format!("the trigger on {table} is disabled for replication")
            }
        };
        let remedy = if self.needs_setup() { "; `rows` or `setup_sql` restores it" } else { "" };
        Error::config(format!("cannot follow {}: {cause}{remedy}", trigger.quoted_table()))
    }
}

/// Gives one row for each trigger, in their order. It locks no table of the user's.
pub(super) fn query<'a>(names: &LogNames, triggers: impl Iterator<Item = &'a Trigger>) -> String {
    let wanted = list(triggers.enumerate(), |(place, trigger)| {
        let (schema, table) = (literal(&trigger.schema), literal(&trigger.table));
        let columns = list(&trigger.columns, |column| literal(column));
        format!("({place}, {schema}, {table}, '{}', ARRAY[{columns}]::text[])", trigger.name())
    });
    let rights = readers_rights(names).into_iter().flat_map(|(object, rights)| {
        rights.iter().map(move |right| format!("({}, '{right}')", literal(object)))
    });
    let (rights, schema) = (list(rights, |row| row), literal(&quote(&names.schema)));
    let (log, until) = (literal(&names.log), literal(&names.until));
    format!(
        "WITH ours AS MATERIALIZED (
            SELECT n.oid AS schema, to_regclass({log}) AS log, to_regclass({until}) AS until,
                (SELECT concat(n.xmin, ' ', xmin) FROM pg_class WHERE oid = to_regclass({log}))
                    AS digest,
                (SELECT bool_and(has_table_privilege(to_regclass(object), needed) IS TRUE)
                    FROM (VALUES {rights}) AS rights (object, needed)) AS is_readable
            FROM pg_namespace n
            WHERE n.oid = to_regnamespace({schema}) AND has_schema_privilege(n.oid, 'USAGE'))
        SELECT root.oid IS NOT NULL AS has_table, named.missing, named.outputs,
            tree.unfit, tree.bare, tree.disabled, tree.partly_disabled,
            ours.is_readable AND f.prosecdef
                AND has_schema_privilege(f.proowner, ours.schema, 'USAGE')
                AND has_table_privilege(f.proowner, ours.log, 'INSERT')
                AND has_table_privilege(f.proowner, ours.until, 'SELECT') AS has_log,
            encode(sha256(concat_ws(';', ours.digest, n.xmin, f.xmin, tree.versions,
                ({ALL_COLUMNS}))::bytea), 'hex') AS digest
        FROM (VALUES {wanted}) AS wanted (place, schema, name, function, columns)
        LEFT JOIN ours ON true
        LEFT JOIN LATERAL (SELECT oid, xmin FROM pg_namespace
            WHERE nspname = wanted.schema::name LIMIT 1) AS n ON true
        LEFT JOIN LATERAL (SELECT oid FROM pg_class
            WHERE relname = wanted.name::name AND relnamespace = n.oid LIMIT 1) AS root ON true
        LEFT JOIN LATERAL (SELECT oid, xmin, proowner, prosecdef FROM pg_proc
            WHERE proname = wanted.function::name AND pronamespace = ours.schema
            LIMIT 1) AS f ON true,
        LATERAL ({NAMED_COLUMNS}) AS named, LATERAL ({TREE}) AS tree
        ORDER BY place"
    )
}

/// Renaming an enum's label changes how rows read. The enum may be in an array or behind a domain.
const ALL_COLUMNS: &str = "
    SELECT string_agg(concat(xmin, ' ', (
        SELECT (SELECT string_agg(xmin::text, ' ' ORDER BY oid) FROM pg_enum
            WHERE enumtypid = ANY (ARRAY[t.oid, typelem, typbasetype]))
        FROM pg_type t WHERE t.oid = atttypid AND atttypid >= 16384)), ',' ORDER BY attnum)
    FROM pg_attribute WHERE attrelid = root.oid AND attnum > 0";

/// A virtual column reads as NULL in a trigger.
const NAMED_COLUMNS: &str = "
    SELECT min(name) FILTER (WHERE output IS NULL) AS missing,
        string_agg(output, ' ' ORDER BY place) AS outputs
    FROM unnest(wanted.columns) WITH ORDINALITY AS columns (name, place)
    LEFT JOIN LATERAL (
        SELECT (SELECT typoutput::text FROM pg_type WHERE oid = atttypid) AS output
        FROM pg_attribute WHERE attrelid = root.oid AND attname = columns.name::name
            AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v' LIMIT 1) AS found ON true";

/// The table with its partitions and heirs. Each `LIMIT` and `OFFSET` keeps the planner to a
/// lookup, so that the cost does not grow with the rest of the catalog.
const TREE: &str = formatcp!(
    "WITH RECURSIVE members (oid, attached) AS (
        SELECT root.oid, ''
        UNION SELECT heir.* FROM members, LATERAL (SELECT inhrelid, xmin::text FROM pg_inherits
            WHERE inhparent = members.oid OFFSET 0) AS heir)
    SELECT min(members.oid::regclass::text) FILTER (WHERE relkind NOT IN ('r', 'p')) AS unfit,
        min(members.oid::regclass::text) FILTER (WHERE t.versions IS NULL) AS bare,
        min(members.oid::regclass::text) FILTER (WHERE relkind = 'r' AND NOT fires) AS disabled,
        min(members.oid::regclass::text) FILTER (WHERE relkind = 'r' AND NOT replicates)
            AS partly_disabled,
        string_agg(concat_ws(' ', members.oid, attached, c.xmin, t.versions), ','
            ORDER BY members.oid, attached) AS versions
    FROM members
    JOIN LATERAL (SELECT xmin, relkind FROM pg_class WHERE oid = members.oid LIMIT 1) AS c ON true
    CROSS JOIN LATERAL (SELECT string_agg(xmin::text, ' ' ORDER BY oid) AS versions,
            {FIRES} AS fires, {FIRES_IN_REPLICATION} AS replicates
        FROM pg_trigger WHERE tgrelid = members.oid AND tgfoid = f.oid) AS t"
);

/// Reads a row of `query`.
pub(super) fn read(row: &SimpleQueryRow) -> Reply<Result<Shape, Flaw>> {
    let flaws = [
        (!is_true(row, "has_table")?).then_some(Flaw::NoTable),
        optional(row, "unfit")?.map(Flaw::NotATable),
        optional(row, "missing")?.map(Flaw::NoColumn),
        (!is_true(row, "has_log")?).then_some(Flaw::NoLog),
        optional(row, "bare")?.map(Flaw::NoTrigger),
        optional(row, "disabled")?.map(Flaw::Disabled),
        optional(row, "partly_disabled")?.map(Flaw::OffForReplication),
    ];
    if let Some(flaw) = flaws.into_iter().flatten().next() {
        return Ok(Err(flaw));
    }
    let outputs: String = optional(row, "outputs")?.unwrap_or_default();
    let outputs = outputs.split(' ').map(String::from).collect();
    Ok(Ok(Shape { digest: field(row, "digest")?, outputs }))
}
