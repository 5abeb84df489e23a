//! Deletes the values that a tag's set lists, a page at a time.

use super::connection::TimedConnection;
use super::names::{parse_member, split, tag_key};
use super::sets::{NEVER, SetStep};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{Cursor, PAGE, Purge, Reach, Reply, logged_name};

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

        let count = PAGE.div_ceil(purges.len()) as i64;
        let scans = purges.iter().map(|Purge { digest, cursor, .. }| {
            let key = tag_key(&self.prefix, digest);
            let member = if cursor.is_empty() { ZERO.into() } else { cursor.clone() };
            vec![SetStep { key, verb: "scan", member, span: count, ..SetStep::default() }]
        });
        let pages = self.on_sets::<MemberPage>(on, scans.collect()).await?;

        let mut replies = Vec::new();
        let mut edits = Vec::new();
        // For each edit, its purge's place and the stamp that was listed.
        let mut origins = Vec::new();
        for (nth, (purge, page)) in purges.iter().zip(pages).enumerate() {
            let Purge { space, digest, reach, .. } = purge;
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
            let Purge { digest, reach, .. } = purges[nth];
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
        let unlisted = self.on_sets::<i64>(on, steps).await?;
        Ok(unlisted.into_iter().zip(replies).map(|(unlisted, reply)| unlisted.and(reply)).collect())
    }

    /// Logs the purges that are at their first step.
    async fn log_tags(&self, on: &TimedConnection, purges: &[&Purge]) -> Reply<()> {
        let firsts = purges.iter().filter(|purge| purge.cursor.is_empty());
        let names = firsts.map(|purge| logged_name(&purge.digest, &purge.space.table));
        let steps = Vec::from_iter(names.map(|name| self.log_step("record", 0, name)));
        self.on_log(on, vec![steps]).await?.into_iter().try_for_each(|reply| reply.map(drop))
    }
}
