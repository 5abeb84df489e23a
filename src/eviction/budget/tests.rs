use std::ops::Range;

use super::*;

const LANE: u64 = MIN_LANE_ENTRIES;

fn admit_all(budget: &Budget, keys: Range<u64>) {
    for key in keys {
        let mut decisions = Decisions::new();
        budget.admit(KeyHash::fold(key), 1, false, &mut decisions).unwrap();
        release_victims(budget, decisions);
    }
}

fn resize(budget: &Budget, max: u64) {
    budget.set_max(max);
    release_victims(budget, (0..).map_while(|turn| budget.shed(turn)).flatten());
}

fn release_victims(budget: &Budget, decisions: impl IntoIterator<Item = Decision>) {
    let victims = decisions.into_iter().filter(|decision| decision.is_victim);
    victims.for_each(|victim| _ = budget.release(victim.reservation));
}

fn full(lanes: u64, weighted: bool) -> Budget {
    let budget = Budget::new(lanes * LANE, None, weighted, None);
    admit_all(&budget, 0..lanes * LANE);
    budget
}

fn lane_sizes(budget: &Budget) -> [u64; 4] {
    let mut sizes = [0; 4];
    budget.audit().iter().for_each(|(reservation, ..)| sizes[reservation.parts().unwrap().0] += 1);
    sizes
}

#[track_caller]
fn assert_even(sizes: &[u64]) {
    let (least, most) = (sizes.iter().min().unwrap(), sizes.iter().max().unwrap());
    assert!(most * 2 < least * 3, "{sizes:?}");
}

#[test]
fn a_smaller_budget_takes_from_every_lane_and_closed_lanes_then_drain() {
    let budget = full(4, false);
    resize(&budget, 2 * LANE);
    assert_even(&lane_sizes(&budget));
    admit_all(&budget, 4 * LANE..8 * LANE);
    let sizes = lane_sizes(&budget);
    assert_even(&sizes[..2]);
    assert_eq!(sizes[2..], [0, 0]);
}

#[test]
fn lanes_that_a_larger_budget_opens_get_their_share() {
    let budget = full(1, false);
    resize(&budget, 4 * LANE);
    admit_all(&budget, LANE..8 * LANE);
    assert_even(&lane_sizes(&budget));
}

#[test]
fn a_weighted_budget_opens_lanes_as_its_entries_grow_in_number() {
    let budget = full(5, true);
    admit_all(&budget, 5 * LANE..12 * LANE);
    assert_even(&lane_sizes(&budget));
}

#[test]
fn a_write_during_a_resize_frees_its_own_weight_and_leaves_the_rest() {
    let budget = full(1, true);
    budget.set_max(10);
    let mut decisions = Decisions::new();
    budget.admit(KeyHash::fold(LANE), 3, false, &mut decisions).unwrap();
    assert_eq!((decisions.len(), budget.total()), (3, LANE));
}

#[test]
fn a_weight_is_read_without_its_lanes_lock_unless_it_is_huge() {
    let (budget, huge) = (Budget::of_weight(u64::MAX, None), (1 << 32) + 7);
    let [usual, large] = [7, huge].map(|weight| {
        budget.admit(KeyHash::fold(weight), weight, false, &mut Decisions::new()).unwrap()
    });
    let usual = budget.demote(usual, KeyHash::fold(7), 0).unwrap();
    assert_eq!(budget.weight_of(large), huge);
    let (lane, (send, weight)) = (budget.lock(0), std::sync::mpsc::channel());
    std::thread::scope(|scope| {
        scope.spawn(|| send.send(budget.weight_of(usual)));
        let weight = (weight.recv_timeout(std::time::Duration::from_secs(10)), drop(lane)).0;
        assert_eq!(weight, Ok(7));
    });
}
