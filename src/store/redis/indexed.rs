//! Reads and writes of tables with tags or reports.
//!
//! A cluster cannot change an entry and a tag's sorted set in one script. A write takes three
//! steps, on a single server too:
//!
//! 1. It adds the value's stamp and key to each tag's set, until the value's deadline. A fill then
//!    checks the log.
//! 2. It stores the value.
//! 3. It removes the members of the value that it replaced. If one of its own is gone, an
//!    invalidation has passed, and it deletes its value.
//!
//! A write that fails between these steps loses no entry. It may leave a member behind, as an
//! eviction does.
//!
//! A read believes a value only if each of its tags' sets lists that stamp, and otherwise deletes
//! it. So a set that is evicted or flushed costs a reload. A replaced value stays listed for 1 s,
//! for the reads that have just fetched it. Its score then ends in .5, so that those reads do not
//! prolong it. A set expires with its last member.
//!
//! A key's reports are in a hash in that key's slot. The times are in eight sorted sets for each
//! table, which spread over a cluster's shards. They are written in the same three steps as tags,
//! and only say where to look.

use std::time::Duration;

use super::connection::{TimedConnection, refusal};
use super::edits::Edited;
use super::sets::{GONE, MOVED_SOONER, NEVER, NO_ROOM, SetStep};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::codec::Envelope;
use crate::store::contract::{Fault, Fill, Lookup, Read, Reply, Trouble, millis, names_reaching};

/// What the first step of a write has found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Enlisted {
    Fully,
    /// It is a fill, and one of its tags has been invalidated.
    Outdated,
    NoRoom,
}

/// For a fault that comes after the entry has changed.
fn not_to_be_resent(fault: Fault) -> Fault {
    match fault.trouble {
        Trouble::Migrating => Fault { trouble: Trouble::Refused, ..fault },
        _ => fault,
    }
}

impl Redis {
    /// Atomic changes of other tables come here too, and have only the middle step.
    pub(super) async fn change_indexed(
        &self,
        on: &TimedConnection,
        wanted: Vec<EntryEdit<'_>>,
    ) -> Reply<Vec<Reply<bool>>> {
        // 1. List the new values.
        let members = Vec::from_iter(wanted.iter().map(|edit| self.on_own_members(edit, "enlist")));
        let sets = self.sets_to_prune(&members);
        let enlisted = self.enlist(on, &wanted, members).await?;

        // 2. Change the entries.
        let mut replies = Vec::new();
        let mut places = Vec::new();
        let mut edits = Vec::new();
        for (nth, (edit, enlisted)) in wanted.iter().zip(enlisted).enumerate() {
            replies.push(match &enlisted {
                Ok(Enlisted::NoRoom) => Err(refusal("OOM: it has no memory for an index".into())),
                Ok(enlisted) => Ok(*enlisted == Enlisted::Fully),
                Err(fault) => Err(fault.clone()),
            });
            let verb = match (enlisted, edit.verb) {
                (Ok(Enlisted::Fully), verb) => verb,
                (Ok(_), Verb::Fill(fill)) => {
                    Verb::Hold { lease: fill.value.stamp, span: Duration::ZERO }
                }
                // As on a table with no index.
                (Ok(_), Verb::Set(put)) => Verb::Displace(put),
                _ => continue,
            };
            places.push(nth);
            edits.push(edit.with_verb(verb));
        }
        let mut steps = Vec::new();
        let mut new_stamps = Vec::new();
        for (nth, edited) in places.into_iter().zip(self.edit(on, &edits).await?) {
            let may_go_on = replies[nth].clone();
            replies[nth] = edited.and_then(|edited| {
                let is_done = may_go_on.and_then(|may| Ok(edited.is_done.clone()? && may));
                steps.push(self.confirmation(&wanted[nth], &edited, matches!(is_done, Ok(true))));
                new_stamps.push((nth, edited.new.stamp));
                is_done
            });
        }

        // 3. Bring the indexes in line with what the entries now hold.
        let mut unlisted = Vec::new();
        let mut shortened = Vec::new();
        let confirmed = self.on_sets::<i64>(on, steps).await.map_err(not_to_be_resent)?;
        for ((nth, stamp), confirmed) in new_stamps.into_iter().zip(confirmed) {
            match confirmed {
                Ok(found) if found.contains(&GONE) => {
                    unlisted.push(wanted[nth].with_verb(Verb::Unstore(stamp)));
                }
                Ok(found) if found.contains(&MOVED_SOONER) => {
                    shortened.push(wanted[nth].with_verb(Verb::Look));
                }
                Err(fault) if stamp != 0 => replies[nth] = Err(not_to_be_resent(fault)),
                Ok(_) | Err(_) => {}
            }
        }
        // These only tidy up: a read would do the same.
        _ = self.unstore(on, &unlisted).await;
        _ = self.relist(on, &shortened).await;
        if let Some(sets) = sets {
            Box::pin(self.prune_some(on, sets)).await;
        }
        Ok(replies)
    }

    /// `members` has each edit's steps.
    async fn enlist(
        &self,
        on: &TimedConnection,
        edits: &[EntryEdit<'_>],
        members: Vec<Vec<SetStep>>,
    ) -> Reply<Vec<Reply<Enlisted>>> {
        let enlisted = self.on_sets::<i64>(on, members).await?;
        // After the listing: an invalidation either is in the log by now, or will find the member.
        let checks = edits.iter().map(|edit| {
            let Verb::Fill(Fill { value, leased_at, .. }) = edit.verb else { return Vec::new() };
            let names = names_reaching(edit.space, Envelope::of(&value.bytes).digests);
            names.into_iter().map(|name| self.log_step("check", *leased_at, name)).collect()
        });
        let checked = self.on_log(on, checks.collect()).await?;
        let outcome = |(enlisted, checked): (Reply<Vec<i64>>, Reply<Vec<u64>>)| {
            Ok(match (enlisted?.contains(&NO_ROOM), checked?.contains(&0)) {
                (true, _) => Enlisted::NoRoom,
                (false, true) => Enlisted::Outdated,
                (false, false) => Enlisted::Fully,
            })
        };
        Ok(enlisted.into_iter().zip(checked).map(outcome).collect())
    }

    /// A step for each member that the edit's value needs.
    fn on_own_members(&self, edit: &EntryEdit<'_>, verb: &'static str) -> Vec<SetStep> {
        let Some(value) = edit.verb.value().filter(|value| !value.expiry.is_over()) else {
            return Vec::new();
        };
        let own = (&edit.key[..], value.stamp);
        let life = value.expiry.life().map_or(NEVER, millis);
        let mut steps = self.on_tags(verb, own, Envelope::of(&value.bytes).digests, life);
        if edit.space.keep_for.is_some() && life != NEVER {
            steps.push(self.on_segment(verb, own, life, edit.space.keep_for));
        }
        steps
    }

    fn confirmation(&self, edit: &EntryEdit<'_>, edited: &Edited, is_done: bool) -> Vec<SetStep> {
        let mut steps = self.retirement(edit, edited);
        if is_done {
            steps.extend(self.renewal(edit, edited, matches!(edit.verb, Verb::Expire(_))));
        } else {
            steps.extend(self.on_own_members(edit, "withdraw"));
        }
        steps
    }

    /// Deletes values that a tag's set does not list.
    async fn unstore(&self, on: &TimedConnection, edits: &[EntryEdit<'_>]) -> Reply<()> {
        let mut steps = Vec::new();
        for (edit, edited) in edits.iter().zip(self.edit(on, edits).await?) {
            steps.push(self.retirement(edit, &edited?));
        }
        self.on_sets::<i64>(on, steps).await.map(drop)
    }

    /// A value counts only if each of its tags' sets lists it.
    pub(super) async fn read_indexed(
        &self,
        on: &TimedConnection,
        reads: &[&Read],
    ) -> Reply<Vec<Reply<Lookup>>> {
        let mut replies = self.read(on, reads).await?;
        let mut checks = Vec::new();
        let mut idling = Vec::new();
        let mut leased = Vec::new();
        for (nth, (Read { entry, mode, .. }, reply)) in reads.iter().zip(&replies).enumerate() {
            let mut steps = Vec::new();
            if let Ok(Lookup::Value(stored)) = reply {
                let look = EntryEdit::new(entry, Verb::Look);
                let life = stored.left.map_or(NEVER, millis);
                let digests = Envelope::of(&stored.bytes).digests;
                steps = self.on_tags("keep", (&look.key, stored.stamp), digests, life);
                let has_new_deadline = stored.idle.is_some() && mode.restarts_idle_time();
                if has_new_deadline && entry.space.keep_for.is_some() {
                    idling.push(look);
                }
            } else if entry.space.is_tagged && matches!(reply, Ok(Lookup::Leased(_))) {
                leased.push(nth);
            }
            checks.push(steps);
        }

        let position =
            async { if leased.is_empty() { Ok(0) } else { self.log_position(on).await } };
        let (checked, position, relisted) =
            tokio::join!(self.on_sets::<i64>(on, checks), position, self.relist(on, &idling));
        for nth in leased {
            replies[nth] = position.clone().map(Lookup::Leased);
        }
        if let Err(fault) = relisted {
            tracing::warn!(cause = %fault.error, "cannot put off the report of an entry that was read");
        }

        let mut unlisted = Vec::new();
        let mut again = Vec::new();
        for (nth, checked) in checked?.into_iter().enumerate() {
            match checked {
                Err(fault) => replies[nth] = Err(fault),
                Ok(found) => {
                    if let Ok(Lookup::Value(stored)) = &replies[nth]
                        && found.contains(&GONE)
                    {
                        unlisted
                            .push(EntryEdit::new(&reads[nth].entry, Verb::Unstore(stored.stamp)));
                        again.push((nth, Lookup::Again(stored.bytes.len())));
                    }
                }
            }
        }
        let unstored = self.unstore(on, &unlisted).await;
        for (nth, again) in again {
            replies[nth] = unstored.clone().and(Ok(again));
        }
        Ok(replies)
    }
}
