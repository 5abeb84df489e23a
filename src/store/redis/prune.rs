//! Takes members out of the indexes once their values are gone, as after an eviction.
//!
//! A member whose value is missing may belong to a write between steps 1 and 2 of `indexed`. So
//! step 3 *confirms* a member, by its score, and only a confirmed one is removed at once. Any other
//! is given eight timeouts.
//!
//! That keeps an index within twice what is held. Each look counts as a use of its entry.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use futures::future::try_join_all;
use redis::Cmd;
use tokio::time::{Instant, timeout};

use super::connection::TimedConnection;
use super::names::{IndexKind, Naming, index_kind, parse_member, reports_key, split};
use super::pruner::MOST_SETS;
use super::scan::{literal, scan};
use super::script::{Script, ScriptStep};
use super::sets::{MOVED_SOONER, SetStep};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{Cursor, PAGE, Reply, Space, Token};

static HELD: LazyLock<Script> =
    LazyLock::new(|| Script::new(&[include_str!("lua/reports.lua"), include_str!("lua/held.lua")]));

/// A small set comes whole, with about this many members, however few are asked for.
const LOOKS_PER_SET: usize = 64;
/// A tag's member outlives its value by this much in any case.
const USUAL_SLACK: Duration = Duration::from_secs(3);

/// A set, and how far the scan of its members has come.
pub(super) type SetCursor = (Vec<u8>, u64);

/// What came of a page of one set.
pub(super) struct Pruned {
    /// 0 after the last page.
    pub(super) next: u64,
    looked_at: usize,
    dead: usize,
}

impl Pruned {
    fn has_many_dead(&self) -> bool {
        self.dead * 8 > self.looked_at
    }
}

/// The next cursor, and some members with their scores.
type ScoredPage = (u64, Vec<(Vec<u8>, String)>);

struct HeldStep<'a> {
    /// Its set's place in the round.
    nth: usize,
    kind: IndexKind,
    member: &'a [u8],
    score: &'a str,
    entry: &'a [u8],
    stamp: Token,
}

impl ScriptStep for HeldStep<'_> {
    const KEYS: usize = 2;

    fn add_keys(&self, command: &mut Cmd, naming: Naming) {
        match self.kind {
            IndexKind::Tag => command.arg((self.entry, self.entry)),
            IndexKind::Segment => command.arg((self.entry, reports_key(self.entry, naming))),
        };
    }

    fn add_arguments(&self, command: &mut Cmd) {
        command.arg(&self.stamp.to_be_bytes());
    }
}

impl Redis {
    /// Counts a round trip's new members. If a round is due, it gives the set of each of some.
    pub(super) fn sets_to_prune(&self, members: &[Vec<SetStep>]) -> Option<Vec<Vec<u8>>> {
        if !self.pruner.note_members(members.iter().map(Vec::len).sum()) {
            return None;
        }
        let some = fastrand::choose_multiple(members.iter().flatten(), MOST_SETS);
        let mut sets = Vec::from_iter(some.iter().map(|member| member.key.clone()));
        fastrand::shuffle(&mut sets);
        Some(sets)
    }

    /// It runs within a write's round trip, so writers cannot outrun it. It never fails that write.
    pub(super) async fn prune_some(&self, on: &TimedConnection, written: Vec<Vec<u8>>) {
        let spare_time = (on.deadline - Instant::now()) / 3;
        _ = timeout(spare_time, self.prune_round(on, written)).await;
    }

    async fn prune_round(&self, on: &TimedConnection, mut picks: Vec<Vec<u8>>) -> Reply<()> {
        let mut search = self.pruner.search.lock().await;
        let Some(looks) = self.pruner.begin_round() else { return Ok(()) };
        // A report keeps an evicted entry's member alive in a segment, so a round that looked only
        // there would not learn that the tags' sets are filling with dead ones.
        let is_tag = |set: &&Vec<u8>| index_kind(&self.prefix, set) == Some(IndexKind::Tag);
        let a_tags_set = picks.iter().find(is_tag).cloned();
        picks.truncate((looks / LOOKS_PER_SET).max(1));
        // A set's share of the looks is its share of the new members.
        let each = looks / picks.len().max(1);
        let mut shares = BTreeMap::<_, usize>::new();
        for set in picks {
            *shares.entry(set).or_default() += each;
        }
        if let Some(set) = a_tags_set {
            shares.entry(set).or_insert(each);
        }
        let (mut sets, mut counts): (Vec<_>, Vec<_>) = shares.into_iter().unzip();

        if search.found.is_empty() {
            let cursor = std::mem::take(&mut search.cursor);
            let (found, next) = self.find_sets(on, &cursor).await?;
            (search.found, search.cursor) = (found, next.unwrap_or_default());
        }
        let written = sets.len();
        for _ in 0..written {
            let found = search.found.pop().filter(|set| !sets.contains(set));
            sets.extend(found);
        }
        counts.resize(sets.len(), looks / written.max(1));

        let now = self.clocks.earliest_at(Instant::now()) + USUAL_SLACK;
        let soon = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
        let stays = |step: &HeldStep<'_>, score: f64| {
            step.kind == IndexKind::Segment || score > soon as f64
        };
        let cursors = Vec::from_iter(sets.iter().map(|set| (set.clone(), search.cursor_of(set))));
        let pages = self.prune(on, &cursors, |nth| counts[nth], stays).await?;

        let found_any_dead = pages.iter().any(|page| page.dead > 0);
        self.pruner.end_round(found_any_dead, pages.iter().any(Pruned::has_many_dead));
        for (nth, (set, page)) in sets.into_iter().zip(pages).enumerate() {
            if page.next != 0 {
                if nth >= written && page.has_many_dead() {
                    search.found.push(set.clone());
                }
                search.note_cursor(set, page.next);
            }
        }
        Ok(())
    }

    /// A page of the scan for this prefix's sets.
    pub(super) async fn find_sets(
        &self,
        on: &TimedConnection,
        cursor: &[u8],
    ) -> Reply<(Vec<Vec<u8>>, Option<Cursor>)> {
        let pattern = format!("{}:/*", literal(&self.prefix));
        let (mut keys, next) = scan(&on.connection, &pattern, PAGE, cursor).await?;
        keys.retain(|key| index_kind(&self.prefix, key).is_some());
        Ok((keys, next))
    }

    /// Prunes one table's members in a page of each set.
    pub(super) async fn prune_table(
        &self,
        on: &TimedConnection,
        space: &Space,
        sets: &[SetCursor],
    ) -> Reply<Vec<Pruned>> {
        let is_own = |step: &HeldStep<'_>, _| space.covers(split(step.entry).0);
        self.prune(on, sets, |_| PAGE.div_ceil(sets.len()), is_own).await
    }

    /// Takes about `count` members of the set in each place, and looks at those that are
    /// `is_wanted`.
    async fn prune(
        &self,
        on: &TimedConnection,
        sets: &[SetCursor],
        count: impl Fn(usize) -> usize,
        is_wanted: impl Fn(&HeldStep<'_>, f64) -> bool,
    ) -> Reply<Vec<Pruned>> {
        let mut scans = Vec::new();
        for (nth, (set, cursor)) in sets.iter().enumerate() {
            let scan = redis::cmd("ZSCAN").arg(set).arg(cursor).arg("COUNT").arg(count(nth)).take();
            scans.push(async move { on.connection.query::<ScoredPage>(&scan).await });
        }
        let pages = try_join_all(scans).await?;

        let mut outcomes = Vec::new();
        let mut looks = Vec::new();
        for (nth, ((set, _), (next, members))) in sets.iter().zip(&pages).enumerate() {
            outcomes.push(Pruned { next: *next, looked_at: members.len(), dead: 0 });
            let kind = index_kind(&self.prefix, set).unwrap_or(IndexKind::Tag);
            for (member, score) in members {
                let Some((entry, stamp)) = parse_member(member) else { continue };
                let look = HeldStep { nth, kind, member, score, entry, stamp };
                // A member whose value has ended is on its way out.
                let has_ended = |score: f64| score.fract() == 0.5;
                if score.parse().is_ok_and(|score| !has_ended(score) && is_wanted(&look, score)) {
                    looks.push(look);
                }
            }
        }

        let are_held = self.run_script::<_, bool>(on, &HELD, "", &looks).await?;
        let mut dead = Vec::new();
        let mut steps = Vec::new();
        for (look, is_held) in looks.iter().zip(are_held) {
            if let Ok(false) = is_held {
                outcomes[look.nth].dead += 1;
                dead.push(look.entry);
                steps.push(vec![SetStep {
                    key: sets[look.nth].0.clone(),
                    verb: if look.kind == IndexKind::Tag { "prune" } else { "remove" },
                    member: look.member.into(),
                    detail: look.score.into(),
                    ..SetStep::default()
                }]);
            }
        }

        // An earlier release confirms no member, so its value may have come since the look.
        let space = &Space::default();
        let mut shortened = Vec::new();
        for (entry, reply) in dead.into_iter().zip(self.on_sets::<i64>(on, steps).await?) {
            if reply.is_ok_and(|found| found == [MOVED_SOONER]) {
                shortened.push(EntryEdit { space, key: entry.into(), verb: Verb::Look });
            }
        }
        self.relist(on, &shortened).await?;
        Ok(outcomes)
    }
}
