//! Clears a table, a page at a time: first its entries, and then what the indexes still list of it.

use std::sync::LazyLock;

use redis::Cmd;

use super::connection::TimedConnection;
use super::names::Naming;
use super::prune::SetCursor;
use super::scan::{cursor_of, scan_entries};
use super::script::{Script, ScriptStep};
use super::sets::{FIRST_PAGE, next_page_size};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{Clear, Cursor, PAGE, Reach, Reply};

static REMOVE: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/remove.lua")]));

const SETS_PER_STEP: usize = 256;

struct RemoveStep(Vec<u8>);

impl ScriptStep for RemoveStep {
    fn add_keys(&self, command: &mut Cmd, _: Naming) {
        command.arg(&self.0);
    }

    fn add_arguments(&self, _: &mut Cmd) {}
}

/// The size of the next page of entries, and the cursor of their scan.
type AtEntries = (usize, Cursor);
/// The sets that have been found and not finished, and the cursor of the scan for more.
type AtSets = (Vec<SetCursor>, Option<Cursor>);

impl Redis {
    pub(super) async fn clear(&self, on: &TimedConnection, clear: &Clear) -> Reply<Option<Cursor>> {
        if !clear.space.is_indexed() {
            return self.clear_plainly(on, clear).await;
        }
        let first_page = (Some((FIRST_PAGE, Cursor::new())), (Vec::new(), Some(Cursor::new())));
        let (mut entries, mut sets): (Option<AtEntries>, AtSets) =
            rmp_serde::from_slice(&clear.cursor).unwrap_or(first_page);
        if let Some(page) = entries {
            entries = self.clear_entries(on, clear, page).await?;
        } else if let Some(rest) = self.clear_sets(on, clear, sets).await? {
            sets = rest;
        } else {
            return Ok(None);
        }
        cursor_of(&(entries, sets)).map(Some)
    }

    async fn clear_plainly(&self, on: &TimedConnection, clear: &Clear) -> Reply<Option<Cursor>> {
        let Clear { space, reach, cursor } = clear;
        let (keys, next) = scan_entries(&on.connection, space, PAGE, cursor).await?;
        // With nothing to spare, the entries need not be read.
        let replies = if *reach == Reach::All {
            let steps = Vec::from_iter(keys.into_iter().map(RemoveStep));
            self.run_script(on, &REMOVE, "", &steps).await?
        } else {
            let edits =
                keys.into_iter().map(|key| EntryEdit { space, key, verb: Verb::Clear(*reach) });
            self.change(on, edits.collect()).await?
        };
        for reply in replies {
            reply?;
        }
        Ok(next)
    }

    async fn clear_entries(
        &self,
        on: &TimedConnection,
        Clear { space, reach, .. }: &Clear,
        (size, cursor): AtEntries,
    ) -> Reply<Option<AtEntries>> {
        let (keys, next) = scan_entries(&on.connection, space, size, &cursor).await?;
        let edits = keys.into_iter().map(|key| EntryEdit { space, key, verb: Verb::Clear(*reach) });
        let edits = Vec::from_iter(edits);
        let mut steps = Vec::new();
        let mut outcome = Ok(());
        for (edit, edited) in edits.iter().zip(self.edit(on, &edits).await?) {
            match edited {
                Ok(edited) => steps.extend(self.retirement(edit, &edited)),
                Err(fault) => outcome = Err(fault),
            }
        }
        let size = next_page_size(size, steps.len());
        // What this leaves is pruned with the members of evicted entries.
        _ = self.on_sets::<i64>(on, vec![steps]).await;
        outcome.map(|()| next.map(|cursor| (size, cursor)))
    }

    async fn clear_sets(
        &self,
        on: &TimedConnection,
        clear: &Clear,
        (mut sets, mut search): AtSets,
    ) -> Reply<Option<AtSets>> {
        if sets.is_empty()
            && let Some(cursor) = search.take()
        {
            let (found, next) = self.find_sets(on, &cursor).await?;
            sets.extend(found.into_iter().map(|set| (set, 0)));
            search = next;
        }
        let some = sets.split_off(sets.len().saturating_sub(SETS_PER_STEP));
        let pages = self.prune_table(on, &clear.space, &some).await?;
        let unfinished = some.into_iter().zip(pages).filter(|(_, page)| page.next != 0);
        sets.extend(unfinished.map(|((set, _), page)| (set, page.next)));
        Ok((!sets.is_empty() || search.is_some()).then_some((sets, search)))
    }
}
