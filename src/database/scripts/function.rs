//! The function that a trigger runs, in the transactions of the user.

use crate::database::names::{LogNames, Trigger, dollar_quoted, list, literal};
use crate::store::quote;

/// A row whose named columns are larger than this is logged as unreadable.
const MAX_ROW_BYTES: usize = 64 << 10;

/// It runs as the log's owner, so writers need no rights. Its settings fix how values are written.
pub(super) fn make_function(names: &LogNames, trigger: &Trigger) -> String {
    let function = format!("{}()", names.function(trigger));
    let (name, log) = (literal(&function), literal(&names.log));
    let purpose = format!("Logs ({}) of {}", trigger.columns.join(", "), trigger.quoted_table());
    let purpose = literal(&purpose);
    let body = dollar_quoted(&function_body(names, trigger));
    format!(
        "IF to_regprocedure({name}) IS NULL THEN
    CREATE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
    SET TimeZone = UTC SET bytea_output = hex SET extra_float_digits = 1
    AS {body};
    COMMENT ON FUNCTION {function} IS {purpose};
    EXECUTE format('ALTER FUNCTION %s OWNER TO %s', {name},
        (SELECT relowner::regrole FROM pg_class WHERE oid = to_regclass({log})));
    made := made || to_regprocedure({name})::oid;
END IF;"
    )
}

/// It reads no table, so it conflicts with nobody at any isolation level. A sequence is outside
/// transactions. Each expression is set up again in every transaction, so there are few.
fn function_body(names: &LogNames, trigger: &Trigger) -> String {
    let LogNames { log, until, .. } = names;
    let (until, id) = (literal(until), trigger.id);
    // `concat` runs a type's own output function. A cast could run a user's code as the owner.
    let texts = |row: &str| {
        let text = |column: &String| {
            let value = format!("{row}.{}", quote(column));
            format!("CASE num_nulls({value}) WHEN 0 THEN concat({value}) END")
        };
        format!("ARRAY[{}]::text[]", list(&trigger.columns, text))
    };
    let (old, new) = (texts("OLD"), texts("NEW"));
    let planned_anew = literal(&format!("SELECT {}", texts("($1)")));
    format!(
        "    DECLARE
        old_texts text[];
        new_texts text[];
    BEGIN
        -- This block writes nothing, so it uses up no transaction number.
        BEGIN
            -- The inserts need this lock. Here it may fail, if the log is being dropped.
            LOCK TABLE {log} IN ROW EXCLUSIVE MODE;
            IF (now() < to_timestamp(pg_sequence_last_value({until}))) IS NOT TRUE THEN
                RETURN NULL;
            END IF;
            old_texts := {old};
            new_texts := {new};
        EXCEPTION WHEN undefined_table OR invalid_schema_name OR insufficient_privilege THEN
            RETURN NULL;
        WHEN datatype_mismatch THEN
            -- A column's type has changed, and this session has a plan for the old one.
            BEGIN
                EXECUTE {planned_anew} INTO old_texts USING OLD;
                EXECUTE {planned_anew} INTO new_texts USING NEW;
            EXCEPTION WHEN OTHERS THEN
            END;
        WHEN OTHERS THEN
            -- A column is gone. NULL in the log stands for any row.
        END;
        IF TG_OP = 'DELETE' OR TG_OP = 'UPDATE' AND old_texts IS DISTINCT FROM new_texts THEN
            INSERT INTO {log} VALUES ({id}, pg_current_xact_id(),
                CASE WHEN pg_column_size(old_texts) <= {MAX_ROW_BYTES} THEN old_texts END);
            IF TG_OP = 'DELETE' THEN RETURN NULL; END IF;
        END IF;
        INSERT INTO {log} VALUES ({id}, pg_current_xact_id(),
            CASE WHEN pg_column_size(new_texts) <= {MAX_ROW_BYTES} THEN new_texts END);
        RETURN NULL;
    END"
    )
}
