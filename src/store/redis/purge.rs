//! Deletes the values that a tag's set lists, a page at a time.
//!
//! An `update` replaces one member with another, and a scan in pages could miss both. So while a
//! set is being scanned, replaced members stay in it. An invalidation deletes whatever value a
//! listed key now has, if that carries the tag.

use super::connection::TimedConnection;
use super::log::log_number;
use super::names::{parse_member, split, tag_key};
use super::scan::cursor_of;
use super::sets::{FIRST_PAGE, NEVER, SetStep, next_page_size};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{Cursor, Logged, PAGE, Purge, Reach, Reply};

/// The cursor with which Redis begins and ends a scan.
const ZERO: &[u8] = b"0";

/// The next cursor, and some members.
type MemberPage = (Vec<u8>, Vec<Vec<u8>>);

impl Redis {
    pub(super) async fn purge(
        &self,
        on: &TimedConnection,
        purges: &[&Purge],
    ) -> Reply<Vec<Reply<Option<Cursor>>>> {
        self.log_tags(on, purges).await?;

        // A cursor holds the size of the next page, and Redis's own cursor.
        let mut sizes = Vec::new();
        let mut scans = Vec::new();
        for Purge { logged, cursor, .. } in purges {
            let (size, member): (usize, Vec<u8>) =
                rmp_serde::from_slice(cursor).unwrap_or_else(|_| (FIRST_PAGE, ZERO.into()));
            let size = size.min(PAGE.div_ceil(purges.len()));
            let (key, span) = (tag_key(&self.prefix, &logged.digest), size as i64);
            scans.push(vec![SetStep { key, verb: "scan", member, span, ..SetStep::default() }]);
            sizes.push(size);
        }
        let pages = self.on_sets::<MemberPage>(on, scans).await?;

        let mut replies = Vec::new();
        let mut edits = Vec::new();
        // For each edit, its purge's place and the stamp that was listed.
        let mut origins = Vec::new();
        for (nth, (purge, page)) in purges.iter().zip(pages).enumerate() {
            let Purge { space, logged: Logged { digest, .. }, reach, .. } = purge;
            replies.push(page.map(|mut page| {
                let (next, members) = page.pop().unwrap_or_default();
                for (key, stamp) in members.iter().filter_map(|member| parse_member(member)) {
                    if space.covers(split(key).0) {
                        let verb = Verb::Purge { digest, stamp, reach: *reach };
                        edits.push(EntryEdit { space, key: key.into(), verb });
                        origins.push((nth, stamp));
                    }
                }
                (next != ZERO).then_some(next)
            }));
        }

        let mut steps = Vec::from_iter(purges.iter().map(|_| Vec::new()));
        let all_edited = self.edit(on, &edits).await?;
        for (((nth, stamp), edit), edited) in origins.into_iter().zip(&edits).zip(all_edited) {
            let Purge { logged: Logged { digest, .. }, reach, .. } = purges[nth];
            match edited {
                Ok(edited) => {
                    // A repeat leaves the members of the values that it spares, or has yet to see.
                    if *reach == Reach::All || edited.old.stamp != edited.new.stamp {
                        let listed = (&edit.key[..], stamp);
                        steps[nth].extend(self.on_tags("withdraw", listed, &[*digest], NEVER));
                    }
                    steps[nth].extend(self.retirement(edit, &edited));
                }
                Err(fault) => replies[nth] = Err(fault),
            }
        }
        for ((reply, steps), size) in replies.iter_mut().zip(&steps).zip(sizes) {
            if let Ok(Some(cursor)) = reply {
                *cursor = cursor_of(&(next_page_size(size, steps.len()), &cursor))?;
            }
        }
        let unlisted = self.on_sets::<i64>(on, steps).await?;
        Ok(unlisted.into_iter().zip(replies).map(|(unlisted, reply)| unlisted.and(reply)).collect())
    }

    /// Puts the tags under way, or keeps them so.
    async fn log_tags(&self, on: &TimedConnection, purges: &[&Purge]) -> Reply<()> {
        let mut steps = Vec::new();
        for Purge { logged, cursor, .. } in purges {
            let verb = if cursor.is_empty() { "begin" } else { "go_on" };
            steps.push(self.log_step(verb, log_number(logged.owner), logged.name()));
        }
        self.on_log(on, vec![steps]).await?.into_iter().try_for_each(|reply| reply.map(drop))
    }
}
