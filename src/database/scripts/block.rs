//! The frame around a script, which takes its locks politely.

use crate::database::names::dollar_quoted;

/// The first half of our advisory locks' keys: "ebbc" in ASCII.
pub(in crate::database) const LOCK_CLASS: i32 = 0x6562_6263;

/// Scripts take turns under this advisory lock.
pub(in crate::database) const TURN: &str = const_format::formatcp!("{LOCK_CLASS}, 1");

/// What a script does while another has the turn.
#[derive(Clone, Copy)]
pub(in crate::database) enum WhenBusy {
    Wait,
    /// Nodes that waited on the server could take up every session of the user's pooler.
    GiveUp,
}

/// One statement, so that it is atomic in any migration tool. It puts back the settings of the
/// transaction that it runs in.
pub(super) fn script(variables: &str, steps: &str, busy: WhenBusy) -> String {
    let take_turn = match busy {
        WhenBusy::Wait => format!("PERFORM pg_advisory_xact_lock({TURN});"),
        WhenBusy::GiveUp => {
            format!("IF NOT pg_try_advisory_xact_lock({TURN}) THEN RETURN; END IF;")
        }
    };
    let code = format!(
        "DECLARE
old_path text := pg_catalog.current_setting('search_path');
old_timeout text := pg_catalog.current_setting('lock_timeout');
found_one record;
{variables}
BEGIN
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
PERFORM set_config('lock_timeout', '10s', true);
{take_turn}
{steps}
PERFORM set_config('lock_timeout', old_timeout, true);
PERFORM set_config('search_path', old_path, true);
END"
    );
    format!("DO {};\n", dollar_quoted(&code))
}

/// The script keeps its turn during the pauses, so a fleet is no more of a burden than a node.
pub(super) fn patiently(steps: &str) -> String {
    format!(
        "-- Queries queue behind a wait for these locks, so each wait is brief.
PERFORM set_config('lock_timeout', '50ms', true);
FOR attempt IN 1..10 LOOP BEGIN
{steps}
EXIT;
EXCEPTION WHEN lock_not_available THEN
    IF attempt = 10 THEN RAISE; END IF;
    PERFORM pg_sleep(0.45);
END; END LOOP;"
    )
}
