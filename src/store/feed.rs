//! Takes notices and proofs from a store to this process's tables.

use std::collections::{BTreeSet, HashMap};
use std::iter::from_fn;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use tokio::sync::watch;

use super::contract::{Notice, Subject, Token, new_token};
use crate::engine::{Measured, invalidate_together};
use crate::remote::{Follower, Proof};
use crate::sync::Mutex;

/// A table that hears the feed.
pub(crate) trait Recipient: Send + Sync {
    fn follower(&self) -> &Arc<Follower>;

    /// Whether a notice with this token is of a write that the table has accounted for.
    fn is_own(&self, origin: Token) -> bool;

    fn is_tagged(&self) -> bool;

    fn drop_encoded_key(&self, key: &[u8]);
}

pub(super) struct Feed {
    /// A tag's notice that carries this is of an invalidation that the tables here have had.
    pub(super) origin: Token,
    /// Held while tables are told of it, so that they hear changes in order.
    proof: Mutex<Proof>,
    /// By their tables' names.
    recipients: Mutex<HashMap<String, Vec<Weak<dyn Recipient>>>>,
    /// The notices of tags whose copies are still being removed, numbered in the order of arrival.
    unfinished_tags: watch::Sender<BTreeSet<u64>>,
    tags_heard: AtomicU64,
}

impl Default for Feed {
    fn default() -> Self {
        Self {
            origin: new_token(),
            proof: Mutex::new(Proof::Lost),
            recipients: Mutex::default(),
            unfinished_tags: watch::Sender::default(),
            tags_heard: AtomicU64::new(0),
        }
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
            match key {
                _ if recipient.is_own(origin) => {}
                Some(key) => recipient.drop_encoded_key(key),
                None => recipient.follower().drop_all(),
            }
        }
    }

    /// This node's copies of a table.
    pub(super) fn copies_of(&self, table: &str) -> Vec<Arc<dyn Measured>> {
        self.recipients_of(table).iter().filter_map(|it| it.follower().table()).collect()
    }

    pub(super) fn drop_tagged_soon(&self, table: &str, tag: &str) {
        let Some(recipient) = self.recipients_of(table).pop() else { return };
        let number = self.tags_heard.fetch_add(1, SeqCst);
        self.unfinished_tags.send_modify(|all| _ = all.insert(number));
        let finished = scopeguard::guard(self.unfinished_tags.clone(), move |unfinished| {
            unfinished.send_modify(|all| _ = all.remove(&number));
        });
        let mut steps = invalidate_together(self.copies_of(table), tag);
        recipient.follower().run_soon(Box::new(from_fn(move || {
            let _finished = &finished;
            steps.next()
        })));
    }

    /// Does the work of any tag's notice that may have been missed.
    pub(super) fn drop_all_with_tags(&self) {
        for recipient in self.recipients_of("").iter().filter(|it| it.is_tagged()) {
            recipient.follower().drop_all();
        }
    }

    /// Waits until the notices that have been delivered have taken effect.
    pub(super) async fn settled(&self) {
        let heard = self.tags_heard.load(SeqCst);
        let has_settled = |all: &BTreeSet<u64>| all.first().is_none_or(|first| *first >= heard);
        _ = self.unfinished_tags.subscribe().wait_for(has_settled).await;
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
