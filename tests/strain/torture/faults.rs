//! The faults, and the calms between them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread::sleep;
use std::time::Instant;

use fastrand::Rng;

use super::TIMEOUT;
use super::checker::DELAY;
use super::deployment::{Deployment, USUAL_LATENCY};
use crate::fleet::ms;
use crate::servers::proxy::Proxy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Latency,
    Bandwidth,
    StallOne,
    StallAll,
    Cut,
    Delay,
    Restart,
    Failover,
}

/// Deals every fault in a random order, again and again until `end`. Gives the calms, and how
/// often each fault came.
pub fn inflict(
    deployment: &mut Deployment,
    random: &mut Rng,
    end: Instant,
) -> (Vec<Range<Instant>>, BTreeMap<Fault, usize>) {
    use Fault::*;
    let (mut calms, mut counts) = (Vec::new(), BTreeMap::new());
    let mut rest = |span| {
        let start = Instant::now();
        sleep(span);
        calms.push(start..Instant::now());
    };
    // Long enough for failed writes to fall due, and then to be read.
    let long = DELAY + ms(1_500);
    let mut deck = [Latency, Bandwidth, StallOne, StallAll, Cut, Delay, Restart, Failover];
    while counts.is_empty() || Instant::now() < end {
        random.shuffle(&mut deck);
        for fault in deck {
            rest(ms(random.u64(..1_000)));
            strike(fault, deployment, random);
            *counts.entry(fault).or_default() += 1;
            if fault == Restart {
                rest(long);
            }
        }
        rest(long);
    }
    (calms, counts)
}

fn strike(fault: Fault, deployment: &mut Deployment, random: &mut Rng) {
    let (span, all) = (ms(random.u64(300..4_000)), &deployment.proxies);
    let one = &all[random.usize(..all.len())];
    match fault {
        Fault::Latency => {
            all.iter().for_each(|proxy| proxy.set_latency(ms(random.u64(10..400))));
            sleep(span / 2);
            all.iter().for_each(|proxy| proxy.set_latency(USUAL_LATENCY));
        }
        Fault::Bandwidth => {
            one.set_bandwidth(Some(1));
            sleep(span / 2);
            one.set_bandwidth(None);
        }
        Fault::StallOne | Fault::StallAll => {
            let stalled = if fault == Fault::StallOne { std::slice::from_ref(one) } else { all };
            stalled.iter().for_each(|proxy| proxy.set_stalled(true));
            sleep(span);
            stalled.iter().for_each(|proxy| proxy.set_stalled(false));
        }
        Fault::Cut => {
            for _ in 0..5 {
                all[random.usize(..all.len())].cut();
                sleep(span / 10);
            }
        }
        Fault::Delay => {
            // The calls on these connections time out, and are repeated on new ones.
            for _ in 0..2 {
                all.iter().for_each(Proxy::hold_open_connections);
                sleep(5 * TIMEOUT / 2);
            }
            all.iter().filter(|_| random.bool()).for_each(Proxy::hang_up_on_held);
            all.iter().for_each(Proxy::release);
        }
        Fault::Restart => deployment.restart(random.usize(..), span / 2),
        // For longer than a node may trust the old primary.
        Fault::Failover => deployment.fail_over(random.usize(..), DELAY + ms(1_500)),
    }
}
