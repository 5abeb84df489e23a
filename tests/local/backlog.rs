//! A backlog of due entries, shared between the expirer and its helpers on the real clock.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, mpsc};

use ebbcache::{Event, Expiry, Table};
use futures::executor::block_on;
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn workers_share_a_backlog_and_lose_nothing() {
    let table = Table::builder().expiry(Expiry::at(Instant::now() + ms(500))).build();
    let mut expired = table.subscribe_filtered(usize::MAX, |e| matches!(e, Event::Expired { .. }));
    for n in 0..50_000 {
        table.set(n, ()).await;
    }
    for _ in 0..50_000 {
        timeout(secs(30), expired.recv()).await.unwrap();
    }
    assert_eq!((table.len(), expired.try_recv()), (0, None));
}

#[test]
fn no_more_tasks_expire_at_once_than_expiry_workers() {
    static DROPPING: AtomicUsize = AtomicUsize::new(0);
    static MOST: AtomicUsize = AtomicUsize::new(0);
    /// Slow enough to drop that the tasks at work overlap.
    struct Slow;
    impl Drop for Slow {
        fn drop(&mut self) {
            MOST.fetch_max(DROPPING.fetch_add(1, SeqCst) + 1, SeqCst);
            std::thread::sleep(ms(1));
            DROPPING.fetch_sub(1, SeqCst);
        }
    }
    for workers in 1..=2 {
        let table = Table::builder().expiry(ms(500)).expiry_workers(workers).build();
        for key in 0..20_000 {
            block_on(table.set(key, (key % 100 == 0).then(|| Arc::new(Slow))));
        }
        std::thread::sleep(ms(500));
        let runtime = Builder::new_multi_thread().worker_threads(6).enable_time().build();
        runtime.unwrap().block_on(async {
            table.set(u32::MAX, None).await;
            let emptied = async {
                while !table.is_empty() {
                    sleep(ms(5)).await;
                }
            };
            timeout(secs(30), emptied).await.unwrap();
        });
        let most = MOST.swap(0, SeqCst);
        assert!((1..=workers).contains(&most), "{most} tasks for {workers} workers");
    }
}

/// Stops the second task that drops one, which is the expirer's helper, until `resume` is sent.
struct HelperGate {
    expirer: OnceLock<Option<tokio::task::Id>>,
    stop: Mutex<Option<(mpsc::Sender<u32>, mpsc::Receiver<()>)>>,
}

struct Gated(u32, Arc<HelperGate>);

impl Drop for Gated {
    fn drop(&mut self) {
        let (Self(key, gate), task) = (self, tokio::task::try_id());
        let is_helper = *gate.expirer.get_or_init(|| task) != task;
        let stop = gate.stop.lock().unwrap().take_if(|_| is_helper);
        if let Some((stopped, resume)) = stop {
            stopped.send(*key).unwrap();
            tokio::task::block_in_place(|| resume.recv().unwrap());
        }
    }
}

#[test]
fn a_shard_that_a_helper_finishes_last_keeps_its_next_deadline() {
    let ((stopped, has_stopped), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    let gate =
        Arc::new(HelperGate { expirer: OnceLock::new(), stop: Some((stopped, resumed)).into() });
    let table = Table::builder().expiry(ms(500)).expiry_workers(2).build();
    let set = |key| block_on(table.set(key, Some(Arc::new(Gated(key, gate.clone())))));
    // With no runtime yet, the entries fall due and wait as one backlog.
    (0..20_000).for_each(|key| drop(set(key)));
    std::thread::sleep(ms(500));

    let runtime = Builder::new_multi_thread().worker_threads(2).enable_time().build();
    runtime.unwrap().block_on(async {
        table.set_with(u32::MAX, None, HOUR).await;
        let key = has_stopped.recv_timeout(secs(10)).unwrap();
        let mut watch = table.watch(&key);
        table.set(key, None).await;
        // The expirer finishes the other shards, and goes to sleep.
        sleep(ms(250)).await;
        resume.send(()).unwrap();
        for name in ["added", "expired"] {
            let event = timeout(secs(10), watch.recv()).await.unwrap();
            assert_eq!(event.unwrap().name(), name);
        }
    });
}
