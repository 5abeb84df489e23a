//! What following PostgreSQL costs the database and the node, on servers that it starts.
//!
//! Name some parts to run only those: writers, hits, idle, bulk, delay, open-transaction.

#[path = "../call_rate.rs"]
mod call_rate;
mod delay;
#[path = "../../tests/support/heap.rs"]
mod heap;
mod node;
#[path = "../compare/rounds.rs"]
mod rounds;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support"]
mod servers {
    pub mod pgbouncer;
    pub mod postgres;
    pub mod process;
}
mod site;
mod writers;

use std::time::Duration;

use tokio::runtime::Runtime;

type Part = (&'static str, fn(&Runtime));

fn main() {
    let (runtime, chosen) = (Runtime::new().unwrap(), Vec::from_iter(std::env::args().skip(1)));
    let parts: [Part; 6] = [
        ("writers", writers::compare_rates),
        ("hits", node::hits),
        ("idle", |runtime| runtime.block_on(node::idle())),
        ("bulk", |runtime| runtime.block_on(node::bulk_update())),
        ("delay", |runtime| runtime.block_on(delay::measure(Duration::from_secs(60), false))),
        ("open-transaction", |runtime| {
            runtime.block_on(delay::measure(Duration::from_secs(600), true));
        }),
    ];
    for name in &chosen {
        assert!(parts.iter().any(|part| part.0 == name), "no part is called {name}");
    }
    for (name, run) in parts {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            run(&runtime);
        }
    }
}
