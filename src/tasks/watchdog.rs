//! Spares a short load a timer and a cancellation of its own, which take locks that all threads
//! share.
//!
//! A *watchdog* is a task that *barks* once: a little later, or when its table or its runtime
//! ends. It serves all the loads that one thread starts until then. Those that are still running
//! set their own timers when it barks.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use scopeguard::guard;
use tokio::runtime::{Handle, Id};
use tokio::sync::SetOnce;
use tokio::time::sleep;

use crate::clock::{self, Clock, Tick, has_timers};
use crate::sync::PerThread;

pub(crate) struct Watchdog {
    runtime: Id,
    /// It barks by then, if its runtime is driven.
    pub(crate) due: Tick,
    bark: SetOnce<()>,
}

impl Watchdog {
    pub(crate) fn has_barked(&self) -> bool {
        self.bark.initialized()
    }

    pub(crate) fn barked(&self) -> impl Future {
        self.bark.wait()
    }
}

/// Each thread's latest watchdog.
#[derive(Default)]
pub(super) struct Watchdogs(PerThread<Box<CachePadded<Mutex<Weak<Watchdog>>>>>);

impl Watchdogs {
    /// One on `runtime` that has not barked. If it is new, it is due after `span`, and comes
    /// with the task that the caller is to run there.
    pub(super) fn find(
        &self,
        runtime: &Handle,
        clock: &Clock,
        span: Duration,
    ) -> (Arc<Watchdog>, Option<impl Future<Output = ()> + use<>>) {
        let (mut latest, runtime) = (self.0.get_or_init(Box::default).lock(), runtime.id());
        let serves = |dog: &Arc<Watchdog>| dog.runtime == runtime && !dog.has_barked();
        if let Some(watchdog) = latest.upgrade().filter(serves) {
            return (watchdog, None);
        }
        let (clock, due) = (*clock, clock::after(clock.now(), clock::span(span)));
        let watchdog = Arc::new(Watchdog { runtime, due, bark: SetOnce::new() });
        *latest = Arc::downgrade(&watchdog);
        // It barks however its task ends, even unpolled.
        let on_duty = guard(watchdog.clone(), |watchdog| _ = watchdog.bark.set(()));
        let task = async move {
            if has_timers() {
                sleep(Duration::from_micros(on_duty.due.saturating_sub(clock.now()))).await;
            }
        };
        (watchdog, Some(task))
    }
}
