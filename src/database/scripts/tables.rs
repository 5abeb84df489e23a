//! The log and its state, which all triggers share.

use super::rights::GRANTEE;
use crate::database::names::{LogNames, literal};
use crate::store::quote;

pub(in crate::database) const VERSION: i64 = 1;

/// Marks a schema that may be removed with the rest.
pub(super) const OUR_SCHEMA: &str = "'Made by ebbcache'";

/// The tables are unlogged: they cost no WAL, no publication takes them up, and a crash or a
/// promotion empties them, which tells the nodes. A vacuum that truncated the log would lock it.
pub(super) fn make_log(names: &LogNames) -> String {
    let LogNames { schema, log, state, until, version } = names;
    let schema = quote(schema);
    let if_missing = |name: &str, statements: String| {
        let name = literal(name);
        format!(
            "IF to_regclass({name}) IS NULL THEN
    {statements};
    made := made || to_regclass({name})::oid;
END IF;"
        )
    };
    let steps = [
        format!(
            "IF to_regnamespace({}) IS NULL THEN
    CREATE SCHEMA {schema};
    COMMENT ON SCHEMA {schema} IS {OUR_SCHEMA};
    FOR found_one IN SELECT DISTINCT grantee FROM pg_namespace, aclexplode(nspacl)
        WHERE oid = to_regnamespace({0}) AND grantee <> nspowner
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA %s FROM %s', {0}, {GRANTEE});
    END LOOP;
END IF;",
            literal(&schema)
        ),
        if_missing(version, format!("CREATE VIEW {version} AS SELECT {VERSION} AS version")),
        format!(
            "IF (SELECT version FROM {version}) <> {VERSION} THEN
    RAISE 'the log has another version than {VERSION}' USING ERRCODE = 'feature_not_supported';
END IF;"
        ),
        if_missing(until, format!("CREATE SEQUENCE {until}")),
        if_missing(
            state,
            format!(
                "CREATE UNLOGGED TABLE {state} (
        is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
        server text NOT NULL,
        run int8 NOT NULL,
        complete_from xid8 NOT NULL,
        renewed_at timestamptz NOT NULL,
        marked pg_snapshot NOT NULL,
        trimmed pg_snapshot NOT NULL
    )"
            ),
        ),
        if_missing(
            log,
            format!(
                "CREATE UNLOGGED TABLE {log} (source int8 NOT NULL, xid xid8 NOT NULL, texts text[])
        WITH (vacuum_truncate = false);
    CREATE INDEX ON {log} (source, xid);
    DELETE FROM {state}"
            ),
        ),
    ];
    steps.join("\n")
}
