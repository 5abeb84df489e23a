use fastrand::Rng;

use super::*;
use crate::expiry::Flag;

const MINUTE: Tick = 60 * SECOND;
const DAY: Tick = 24 * 60 * MINUTE;

/// Of any size, and often round or beside a power of two.
fn any_span(rng: &mut Rng) -> Tick {
    let unit = [1, MILLISECOND, SECOND, MINUTE, 60 * MINUTE][rng.usize(..5)];
    let limit = 1 << rng.u32(..38);
    let count = if rng.bool() { rng.u64(..limit) } else { limit - rng.u64(..2) };
    if rng.u8(..5) == 0 { NEVER } else { count.saturating_mul(unit).min(NEVER) }
}

fn any_moment(rng: &mut Rng) -> Tick {
    let near = [EPOCH, EPOCH + REACH][rng.usize(..2)];
    let distance = any_span(rng) % (2 * REACH);
    if rng.bool() { near + distance } else { near - distance }
}

fn written_at(now: Tick, ttl: Tick, idle: Tick) -> Packing {
    let times = Times { created: now - now % MILLISECOND, deadline: clock::after(now, ttl), idle };
    Packing::new(times, None, access::fresh(now))
}

fn is_packed(packing: &Packing) -> bool {
    matches!(packing, Packing::Packed { .. })
}

#[test]
fn any_times_read_back_exactly_and_only_a_live_entry_looks_so_by_the_coarse_time() {
    let (mut rng, mut packed, mut sure, mut sure_not_idle) = (Rng::with_seed(1), 0, 0, 0);
    for _ in 0..300_000 {
        let [created, accessed, now] =
            [(); 3].map(|()| any_moment(&mut rng) / MILLISECOND * MILLISECOND);
        let deadline = match rng.u8(..4) {
            0 => any_moment(&mut rng),
            _ => clock::after(created, any_span(&mut rng)),
        };
        let times = Times { created, deadline, idle: any_span(&mut rng).max(rng.u64(..2) * NEVER) };
        let packing =
            Packing::new(times, None, access::fresh(accessed) | Flag::UsesFull as u64).clone();
        assert_eq!((packing.times(), packing.access().time()), (times, accessed));
        if packing.if_surely_live(CoarseTime::at(now)).is_some() {
            assert!(times.idle == NEVER && now + COARSE_MARGIN <= deadline, "{times:?} {now}");
            sure += 1;
        }
        let far = now + COARSE_MARGIN;
        let not_idle = packing.if_surely_not_idle(CoarseTime::at(now));
        if not_idle.is_some() {
            assert!(times.idle != NEVER && far <= deadline.min(accessed + times.idle), "{times:?}");
            sure_not_idle += 1;
        }
        if now < deadline {
            let sure = packing.if_surely_live(CoarseTime::at(now)).or(not_idle);
            let access = sure.unwrap_or(packing.access());
            access.hit(CoarseTime::at(now), Some(0));
            assert_eq!((packing.times(), packing.access().time()), (times, accessed.max(now)));
            assert!(access.hits() == 1 && access.has(Flag::UsesFull) && !access.has(Flag::Seen));
        }
        packed += u32::from(is_packed(&packing));
    }
    assert!(
        packed > 10_000 && sure > 1_000 && sure_not_idle > 200,
        "{packed} {sure} {sure_not_idle}"
    );
}

#[test]
fn a_template_gives_what_packing_gives() {
    let (mut rng, mut casts) = (Rng::with_seed(2), 0);
    for _ in 0..200_000 {
        let (now, ttl, idle) = (any_moment(&mut rng), any_span(&mut rng), any_span(&mut rng));
        let Some(from_template) =
            Template::new(ttl, idle).and_then(|template| template.pack_at(now))
        else {
            continue;
        };
        let parts = |it: Packing| (it.times(), it.access().time(), it.access().hits());
        assert_eq!(parts(from_template), parts(written_at(now, ttl, idle)));
        casts += 1;
    }
    assert!(casts > 5_000, "{casts}");
}

#[test]
fn the_limits_that_people_choose_need_no_box() {
    let now = EPOCH + 400 * DAY + 123_456;
    let round = [NEVER, 250 * MILLISECOND, 90 * SECOND, 30 * MINUTE, DAY / 2, DAY, 30 * DAY];
    for (ttl, idle) in round.into_iter().flat_map(|ttl| round.map(|idle| (ttl, idle))) {
        assert!(is_packed(&written_at(now, ttl, idle)), "{ttl} {idle}");
        assert!(Template::new(ttl, idle).and_then(|template| template.pack_at(now)).is_some());
    }
    for ttl in [1, 60 * MINUTE - 1, 48 * DAY - SECOND, 300 * DAY] {
        assert!(is_packed(&written_at(now, ttl, NEVER)), "{ttl}");
    }
}
