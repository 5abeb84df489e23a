//! Workers that a parent has forked. It has a process to itself, so that no other thread holds a
//! lock.
#![cfg(unix)]

#[allow(dead_code, reason = "other tests use the rest")]
#[path = "support"]
mod servers {
    pub mod process;
    pub mod redis;
}

use std::collections::HashMap;
use std::panic::catch_unwind;

use ebbcache::{Store, Table};
use servers::redis;

/// The place of the stamp in a Redis record. It is drawn as a node's own token is.
const STAMP: &str = "2 9";

async fn work(url: &str, key: u32) {
    let store = Store::connect(url).await.unwrap();
    let table = Table::builder().name("rows").build_shared(&store).await.unwrap();
    table.set(key, 1).await.unwrap();
}

#[test]
fn forked_workers_draw_different_tokens() {
    let server = redis::server(&[]);
    let url = redis::url(&server);
    // This draws the thread's hash keys, which each child then inherits.
    let mut stamps = HashMap::new();
    for key in 0..6 {
        // SAFETY: the only other thread is the test runner's, which waits and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
            let worked = catch_unwind(|| runtime().unwrap().block_on(work(&url, key)));
            // SAFETY: it takes no pointer, and runs none of the parent's destructors.
            unsafe { libc::_exit(worked.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` outlives the call.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        assert_eq!(status, 0);
    }
    for key in 0..6 {
        let stamp: Vec<u8> = redis::run(&server, &format!("GETRANGE ebbcache:rows/{key} {STAMP}"));
        assert_eq!(stamps.insert(stamp, key), None);
    }
}
