//! The rate of one kind of call, on one thread.

use std::time::Instant;

use tokio::runtime::Runtime;

use crate::rounds::Entrant;

pub const HOT_KEYS: u64 = 1_000;

pub fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

/// Gives millions of calls a second.
pub fn rate<'a>(
    runtime: &'a Runtime,
    name: &'static str,
    call: impl AsyncFn(u64) + 'a,
) -> Entrant<'a> {
    let round = async move || {
        let (start, mut calls) = (Instant::now(), 0);
        while millis(start) < 100.0 {
            for key in 0..HOT_KEYS {
                call(key).await;
            }
            calls += HOT_KEYS;
        }
        calls as f64 / millis(start) / 1e3
    };
    (name, Box::new(move || runtime.block_on(round())))
}
