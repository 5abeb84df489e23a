//! A write that the store has applied, and whose answer is overtaken by another node's write.

use std::sync::{Arc, Barrier};
use std::thread::{JoinHandle, spawn};

use ebbcache::{Event, Store};
use futures::executor::block_on;

use crate::fleet::*;

/// Stops a thread inside user code until the test lets it go.
#[derive(Clone)]
struct Gate(Arc<Barrier>);

impl Gate {
    fn new() -> Self {
        Self(Arc::new(Barrier::new(2)))
    }

    fn stop_here(&self) {
        self.0.wait();
        self.0.wait();
    }

    /// Sets key 1 on another thread, and returns once that has stopped at the gate.
    fn set(&self, node: &Node, value: u64) -> JoinHandle<()> {
        let node = node.clone();
        let writer = spawn(move || block_on(node.set(1, value)).unwrap());
        self.0.wait();
        writer
    }

    fn finish(&self, writer: JoinHandle<()>) {
        self.0.wait();
        writer.join().unwrap();
    }
}

/// A write of 1 on this node stops when the store has it, just before the node keeps a copy.
async fn slow_node(fleet: &Fleet, gate: Gate) -> Node {
    let weigh = move |_: &u32, value: &u64| {
        if *value == 1 {
            gate.stop_here();
        }
        1
    };
    fleet.builder().max_weight(10, weigh).build_shared(&fleet.stores[0]).await.unwrap()
}

#[tokio::test]
async fn a_write_keeps_no_copy_once_its_node_has_heard_of_another() {
    let (fleet, answer) = (Fleet::new(vec![Store::memory(); 2]), Gate::new());
    let slow = slow_node(&fleet, answer.clone()).await;
    let first = answer.set(&slow, 1);
    fleet.node(1).await.set(1, 2).await.unwrap();
    answer.finish(first);
    assert_eq!(slow.get(&1).await.unwrap(), Some(2));
}

#[tokio::test]
async fn a_write_keeps_no_copy_once_its_node_has_read_a_later_value() {
    let (fleet, answer, notice) = (Fleet::new(vec![Store::memory(); 3]), Gate::new(), Gate::new());
    // Nodes hear a notice in the order in which they were built, so this one can hold it up.
    let (bystander, slow) = (fleet.node(2).await, slow_node(&fleet, answer.clone()).await);
    let first = answer.set(&slow, 1);
    assert_eq!(bystander.get(&1).await.unwrap(), Some(1));
    let gate = notice.clone();
    let _hold_up = bystander.local().subscribe_filtered(1, move |_: &Event<_, _>| {
        gate.stop_here();
        false
    });
    let second = notice.set(&fleet.node(1).await, 2);

    let before = slow.get(&1).await.unwrap();
    answer.finish(first);
    let after = slow.get(&1).await.unwrap();
    notice.finish(second);
    assert_eq!((before, after), (Some(2), Some(2)));
}
