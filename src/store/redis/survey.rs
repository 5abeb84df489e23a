//! Where a cluster's slots are, and which are on the move. `CLUSTER SLOTS` shows no migration, and
//! nor does any node's `CLUSTER NODES` but that of the two which take part.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;

use super::cluster::Cluster;
use super::node_connection::Address;
use crate::store::contract::Reply;

/// Each node that may hold keys, with its own words for its epoch, its slots and their migrations.
pub(super) type Survey = BTreeMap<Address, Vec<String>>;

/// The places of these in a line of `CLUSTER NODES`.
const FLAGS: usize = 2;
const EPOCH: usize = 6;
const FIRST_SLOT: usize = 8;

pub(super) async fn survey(cluster: &Cluster) -> Reply<Survey> {
    let primaries = cluster.primaries().await?;
    let command = redis::cmd("CLUSTER").arg("NODES").take();
    let mut questions = Vec::new();
    for primary in &primaries {
        questions.push(cluster.query_at::<String>(primary, &command));
    }
    let answers = try_join_all(questions).await?;

    let mut survey = Survey::new();
    for (primary, answer) in primaries.iter().zip(&answers) {
        let lines = answer.lines().map(|line| Vec::from_iter(line.split(' ')));
        let lines = Vec::from_iter(lines.filter(|words| words.len() >= FIRST_SLOT));
        let own = lines.iter().find(|words| words[FLAGS].contains("myself"));
        let own = own.map_or(&[][..], |words| &words[EPOCH..]);
        survey.insert(primary.clone(), own.iter().map(|word| word.to_string()).collect());

        // A node that is getting its first slot is no primary in `CLUSTER SLOTS` yet.
        for (_, target) in own.iter().filter_map(|word| migration(word)) {
            let line = lines.iter().find(|words| words[0] == target && words.len() == FIRST_SLOT);
            if let Some(address) = line.and_then(|words| address(words[1])) {
                survey.entry(address).or_default();
            }
        }
    }
    Ok(survey)
}

/// From `host:port@bus`.
fn address(word: &str) -> Option<Address> {
    let (host, port) = word.split('@').next()?.rsplit_once(':')?;
    Some((host.into(), port.parse().ok()?))
}

/// The slot and the target's id, from `[slot->-id]`.
fn migration(word: &str) -> Option<(u16, &str)> {
    let (slot, target) = word.strip_prefix('[')?.strip_suffix(']')?.split_once("->-")?;
    Some((slot.parse().ok()?, target))
}

pub(super) fn has_migrations(survey: &Survey) -> bool {
    survey.values().flatten().any(|word| migration(word).is_some())
}

/// Each slot with its node, and once more with its target if it is migrating.
fn places(survey: &Survey) -> BTreeSet<(u16, &Address, &str)> {
    let mut places = BTreeSet::new();
    for (node, words) in survey {
        for word in words.iter().skip(FIRST_SLOT - EPOCH) {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            if let (Ok(first), Ok(last)) = (first.parse::<u16>(), last.parse()) {
                places.extend((first..=last).map(|slot| (slot, node, "")));
            }
            places.extend(migration(word).map(|(slot, target)| (slot, node, target)));
        }
    }
    places
}

/// The slots whose migration has begun or ended.
pub(super) fn changed_slots(before: &Survey, after: &Survey) -> BTreeSet<u16> {
    places(before).symmetric_difference(&places(after)).map(|(slot, ..)| *slot).collect()
}
