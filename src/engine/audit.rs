//! Recounts a quiet table's internals, and panics where they disagree.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Engine;
use crate::clock::{MILLISECOND, NEVER};
use crate::eviction::Reservation;
use crate::expiry::Flag;
use crate::{Key, Value};

impl<K: Key, V: Value> Engine<K, V> {
    /// Gives the number of claims and of `compute` calls that may still make their change.
    pub(crate) fn audit(&self) -> usize {
        let (mut len, mut claims, mut hidden_weight, mut reserved) = (0, 0, 0, Vec::new());
        let mut pinned = Vec::new();
        for (number, shard) in self.shards.iter().enumerate() {
            let (entries, mut side) = (self.copy_shard(number, |_| {}), shard.lock_side());
            // They go back at the end. There is no other safe way through them.
            let states = Vec::from_iter(std::mem::take(&mut side.states));
            let mut timed = Vec::new();
            if let Some(tagging) = &self.tagging {
                let stale = states.iter().filter_map(|state| Some((&state.key, state.stale()?)));
                let held = entries.iter().map(|(key, slot)| (key, slot)).chain(stale);
                let wanted =
                    held.map(|(key, slot)| (key, (tagging.tags_of)(key, &slot.value).unwrap()));
                let wanted =
                    HashMap::<_, _>::from_iter(wanted.filter(|(_, tags)| !tags.is_empty()));
                let indexed = Vec::from_iter(side.tags.iter().flat_map(|index| index.audit()));
                assert!(indexed.len() == wanted.len() && wanted == HashMap::from_iter(indexed));
                let misses = states.iter().filter(|state| state.remembers_a_miss()).count();
                assert_eq!(misses, side.tags.as_ref().map_or(0, |index| index.misses()));
            }
            for (key, slot) in entries {
                assert_eq!((slot.hash, self.shard_of(slot.hash)), (self.hash(&key), number));
                let has_state = states.iter().any(|state| state.key == key);
                assert_eq!(slot.meta.has(Flag::KeyState), has_state);
                let is_full = || self.budget.get().unwrap().has_full_uses(slot.reservation);
                assert!(!slot.meta.has(Flag::UsesFull) || is_full(), "its hits go uncounted");
                len += 1;
                timed.push((slot.hash, slot.meta.deadline()));
                let label = super::writer::label(self.tagging.as_ref(), &key, &slot.value);
                let share = self.full_share(self.share(&key, &slot.value), &slot.meta, &label);
                assert_eq!(slot.reservation.is_pinned(), share.is_pinned);
                match share.is_pinned {
                    true => pinned.push((slot.reservation, share.weight)),
                    false => reserved.push((slot.reservation, slot.hash, share.weight)),
                }
            }
            let (due, unfiled_from) = (shard.due.load(SeqCst), shard.unfiled_from.load(SeqCst));
            assert!(due == side.timers.next_due() || due < unfiled_from && unfiled_from != NEVER);
            assert!(due <= side.timers.next_due());
            assert!(shard.has_states.load(SeqCst) || states.is_empty());
            for state in &states {
                let is_running = state.flight.is_some() || state.is_computing;
                assert!(is_running || state.deadline() != NEVER, "an empty state");
                claims += usize::from(state.flight.is_some()) + usize::from(state.is_computing);
                let weight =
                    self.budget.get().map_or(0, |budget| budget.weight_of(state.reservation));
                hidden_weight += weight;
                timed.push((state.hash, state.deadline()));
                reserved.push((state.reservation, state.hash, weight));
            }
            // Removals tidy a shard only once it is sparse.
            let room = timed.len().max(self.read_shard(number).capacity());
            assert!(side.timers.len() <= room * 5 + 128, "timers are piling up");
            for (hash, deadline) in timed {
                assert!(
                    side.timers.earliest(hash).min(unfiled_from) < deadline + MILLISECOND,
                    "a timer is late"
                );
            }
            for state in states {
                side.states.insert(state.hash.wide(), state, |state| state.hash.wide());
            }
        }
        assert_eq!((len, hidden_weight), (self.counters.len(), self.hidden_weight.load(Relaxed)));

        let mut in_policy = Vec::new();
        if let Some(budget) = self.budget.get() {
            assert!(
                reserved.iter().all(|(reservation, _, weight)| (*reservation == Reservation::NONE)
                    == (*weight == 0))
            );
            in_policy = budget.audit();
            assert_eq!(BTreeSet::from_iter(pinned), BTreeSet::from_iter(budget.audit_pins()));
        }
        reserved.retain(|(reservation, ..)| *reservation != Reservation::NONE);
        reserved.sort();
        in_policy.sort();
        assert_eq!(reserved, in_policy);
        claims
    }
}
