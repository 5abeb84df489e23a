use std::collections::HashMap;
use std::ops::Range;

use super::*;

const CAPACITY: u64 = 1_000;

/// The least that a table must do to use the policy.
#[derive(Default)]
struct Cache {
    policy: Policy,
    uses: Uses,
    held: HashMap<KeyHash, u32>,
}

impl Cache {
    /// Keys from 0 fill it, nearly all in main, and one more makes it start a history.
    fn full() -> Self {
        let mut cache = Self::default();
        cache.request_all(0..CAPACITY + 1);
        cache
    }

    /// Gives the key that left to make room.
    fn request(&mut self, key: u64) -> Option<KeyHash> {
        let (hash, is_full) = (KeyHash::fold(key), self.held.len() as u64 == CAPACITY);
        if let Some(index) = self.held.get(&hash) {
            self.uses.bump(*index);
            return None;
        }
        let mut arrival = self.policy.arrive(hash, 1, is_full, &self.uses);
        let victim = is_full.then(|| self.policy.victim(&mut arrival, &self.uses).unwrap());
        self.held.insert(hash, self.policy.link(hash, 1, arrival, &self.uses).unwrap());
        let victim = victim?;
        assert_eq!(self.held.remove(&victim.hash), Some(victim.index()));
        assert_eq!(self.policy.unlink(victim.index()), (0, false), "it was counted when chosen");
        Some(victim.hash)
    }

    fn request_all(&mut self, keys: Range<u64>) {
        keys.for_each(|key| _ = self.request(key));
    }

    fn holds(&self, key: u64) -> bool {
        self.held.contains_key(&KeyHash::fold(key))
    }

    /// Gives whether the key was in main.
    fn remove(&mut self, key: u64) -> bool {
        self.policy.unlink(self.held.remove(&KeyHash::fold(key)).unwrap()).1
    }
}

#[test]
fn a_scan_leaves_main_alone() {
    let mut cache = Cache::full();
    cache.request_all(10_000..15_000);
    assert!((0..CAPACITY).filter(|key| cache.holds(*key)).count() >= 950);
}

#[test]
fn only_a_hit_after_the_first_burst_leads_to_main() {
    let (mut cache, burst, reused) = (Cache::full(), 5_000, 5_001);
    [burst, burst, burst, reused].into_iter().for_each(|key| _ = cache.request(key));
    cache.request_all(10_000..10_010);
    cache.request(reused);
    cache.request_all(10_010..10_100);
    assert!(!cache.holds(burst) && cache.remove(reused));
}

#[test]
fn each_hit_buys_a_trip_round_main_up_to_three() {
    for hits in 0..6 {
        let (mut policy, uses) = (Policy::default(), Uses::default());
        let link = |policy: &mut Policy, key| {
            let arrival = Arrival { to_main: true, ..Arrival::default() };
            policy.link(KeyHash::fold(key), 1, arrival, &uses).unwrap()
        };
        let index = link(&mut policy, 0);
        (0..hits).for_each(|_| _ = uses.bump(index));
        let outlived = (1..).take_while(|rival| {
            link(&mut policy, *rival);
            policy.victim(&mut Arrival::default(), &uses).unwrap().index() != index
        });
        assert_eq!(outlived.count(), hits.min(3));
    }
}

#[test]
fn a_returning_key_enters_main_only_by_being_used_more_than_its_front() {
    for (uses_of_the_front, wins) in [(0, true), (1, false)] {
        let (mut cache, key) = (Cache::full(), 5_000);
        cache.request(key);
        cache.request_all(10_000..10_100);
        assert!(!cache.holds(key));
        let front = cache.policy.queues.front(Area::Main).unwrap().hash;
        cache.policy.history.as_mut().unwrap().sketch.add(front, uses_of_the_front);
        let victim = cache.request(key);
        assert_eq!(cache.remove(key), wins);
        assert!(!wins || victim == Some(front));
    }
}

#[test]
fn a_returning_key_needs_no_duel_while_there_is_room() {
    let (mut cache, key) = (Cache::full(), 5_000);
    cache.request(key);
    cache.request_all(10_000..10_100);
    cache.remove(10_099);
    assert_eq!((cache.request(key), cache.remove(key)), (None, true));
}

#[test]
fn probation_follows_the_near_misses_between_its_bounds() {
    let mut cache = Cache::full();
    let mut target_after = |misses: u64, of: fn(&mut History, KeyHash)| {
        for hash in (5_000..5_000 + misses).map(KeyHash::fold) {
            of(cache.policy.history.as_mut().unwrap(), hash);
            cache.policy.arrive(hash, 1, false, &cache.uses);
        }
        cache.policy.target
    };
    let probation = |history: &mut History, hash| history.near_probation.put(hash);
    let main = |history: &mut History, hash| history.near_main.put(hash);
    assert_eq!(target_after(5, probation), 25);
    assert_eq!(target_after(3, main), 22);
    assert_eq!(target_after(CAPACITY, probation), 900);
    assert_eq!(target_after(CAPACITY, main), 10);
}

#[test]
fn probation_grows_while_main_loses_entries_that_were_never_hit() {
    for (is_hit, growth) in [(false, 2), (true, 0)] {
        let mut cache = Cache::full();
        if is_hit {
            cache.held.values().for_each(|index| _ = cache.uses.bump(*index));
            while !cache.policy.sweep(&cache.uses) {}
        }
        let before = cache.policy.target;
        (0..2 * UNUSED_PER_GROWTH).for_each(|_| _ = cache.policy.evict_from_main());
        assert_eq!(cache.policy.target, before + growth);
    }
}

#[test]
fn a_search_moves_few_entries_although_all_were_hit() {
    let mut cache = Cache::full();
    cache.held.values().for_each(|index| _ = cache.uses.bump(*index));
    assert!(cache.request(5_000).is_some());
    let moved = cache.held.values().filter(|index| cache.uses.take(**index) == 0).count();
    assert!((MAX_MOVES..=2 * MAX_MOVES).contains(&moved), "{moved}");
}

#[test]
fn the_history_exists_only_while_it_fits_the_entries() {
    let mut cache = Cache::default();
    let sized_for = |cache: &Cache| cache.policy.history.as_ref().map(|history| history.sized_for);
    cache.request_all(0..CAPACITY);
    assert_eq!(sized_for(&cache), None);
    let mut keys = 0..;
    for (left, expected) in [(1_000, 1_000), (500, 1_000), (499, 499)] {
        while cache.held.len() > left {
            cache.remove(keys.next().unwrap());
        }
        cache.policy.notice_full();
        assert_eq!(sized_for(&cache), Some(expected));
    }
    for key in keys.take(499 - 499 / 8 + 1) {
        assert!(sized_for(&cache).is_some());
        cache.remove(key);
    }
    assert_eq!(sized_for(&cache), None);
}

#[test]
fn trips_round_main_count_each_hit_and_the_arrival_once() {
    let mut cache = Cache::full();
    let front = cache.policy.queues.pop(Area::Main).unwrap();
    while cache.policy.queues.pop(Area::Main).is_some() {}
    cache.policy.queues.push(Area::Main, front.with(Ticket::UNCOUNTED, true));
    let counted =
        |cache: &Cache| cache.policy.history.as_ref().unwrap().sketch.estimate(front.hash);
    let before = counted(&cache);
    (0..2).for_each(|_| _ = cache.uses.bump(front.index()));
    assert!(cache.policy.sweep(&cache.uses));
    assert_eq!(counted(&cache), before + 3);
}
