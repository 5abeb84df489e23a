//! A server with a latency and a capacity. It grants every lease, and expires nothing.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{TIMEOUT, ms};
use crate::Store;
use crate::shared::codec::Envelope;
use crate::shared::store::request::{Access, Action, EncodedKey, NewValue, Reach, Request, Token};
use crate::shared::store::response::{Response, Stored};
use crate::shared::store::server::{
    Backend, Fault, HEARTBEAT, Line, PROOF_LIFE, Reply, Session, Trouble, Vitals, Width, start,
    within,
};

pub(super) const LATENCY: Duration = Duration::from_millis(2);

/// A value, its stamp and when it was written.
type Record = (Vec<u8>, Token, Instant);

#[derive(Default)]
pub(super) struct State {
    /// `Silent` never answers, and any other fails every request.
    pub(super) trouble: Option<Trouble>,
    pub(super) refuses_deletes: bool,
    pub(super) time_per_call: Duration,
    /// The calls and the bytes of each round trip.
    pub(super) trips: Vec<(usize, usize)>,
    pub(super) attempts_to_connect: usize,
    pub(super) recycles: usize,
    pub(super) entries: HashMap<(Arc<str>, EncodedKey), Record>,
    busy_until: Option<Instant>,
}

#[derive(Clone, Default)]
pub(super) struct Simulated(Arc<Mutex<State>>);

struct Client {
    server: Simulated,
    vitals: Vitals,
}

impl Simulated {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub(super) fn lazy_store(&self) -> Store {
        let client = Client { server: self.clone(), vitals: Vitals::default() };
        Store::new(start(client, TIMEOUT, None), "test")
    }

    pub(super) async fn store(&self) -> Store {
        let store = self.lazy_store();
        sleep(ms(10)).await;
        store.health().unwrap();
        store
    }

    /// It waits until every node has noticed.
    pub(super) async fn go(&self, trouble: Option<Trouble>) {
        self.state().trouble = trouble;
        sleep(ms(3_000)).await;
    }

    async fn reach(&self) -> Reply<()> {
        let trouble = self.state().trouble;
        match trouble {
            None => Ok(()),
            Some(Trouble::Silent) => std::future::pending().await,
            Some(trouble) => Err(Fault::new(trouble, "no", "simulated")),
        }
    }
}

impl State {
    fn answer(&mut self, Request { space, key, action, .. }: &Request) -> Response {
        let (place, entries) = ((space.path.clone(), key.clone()), &mut self.entries);
        let is_reached = |reach: &Reach, written| Reach::WrittenBefore(written) <= *reach;
        Response::Done(match action {
            Action::Read(read) => {
                return match entries.get(&place).cloned() {
                    Some((bytes, stamp, written)) if read.over != Some(stamp) => {
                        let age = written.elapsed();
                        Response::Value(Stored {
                            bytes,
                            stamp,
                            age,
                            left: None,
                            fixed: None,
                            idle: None,
                        })
                    }
                    _ if matches!(read.access, Access::Lease(_)) => Response::Granted(0),
                    _ => Response::Missing,
                };
            }
            Action::Add(_) if entries.contains_key(&place) => false,
            Action::Fill(value) | Action::Set(value) | Action::Add(value) => {
                let NewValue { bytes, stamp, .. } = value;
                entries.insert(place, (bytes.clone(), *stamp, Instant::now()));
                true
            }
            Action::Expire(_) => entries.contains_key(&place),
            Action::Delete(reach) => {
                entries.get(&place).is_some_and(|entry| is_reached(reach, entry.2))
                    && entries.remove(&place).is_some()
            }
            Action::Clear { reach, .. } => {
                entries.retain(|(path, _), entry| *path != place.0 || !is_reached(reach, entry.2));
                true
            }
            Action::Purge { reach, .. } => {
                entries.retain(|(path, _), (bytes, _, written)| {
                    let envelope = Envelope::open(bytes).filter(|_| space.covers(path.as_bytes()));
                    !envelope.is_some_and(|it| {
                        it.digests.iter().any(|digest| *digest == **key)
                            && (it.is_reloadable || is_reached(reach, *written))
                    })
                });
                true
            }
            Action::Hold { .. } | Action::Announce => true,
            _ => panic!("the simulation has no such action"),
        })
    }
}

#[async_trait]
impl Backend for Client {
    type Connection = Line;

    fn width(&self) -> Width {
        Width { trips: 3, changes: 2 }
    }

    fn vitals(&self) -> &Vitals {
        &self.vitals
    }

    async fn connection(&self, line: Line) -> Reply<Line> {
        self.server.state().attempts_to_connect += 1;
        self.server.reach().await.map(|()| line)
    }

    async fn send(&self, line: Line, trip: &[&Request]) -> Reply<Vec<Reply<Response>>> {
        let done = {
            let state = &mut *self.server.state();
            state.trips.push((trip.len(), trip.iter().map(|request| request.bytes()).sum()));
            let began = state.busy_until.map_or(Instant::now(), |busy| busy.max(Instant::now()));
            match line {
                Line::Calls => {
                    *state.busy_until.insert(began + state.time_per_call * trip.len() as u32)
                }
                Line::Urgent => Instant::now(),
            }
        };
        sleep_until(done + LATENCY).await;
        self.server.reach().await?;
        let mut state = self.server.state();
        if state.refuses_deletes
            && matches!(trip[0].action, Action::Delete(_) | Action::Purge { .. })
        {
            return Err(Fault::new(Trouble::Refused, "no", "simulated"));
        }
        Ok(trip.iter().map(|request| Ok(state.answer(request))).collect())
    }

    fn recycle(&self) {
        self.server.state().recycles += 1;
    }

    async fn follow(&self, session: &mut Session<'_>) -> Reply<Infallible> {
        loop {
            within(PROOF_LIFE, self.server.reach()).await?;
            self.vitals.heard();
            (session.prove)(Instant::now())?;
            _ = timeout(HEARTBEAT, self.vitals.probe.notified()).await;
        }
    }

    async fn upkeep(&self) {}
}
