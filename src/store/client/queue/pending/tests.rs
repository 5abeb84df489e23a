//! The list's limits, and the order of its rounds.

use super::*;

fn every_table() -> Arc<Space> {
    Arc::new(Space { path: "test:".into(), ..Space::default() })
}

fn repeat(number: u64) -> Repeat {
    Repeat::new(number, Reach::WrittenBefore(Instant::now()), None)
}

#[test]
fn past_the_last_limit_every_loaded_value_goes_and_the_loss_is_remembered() {
    let space = every_table();
    let long_tag = Arc::<str>::from("t".repeat(1_024));
    let fitting = MOST_EXACT / weight(&Target::Tag([0; 16], long_tag.clone()));
    let mut pending = Pending::default();
    for number in 0..fitting as u64 + 100 {
        assert_eq!(pending.undelivered.is_empty(), number <= fitting as u64);
        let target = Target::Tag(u128::from(number).to_be_bytes(), long_tag.clone());
        pending.add(Invalidation { space: space.clone(), target }, repeat(number));
    }
    assert_eq!(pending.tables[""].repeats[TargetKind::Tag as usize].len(), fitting);

    let rows = Space { path: "test:rows".into(), table: "rows".into(), ..Space::default() };
    let entry = EntryId { space: rows.into(), key: Arc::default() };
    let reach =
        |tag: usize| pending.reaching(&entry, &[(tag as u128).to_be_bytes()]).unwrap().reach;
    assert!(reach(0) > Reach::Reloadable && reach(fitting) == Reach::Reloadable);
}

#[test]
fn repeats_that_keep_failing_hold_up_no_others() {
    let space = every_table();
    let mut pending = Pending::default();
    let count = 3 * MOST_UNDER_WAY - 1;
    for key in 0..count {
        let target = Target::Key(key.to_be_bytes().into());
        pending.add(Invalidation { space: space.clone(), target }, repeat(0));
    }
    let none = UnderWay::default();
    for _ in 0..2 {
        let rounds = (0..3).flat_map(|_| pending.next_round(TargetKind::Key, &none, |_, _| true));
        assert_eq!(BTreeSet::from_iter(rounds.map(|(tried, _)| tried.target)).len(), count);
    }
}
