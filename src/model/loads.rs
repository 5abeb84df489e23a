//! The model's loads and inits, which start, finish, fail and lose their callers at random points.

use std::sync::{Arc, Weak};

use futures::future::LocalBoxFuture;
use futures::{FutureExt, TryFutureExt};
use tokio::sync::oneshot;

use super::{Clashing, Run, Val, run_other_tasks};

type Answer = Result<Option<Val>, ()>;

struct Caller {
    key: u8,
    is_init: bool,
    call: LocalBoxFuture<'static, Answer>,
    /// Gives its own load an answer.
    gate: Option<oneshot::Sender<Answer>>,
    /// It dangles once its own load has started.
    unstarted: Weak<()>,
    saw_none: bool,
    foreign_errors: u8,
}

pub(super) struct Load {
    number: u32,
    key: u8,
    is_init: bool,
    gate: oneshot::Sender<Answer>,
    /// An init's first caller runs it.
    callers: Vec<Caller>,
}

impl Run {
    pub(super) fn start_load(&mut self, key: u8) {
        let (gate, gated) = oneshot::channel::<Answer>();
        let (table, mark, is_init) = (self.table.clone(), Arc::new(()), self.rng.bool());
        let unstarted = Arc::downgrade(&mark);
        let load = move || (drop(mark), gated.map(|answer| answer.unwrap_or(Err(())))).1;
        let call = async move {
            if is_init {
                let init = || load().map_ok(Option::unwrap);
                table.get_or_try_init(&Clashing(key), init).await.map(Some).map_err(drop)
            } else {
                let load = || load().map_err(|()| "down".into());
                table.get_via(&Clashing(key), load).await.map_err(drop)
            }
        };
        let (call, gate) = (tokio::task::unconstrained(call).boxed_local(), Some(gate));
        let caller =
            Caller { key, is_init, call, gate, unstarted, saw_none: false, foreign_errors: 0 };
        let hit = self.oracle.access(key);
        self.seek(caller, hit);
    }

    /// The caller is answered, joins a load or starts its own.
    fn seek(&mut self, mut caller: Caller, live: Option<Val>) {
        let (key, is_init, now, number) =
            (caller.key, caller.is_init, self.oracle.now, self.value().serial);
        let remembers = self.oracle.remembers(key, is_init);
        let cell = self.oracle.cell(key);
        if let Some(result) = (&mut caller.call).now_or_never() {
            assert!(live.is_some() || remembers);
            return match live.is_some() || now < cell.not_found_until {
                true => assert_eq!(result, Ok(live)),
                false => self.check_failure(key, result),
            };
        }
        // A budget may evict what is remembered, and sends no event.
        assert!(live.is_none() && (!remembers || self.max.is_some()));
        if !is_init {
            (cell.not_found_until, cell.failing_until) = (0, 0);
        }
        let running = self.loads.iter_mut().find(|load| Some(load.number) == cell.claim);
        let running = running.filter(|_| now < cell.load_deadline());
        let joined = running.filter(|load| load.is_init == is_init || caller.foreign_errors < 3);
        let joined = joined.filter(|load| load.is_init || !caller.saw_none);
        assert_eq!(caller.unstarted.upgrade().is_some(), joined.is_some(), "one load a key");
        match joined {
            Some(load) => load.callers.push(caller),
            None => {
                let gate = caller.gate.take().unwrap();
                cell.stake(number);
                self.loads.push(Load { number, key, is_init, gate, callers: vec![caller] });
            }
        }
    }

    /// Gives the key that it may have written.
    pub(super) async fn finish_load(&mut self, value: Val) -> Option<u8> {
        let chosen = self.rng.choice(0..self.loads.len())?;
        let Load { number, key, is_init, gate, callers } = self.loads.swap_remove(chosen);
        let results = [Ok(Some(value)), Ok(Some(value)), Err(()), Ok(None)];
        let result = results[self.rng.usize(..if is_init { 3 } else { 4 })];
        gate.send(result).unwrap();
        run_other_tasks().await;
        self.oracle.finish_load(key, number, result, is_init);
        for mut caller in callers {
            match result {
                Ok(None) if caller.is_init => caller.saw_none = true,
                Err(()) if caller.is_init != is_init => caller.foreign_errors += 1,
                _ => {
                    let seen = caller.call.now_or_never().expect("a caller still waits");
                    if result.is_ok() {
                        assert_eq!(seen, result)
                    } else {
                        self.check_failure(key, seen)
                    }
                    continue;
                }
            }
            let live = self.oracle.value(key);
            self.seek(caller, live);
        }
        Some(key)
    }

    pub(super) fn abandon_load(&mut self) {
        let Some(chosen) = self.rng.choice(0..self.loads.len()) else { return };
        let load = &mut self.loads[chosen];
        let Some(leaving) = self.rng.choice(0..load.callers.len()) else { return };
        load.callers.remove(leaving);
        if !load.is_init || leaving > 0 {
            return;
        }
        let claim = &mut self.oracle.cell(load.key).claim;
        let successor = load.callers.iter().position(|caller| caller.is_init);
        if let Some(successor) = successor.filter(|_| *claim == Some(load.number)) {
            load.callers[..=successor].rotate_right(1);
            for (nth, caller) in load.callers.iter_mut().enumerate() {
                assert!((&mut caller.call).now_or_never().is_none());
                assert_eq!(caller.unstarted.upgrade().is_none(), nth == 0, "one takes over");
            }
            load.gate = load.callers[0].gate.take().unwrap();
        } else {
            claim.take_if(|claim| *claim == load.number);
            let Load { key, callers, .. } = self.loads.swap_remove(chosen);
            let live = self.oracle.value(key);
            callers.into_iter().for_each(|caller| self.seek(caller, live));
        }
    }

    /// It joins no other load, since none of them is sync.
    pub(super) fn init_at_once(&mut self, key: u8, value: Val) {
        let (live, remembers) = (self.oracle.access(key), self.oracle.remembers(key, true));
        let seen = self.table.sync().get_or_init(&Clashing(key), || value);
        if seen == value {
            assert!(live.is_none() && (!remembers || self.max.is_some()));
            self.oracle.cell(key).stake(value.serial);
            self.oracle.finish_load(key, value.serial, Ok(Some(value)), true);
        } else {
            assert_eq!(Some(seen), live.or(self.oracle.stale(key).filter(|_| remembers)));
        }
    }

    fn check_failure(&mut self, key: u8, seen: Answer) {
        if seen.is_ok() || self.max.is_none() {
            assert_eq!(seen, self.oracle.stale(key).map(Some).ok_or(()));
        }
    }
}
