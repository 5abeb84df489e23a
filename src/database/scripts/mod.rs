//! The SQL that makes and removes the log and its triggers. What it makes is a stored format.

mod attach;
mod block;
mod function;
mod rights;
mod tables;

use super::names::{LogNames, Trigger, literal};
use crate::store::quote;
use attach::attach;
use block::{patiently, script};
use function::make_function;
use rights::set_rights;
use tables::{OUR_SCHEMA, make_log};

pub(super) use attach::{FIRES, FIRES_IN_REPLICATION};
pub(super) use block::{LOCK_CLASS, TURN, WhenBusy};
pub(super) use rights::readers_rights;
pub(super) use tables::VERSION;

/// Makes what is missing, and lets `reader` follow. What is there stays untouched, since nodes take
/// any change to it for a reason to drop everything.
pub(super) fn setup(names: &LogNames, trigger: &Trigger, reader: &str, busy: WhenBusy) -> String {
    let followed = trigger.quoted_table();
    let name = literal(&followed);
    let (log, function) = (make_log(names), make_function(names, trigger));
    let (rights, attach) = (set_rights(names, reader), attach(names, trigger));
    let steps = format!(
        "IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = {name}::regclass), \
    'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = 'this role does not own the table';
END IF;
-- This lock holds up no query, and makes an autovacuum give way.
LOCK TABLE {followed} IN SHARE UPDATE EXCLUSIVE MODE;

{log}

{function}

{rights}

{attach}"
    );
    script("made oid[] := '{}';\nown name;\nhas_copy boolean;", &steps, busy)
}

pub(super) fn removal(names: &LogNames) -> String {
    let LogNames { schema, log, state, until, version } = names;
    let (schema, name) = (quote(schema), literal(&quote(schema)));
    let drop_all = patiently(&format!(
        "FOR found_one IN SELECT oid::regprocedure AS name FROM pg_proc
    WHERE pronamespace = to_regnamespace({name}) AND proname ~ '^ebbcache_[0-9a-f]{{16}}$'
LOOP
    EXECUTE format('DROP FUNCTION %s CASCADE', found_one.name);
END LOOP;
DROP TABLE IF EXISTS {log}, {state};
DROP SEQUENCE IF EXISTS {until};
DROP VIEW IF EXISTS {version};"
    ));
    let steps = format!(
        "{drop_all}
IF obj_description(to_regnamespace({name}), 'pg_namespace') = {OUR_SCHEMA} THEN
    BEGIN
        DROP SCHEMA {schema};
    EXCEPTION WHEN dependent_objects_still_exist THEN
    END;
END IF;"
    );
    script("", &steps, WhenBusy::Wait)
}
