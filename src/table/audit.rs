//! Recounts a quiet table's internals, and panics where they disagree.

use std::sync::atomic::Ordering::Relaxed;

use super::core::Core;
use super::side::LazySide;
use crate::clock::{MILLISECOND, NEVER};
use crate::eviction::Seat;
use crate::{Key, Value};

impl<K: Key, V: Value> Core<K, V> {
    /// Gives the number of claims.
    pub(crate) fn audit(&self) -> usize {
        let (mut len, mut claims, mut shadow_weight, mut linked) = (0, 0, 0, Vec::new());
        for (shard, scheduled) in self.expirer.schedule.times().enumerate() {
            let mut timed = Vec::new();
            for (key, slot) in self.copy_shard(shard, |_| {}) {
                assert_eq!((slot.hash, self.shard_of(slot.hash)), (self.hash(&key), shard));
                len += 1;
                timed.push((slot.hash, slot.meta.deadline()));
                linked.push((slot.seat, slot.hash, self.weigh(&key, &slot.value)));
            }
            let mut side = LazySide::new(&self.sides[shard]);
            let (is_flagged, unfiled_from) = (side.if_loading().is_some(), side.unfiled_from());
            assert_eq!(
                scheduled,
                if side.if_present().is_some() { side.next_due() } else { NEVER }
            );
            let Some(side) = side.if_present() else {
                assert!(timed.iter().all(|(_, deadline)| *deadline == NEVER), "no timers");
                continue;
            };
            assert!(is_flagged || side.claims.is_empty() && side.shadows.is_empty());
            claims += side.claims.len();
            for shadow in &side.shadows {
                shadow_weight += shadow.weight;
                timed.push((shadow.hash, shadow.until));
                linked.push((shadow.seat, shadow.hash, shadow.weight));
            }
            assert!(side.timers.len() <= timed.len() * 5 + 128, "timers are piling up");
            for (hash, deadline) in timed {
                assert!(
                    side.timers.earliest(hash).min(unfiled_from) < deadline + MILLISECOND,
                    "a timer is late"
                );
            }
        }
        assert_eq!((len, shadow_weight), (self.counters.len(), self.shadow_weight.load(Relaxed)));

        let mut in_policy = Vec::new();
        if let Some(budget) = self.budget.get() {
            assert!(linked.iter().all(|(seat, _, weight)| (*seat == Seat::NONE) == (*weight == 0)));
            in_policy = budget.audit();
        }
        linked.retain(|(seat, ..)| *seat != Seat::NONE);
        linked.sort();
        in_policy.sort();
        assert_eq!(linked, in_policy);
        claims
    }
}
