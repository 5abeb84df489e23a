//! Takes notices and proofs from a store to this process's tables.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::contract::{Notice, Subject, Token, new_token};
use crate::pace::Steps;
use crate::remote::{Follower, Proof};
use crate::sync::Mutex;

/// A table that hears the feed.
pub(crate) trait Recipient: Send + Sync {
    fn follower(&self) -> &Arc<Follower>;

    /// Whether a notice with this token is of a write that the table has accounted for.
    fn is_own(&self, origin: Token) -> bool;

    /// Says whether it could tell which key this is.
    fn drop_encoded_key(&self, key: &[u8]) -> bool;
}

pub(super) struct Feed {
    /// A tag's notice that carries this is of an invalidation that the tables here have had.
    pub(super) origin: Token,
    /// Held while tables are told of it, so that they hear changes in order.
    proof: Mutex<Proof>,
    /// By their tables' names.
    recipients: Mutex<HashMap<String, Vec<Weak<dyn Recipient>>>>,
}

impl Default for Feed {
    fn default() -> Self {
        Self { origin: new_token(), proof: Mutex::new(Proof::Lost), recipients: Mutex::default() }
    }
}

impl Feed {
    pub(super) fn register(&self, table: &str, recipient: &Arc<dyn Recipient>) {
        let proof = self.proof.lock();
        let mut recipients = self.recipients.lock();
        // Pruning only when the map would grow keeps the cost constant on average.
        if recipients.len() == recipients.capacity() {
            recipients.retain(|_, named| named.iter().any(|known| known.strong_count() > 0));
        }
        let named = recipients.entry(table.into()).or_default();
        named.retain(|known| known.strong_count() > 0);
        named.push(Arc::downgrade(recipient));
        drop(recipients);
        recipient.follower().set_proof(*proof);
    }

    pub(super) fn set_proof(&self, new: Proof) {
        let mut proof = self.proof.lock();
        *proof = new;
        for recipient in self.recipients_of("") {
            recipient.follower().set_proof(new);
        }
    }

    pub(super) fn deliver(&self, bytes: &[u8]) {
        let Notice { table, origin, subject } = Notice::decode(bytes);
        let key = match subject {
            Subject::Tag(_) if origin == self.origin => return,
            Subject::Tag(tag) => return self.drop_tagged_soon(table, tag),
            Subject::Key(key) => Some(key),
            Subject::WholeTable => None,
        };
        for recipient in self.recipients_of(table) {
            // A key that does not decode could be any key.
            if !recipient.is_own(origin) && !key.is_some_and(|key| recipient.drop_encoded_key(key))
            {
                recipient.follower().drop_all();
            }
        }
    }

    /// The invalidation is under way in every table before any takes its first step.
    pub(super) fn drop_tagged(&self, table: &str, tag: &str) -> Vec<(Arc<Follower>, Steps)> {
        let begin = |recipient: Arc<dyn Recipient>| {
            let follower = recipient.follower();
            (follower.clone(), follower.drop_tagged(tag))
        };
        self.recipients_of(table).into_iter().map(begin).collect()
    }

    pub(super) fn drop_tagged_soon(&self, table: &str, tag: &str) {
        for (follower, steps) in self.drop_tagged(table, tag) {
            follower.run_soon(steps);
        }
    }

    /// An empty name stands for every table.
    fn recipients_of(&self, table: &str) -> Vec<Arc<dyn Recipient>> {
        let recipients = self.recipients.lock();
        if table.is_empty() {
            return recipients.values().flatten().filter_map(Weak::upgrade).collect();
        }
        recipients.get(table).into_iter().flatten().filter_map(Weak::upgrade).collect()
    }
}
