//! Runs a fetch's two stages, within its time.

use std::pin::pin;

use futures::channel::mpsc::unbounded;
use futures::future::join;
use tokio::time::timeout;

use super::fill::Unfilled;
use super::task::{Fetch, Wanted};
use crate::catch_panic::catch_panic;
use crate::store::codec::Serde;
use crate::{Key, Value};

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    pub(super) async fn run(self, wanted: Vec<Wanted>, missing: Vec<usize>) {
        let job = &self.job;
        let (relay, answers) = unbounded();
        let asking = self.ask(wanted, missing, relay);
        let mut unfilled = Unfilled::new(answers);
        let filling = self.fill(&mut unfilled);
        if self.is_for_init() {
            // An init cannot be cut short. It only loses its lease, and may still answer.
            asking.await;
            let mut filling = pin!(filling);
            tokio::select! {
                biased;
                () = &mut filling => return,
                _ = timeout(job.timeout(), self.leases.renew_for_ever(self.node.clock)) => {}
            }
            join(self.leases.release(&self.keys), filling).await;
            return;
        }
        // The stages overlap, so that a key which another node is loading holds up no other.
        let ended = tokio::select! {
            biased;
            ended = job.limit(join(asking, filling)) => ended,
            () = self.leases.renew_for_ever(self.node.clock) => return,
        };
        if let Err(error) = ended {
            tracing::warn!(table = &*self.node.name, kind = ?error.kind(), "a read was cut short");
            // Only the store was too slow for these.
            catch_panic(&self.node.name, || self.land_unfilled(unfilled));
            job.claims.iter().for_each(|claim| claim.fail(error.clone()));
        }
    }
}
