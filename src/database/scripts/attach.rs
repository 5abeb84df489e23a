//! Puts the trigger on a table, and on those below it.

use super::block::patiently;
use crate::database::names::{LogNames, Trigger, literal};

/// A partition gets a copy of its parent's trigger from PostgreSQL, and a table that inherits gets
/// its own here. Each name is new, so that no table clashes with another that it is attached to.
///
/// `ALWAYS` makes a trigger fire in logical replication too. Before PostgreSQL 15, only a superuser
/// may change a copy, so a second trigger stands in for it there.
pub(super) fn attach(names: &LogNames, trigger: &Trigger) -> String {
    let (table, name) = (literal(&trigger.quoted_table()), trigger.name());
    let function = literal(&format!("{}()", names.function(trigger)));
    let ours = format!(
        "FROM pg_trigger WHERE tgrelid = found_one.name AND tgfoid = {function}::regprocedure"
    );
    patiently(&format!(
        "FOR found_one IN
    WITH RECURSIVE tree (oid, depth) AS (SELECT {table}::regclass::oid, 0
        UNION SELECT inhrelid, depth + 1 FROM tree JOIN pg_inherits ON inhparent = oid)
    SELECT oid::regclass AS name, relowner, relkind FROM tree JOIN pg_class USING (oid)
    ORDER BY depth
LOOP
    -- Without this right, the owner could add no partition.
    IF found_one.relkind = 'p'
        AND NOT has_function_privilege(found_one.relowner, {function}, 'EXECUTE')
    THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', {function},
            found_one.relowner::regrole);
    END IF;
    CONTINUE WHEN (SELECT {FIRES} AND {FIRES_IN_REPLICATION}
        OR found_one.relkind = 'p' AND bool_and(tgisinternal) {ours});
    SELECT min(tgname) FILTER (WHERE NOT tgisinternal), bool_or(tgisinternal AND tgenabled = 'O')
        INTO own, has_copy {ours};
    IF own IS NULL THEN
        own := '{name}_' || found_one.name::oid;
        EXECUTE format('CREATE TRIGGER %I AFTER INSERT OR UPDATE OR DELETE ON %s
            FOR EACH ROW EXECUTE FUNCTION %s', own, found_one.name, {function});
    END IF;
    EXECUTE format('ALTER TABLE ONLY %s ENABLE %s TRIGGER %I', found_one.name,
        CASE WHEN has_copy THEN 'REPLICA' ELSE 'ALWAYS' END, own);
END LOOP;"
    ))
}

/// Whether any of some rows of `pg_trigger` fires for an ordinary write.
pub(in crate::database) const FIRES: &str = "bool_or(tgenabled IN ('A', 'O'))";
pub(in crate::database) const FIRES_IN_REPLICATION: &str = "bool_or(tgenabled IN ('A', 'R'))";
