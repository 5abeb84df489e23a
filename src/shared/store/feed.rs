//! Notices of writes, on their way from a store to this process's tables.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::time::Instant;

use super::request::{Token, new_token};
use crate::pace::Steps;
use crate::sync::Mutex;

const VERSION: u8 = 1;

pub(crate) struct Notice<'a> {
    /// At most 255 bytes.
    pub(crate) table: &'a str,
    pub(crate) origin: Token,
    /// `None` for the whole table.
    pub(crate) key: Option<&'a [u8]>,
}

impl<'a> Notice<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let head = [VERSION, self.key.is_some().into(), self.table.len() as u8];
        [&head, &self.origin.to_be_bytes()[..], self.table.as_bytes(), self.key.unwrap_or_default()]
            .concat()
    }

    /// It names no table, so that 0.1.0 ignores it. Its key has the table, if any, and the tag.
    pub(super) fn of_tag(table: &str, tag: &str, origin: Token) -> Vec<u8> {
        let key = [&[table.len() as u8], table.as_bytes(), tag.as_bytes()].concat();
        Notice { table: "", origin, key: Some(&key) }.encode()
    }

    fn as_tag(&self) -> Option<(&'a str, &'a str)> {
        let (&table_len, rest) = self.key.filter(|_| self.table.is_empty())?.split_first()?;
        str::from_utf8(rest).ok()?.split_at_checked(table_len.into())
    }

    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (&[VERSION, has_key, table_len], rest) = bytes.split_first_chunk()? else {
            return None;
        };
        let (origin, rest) = rest.split_first_chunk()?;
        let (table, key) = rest.split_at_checked(table_len.into())?;
        let (table, origin) = (str::from_utf8(table).ok()?, Token::from_be_bytes(*origin));
        Some(Self { table, origin, key: (has_key != 0).then_some(key) })
    }
}

pub(crate) trait Follower: Send + Sync {
    fn noticed(&self, notice: &Notice<'_>);
    fn proved(&self, proof: Proof);
    /// Removes the copies that have the tag.
    fn drop_tagged(&self, tag: &str) -> Steps;
    /// Runs the steps without holding up its caller for long.
    fn run_soon(&self, steps: Steps);
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Proof {
    #[default]
    Lost,
    /// Lost on purpose, which is no cause for a warning.
    Closed,
    /// No notice has been missed, and the feed may be relied on until then, or for ever.
    Until(Option<Instant>),
}

pub(crate) struct Feed {
    /// A tag's notice that carries this is of an invalidation that the followers here have had.
    pub(super) origin: Token,
    /// Held while followers are told of it, so that they hear changes in order.
    proof: Mutex<Proof>,
    followers: Mutex<HashMap<String, Vec<Weak<dyn Follower>>>>,
}

impl Default for Feed {
    fn default() -> Self {
        Self { origin: new_token(), proof: Mutex::default(), followers: Mutex::default() }
    }
}

impl Feed {
    pub(crate) fn register(&self, table: &str, follower: Weak<dyn Follower>) {
        let proof = self.proof.lock();
        let mut followers = self.followers.lock();
        // Pruning only when the map would grow keeps the cost constant on average.
        if followers.len() == followers.capacity() {
            followers.retain(|_, named| named.iter().any(|follower| follower.strong_count() > 0));
        }
        let named = followers.entry(table.into()).or_default();
        named.retain(|follower| follower.strong_count() > 0);
        named.push(follower.clone());
        drop(followers);
        follower.upgrade().inspect(|follower| follower.proved(*proof));
    }

    pub(super) fn set_proof(&self, new: Proof) {
        let mut proof = self.proof.lock();
        *proof = new;
        self.followers_of(None).iter().for_each(|follower| follower.proved(new));
    }

    /// A notice that does not decode could be about any key of any table.
    pub(super) fn deliver(&self, bytes: &[u8]) {
        let notice = Notice::decode(bytes);
        if let Some(notice) = &notice
            && let Some((table, tag)) = notice.as_tag()
        {
            let jobs = (notice.origin != self.origin).then(|| self.drop_tagged(table, tag));
            return jobs.into_iter().flatten().for_each(|(node, steps)| node.run_soon(steps));
        }
        let followers = self.followers_of(notice.as_ref().map(|notice| notice.table));
        let notice = notice.unwrap_or(Notice { table: "", origin: 0, key: None });
        followers.iter().for_each(|follower| follower.noticed(&notice));
    }

    /// An empty name stands for every table.
    pub(super) fn drop_tagged(&self, table: &str, tag: &str) -> Vec<(Arc<dyn Follower>, Steps)> {
        let followers = self.followers_of(Some(table).filter(|name| !name.is_empty()));
        followers.iter().map(|follower| (follower.clone(), follower.drop_tagged(tag))).collect()
    }

    fn followers_of(&self, table: Option<&str>) -> Vec<Arc<dyn Follower>> {
        let followers = self.followers.lock();
        let live = |named: &Vec<Weak<_>>| Vec::from_iter(named.iter().filter_map(Weak::upgrade));
        match table {
            Some(table) => followers.get(table).map(live).unwrap_or_default(),
            None => followers.values().flat_map(live).collect(),
        }
    }
}
