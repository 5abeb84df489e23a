//! Entries that expire while every node listens. Each must be reported, and twice only if its
//! listener died, or was cut off until its claim lapsed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbcache::{Store, Table};
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::callers::attempt;
use super::checker::DELAY;
use crate::fleet::{HOUR, Node, ms};

/// A listener is handed a report only in the first half of its claim.
const LEAST_CLAIM_LEFT: Duration = Duration::from_secs(2);
/// Its first listener dies.
const ORPHAN: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Expires,
    /// It was deleted, or given a longer life.
    Spared,
    Unknown,
}

async fn table(store: &Store) -> Node {
    Table::builder().name("logins").report_expirations(HOUR).build_shared(store).await.unwrap()
}

async fn log_in(table: &Node, key: u32, random: &mut Rng) -> Fate {
    let life = ms(random.u64(1..1_500));
    if attempt(random, table.set_with(key, 1, life)).await.1 != Some(Ok(())) {
        return Fate::Unknown;
    }
    let (choice, pause) = (random.u8(..4), ms(random.u64(..50)));
    let meddle = async {
        sleep(pause).await;
        match choice {
            0 => table.delete(&key).await,
            1 => table.expire(&key, HOUR).await,
            2 => table.update(&key, |old| old + 1).await.map(|_| false),
            _ => Ok(false),
        }
    };
    match (meddle.await, choice) {
        (Ok(true), _) => Fate::Spared,
        // A cluster's client may send a delete twice, and the second finds nothing.
        (Ok(false), 1..) | (Err(_), 2) => Fate::Expires,
        _ => Fate::Unknown,
    }
}

pub struct Logins {
    stopping: CancellationToken,
    writers: JoinSet<Vec<(u32, Fate)>>,
    listeners: JoinSet<()>,
    heard: Arc<Mutex<HashMap<u32, Vec<Instant>>>>,
}

/// A node takes a report, and dies without a word.
pub fn orphan_a_report(url: &str) {
    Runtime::new().unwrap().block_on(async {
        let table = table(&Store::connect(url).await.unwrap()).await;
        table.set_with(ORPHAN, 1, ms(1)).await.unwrap();
        let mut listener = table.expirations().unwrap();
        assert_eq!(listener.recv().await, Some((ORPHAN, 1)));
        std::mem::forget(listener);
    });
}

impl Logins {
    pub async fn start(stores: &[Store], random: &mut Rng) -> Self {
        let (stopping, writers, listeners, heard) = Default::default();
        let mut logins = Self { stopping, writers, listeners, heard };
        for (node, store) in (1..).zip(stores) {
            let (table, heard) = (table(store).await, logins.heard.clone());
            let mut listener = table.expirations().unwrap();
            logins.listeners.spawn(async move {
                while let Some((key, _)) = listener.recv().await {
                    heard.lock().entry(key).or_default().push(Instant::now());
                }
            });
            let (stopping, mut random, mut fates) =
                (logins.stopping.clone(), random.fork(), Vec::new());
            logins.writers.spawn(async move {
                for key in (node << 24..).take_while(|_| !stopping.is_cancelled()) {
                    fates.push((key, log_in(&table, key, &mut random).await));
                    sleep(ms(10)).await;
                }
                fates
            });
        }
        logins
    }

    /// Gives the breaches. `calms` are the times with no fault.
    pub async fn stop(mut self, calms: &[Range<Instant>]) -> Vec<String> {
        self.stopping.cancel();
        let mut fates = self.writers.join_all().await.concat();
        fates.push((ORPHAN, Fate::Expires));
        let is_awaited = |(key, fate): &(u32, Fate)| {
            *fate == Fate::Expires && !self.heard.lock().contains_key(key)
        };
        let began = Instant::now();
        while fates.iter().any(is_awaited) && began.elapsed() < ms(15_000) {
            sleep(ms(50)).await;
        }
        self.listeners.shutdown().await;

        let was_cut_off = |&[first, second]: &[Instant; 2]| {
            let had_time =
                |calm: &Range<Instant>| calm.start.max(first) + DELAY < calm.end.min(second);
            second - first >= LEAST_CLAIM_LEFT && !calms.iter().any(had_time)
        };
        let heard = self.heard.lock();
        let twice = heard.values().filter(|times| times.len() > 1).count();
        println!("{} logins, {} reported, {twice} of them twice", fates.len(), heard.len());
        let judge = |(key, fate): (u32, Fate)| {
            let times = heard.get(&key).map_or(&[][..], Vec::as_slice);
            let is_right = fate == Fate::Unknown || times.is_empty() == (fate == Fate::Spared);
            let is_excused = times.windows(2).all(|pair| was_cut_off(&[pair[0], pair[1]]));
            (!is_right || !is_excused)
                .then(|| format!("login {key}, {fate:?}, was reported at {times:?}"))
        };
        fates.into_iter().filter_map(judge).collect()
    }
}
