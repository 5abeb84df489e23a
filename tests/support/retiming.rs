//! The workload that would pile up timers.

use std::time::Duration;

use ebbcache::Table;

use crate::heap::live;

/// The most that a bounded table takes while 1,000 keys get ever earlier deadlines and go.
pub async fn peak_heap(times: u64) -> isize {
    let (base, mut peak) = (live(), 0);
    let table = Table::builder().max_entries(10_000).build();
    for time in 0..times {
        let (key, ttl) = (time % 1_000, Duration::from_secs(times - time + 600));
        table.set_with(key, time, ttl * 2).await;
        table.expire(&key, ttl).await;
        table.delete(&(time * 7 % 1_000)).await;
        peak = peak.max(live() - base);
    }
    peak
}
