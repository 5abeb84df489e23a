//! Takes notices and proofs from a store to this process's tables.

use std::collections::{BTreeSet, HashMap};
use std::iter::{from_fn, once};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use tokio::sync::watch;

use super::announcement::{self, LinkId, Series};
use super::contract::{Notice, Subject, Token, new_token};
use crate::engine::{LinkScope, Measured, invalidate_together};
use crate::pace::Steps;
use crate::remote::{Follower, Proof};
use crate::stats::Counter;
use crate::sync::Mutex;

/// A table that hears the feed.
pub(crate) trait Recipient: Send + Sync {
    fn follower(&self) -> &Follower;

    /// Whether a notice with this token is of a write that the table has accounted for.
    fn is_own(&self, origin: Token) -> bool;

    fn is_tagged(&self) -> bool;

    fn drop_encoded_key(&self, key: &[u8]);
}

type Recipients = Vec<Arc<dyn Recipient>>;

/// Recipients by name.
#[derive(Default)]
struct Roster(Mutex<HashMap<String, Vec<Weak<dyn Recipient>>>>);

impl Roster {
    fn add(&self, name: &str, recipient: &Arc<dyn Recipient>) {
        let mut recipients = self.0.lock();
        // Pruning only when the map would grow keeps the cost constant on average.
        if recipients.len() == recipients.capacity() {
            recipients.retain(|_, named| named.iter().any(|known| known.strong_count() > 0));
        }
        let named = recipients.entry(name.into()).or_default();
        named.retain(|known| known.strong_count() > 0);
        named.push(Arc::downgrade(recipient));
    }

    fn named(&self, name: &str) -> Recipients {
        self.0.lock().get(name).into_iter().flatten().filter_map(Weak::upgrade).collect()
    }

    fn all(&self) -> Recipients {
        self.0.lock().values().flatten().filter_map(Weak::upgrade).collect()
    }
}

pub(super) struct Feed {
    /// A tag's notice that carries this is of an invalidation that the tables here have had.
    pub(super) origin: Token,
    /// Held while tables are told of it, so that they hear changes in order.
    proof: Mutex<Proof>,
    shared: Roster,
    linked: Roster,
    /// The notices of tags whose copies are still being removed, numbered in the order of arrival.
    unfinished_tags: watch::Sender<BTreeSet<u64>>,
    tags_heard: AtomicU64,
}

impl Default for Feed {
    fn default() -> Self {
        Self {
            origin: new_token(),
            proof: Mutex::new(Proof::Lost),
            shared: Roster::default(),
            linked: Roster::default(),
            unfinished_tags: watch::Sender::default(),
            tags_heard: AtomicU64::new(0),
        }
    }
}

impl Feed {
    pub(super) fn register_shared(&self, table: &str, recipient: &Arc<dyn Recipient>) {
        self.register(&self.shared, table, recipient);
    }

    pub(super) fn register_linked(&self, name: &str, recipient: &Arc<dyn Recipient>) {
        self.register(&self.linked, name, recipient);
    }

    /// It listens before it is trusted.
    fn register(&self, roster: &Roster, name: &str, recipient: &Arc<dyn Recipient>) {
        let proof = self.proof.lock();
        roster.add(name, recipient);
        Follower::set_proof([recipient.follower()], *proof);
    }

    pub(super) fn set_proof(&self, new: Proof) {
        let mut proof = self.proof.lock();
        *proof = new;
        Follower::set_proof(followers(&self.recipients_of("")), new);
    }

    /// The steps that it gives must be run before the next notice is delivered.
    #[must_use]
    pub(super) fn deliver(&self, bytes: &[u8]) -> Option<Steps> {
        let Notice { table, origin, subject } = Notice::decode(bytes);
        let others = || {
            let mut recipients = self.recipients_of(table);
            recipients.retain(|recipient| !recipient.is_own(origin));
            recipients
        };
        match subject {
            Subject::Key(key) => others().iter().for_each(|it| it.drop_encoded_key(key)),
            Subject::Tag(_) if origin == self.origin => {}
            Subject::Tag(tag) => {
                if table.is_empty() {
                    self.linked.all().iter().filter(|it| it.is_tagged()).for_each(count_heard);
                }
                self.drop_tagged_soon(table, tag);
            }
            Subject::WholeTable => Follower::drop_all(followers(&others())),
            Subject::Links(body) => match announcement::decode(body) {
                Some(all) => return Some(self.steps_for_links(all)),
                None => Follower::drop_all(followers(&self.linked.all())),
            },
        }
        None
    }

    /// Each invalidation ends before the next begins, since values may be made from each other.
    fn steps_for_links(&self, all: Vec<Series>) -> Steps {
        let others = |LinkId { name, origin }| {
            self.linked.named(&name).into_iter().filter(move |it| !it.is_own(origin))
        };
        let mut work = Vec::new();
        for Series { tables, scopes } in all {
            let recipients = Vec::from_iter(tables.into_iter().flat_map(others));
            work.push(scopes.into_iter().flat_map(move |scope| {
                apply_to_linked(&recipients, &scope).into_iter().flatten().chain(once(1))
            }));
        }
        Box::new(work.into_iter().flatten())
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
        let recipients = self.recipients_of("");
        Follower::drop_all(recipients.iter().filter(|it| it.is_tagged()).map(|it| it.follower()));
    }

    /// Waits until the notices that have been delivered have taken effect.
    pub(super) async fn settled(&self) {
        let heard = self.tags_heard.load(SeqCst);
        let has_settled = |all: &BTreeSet<u64>| all.first().is_none_or(|first| *first >= heard);
        _ = self.unfinished_tags.subscribe().wait_for(has_settled).await;
    }

    /// The shared tables of that name. An empty one stands for every table, linked ones too.
    fn recipients_of(&self, table: &str) -> Recipients {
        if table.is_empty() {
            return [self.shared.all(), self.linked.all()].concat();
        }
        self.shared.named(table)
    }
}

fn followers(recipients: &Recipients) -> impl Iterator<Item = &Follower> {
    recipients.iter().map(|recipient| recipient.follower())
}

fn count_heard(recipient: &Arc<dyn Recipient>) {
    if let Some(table) = recipient.follower().table() {
        table.counters().add(Counter::InvalidationsHeard, 1);
    }
}

/// Gives the steps that are left to do.
fn apply_to_linked(recipients: &Recipients, scope: &LinkScope) -> Option<Steps> {
    recipients.iter().for_each(count_heard);
    match scope {
        LinkScope::Key(key) => recipients.iter().for_each(|it| it.drop_encoded_key(key)),
        LinkScope::Tag(tag) if recipients.iter().all(|it| it.is_tagged()) => {
            let tables = followers(recipients).filter_map(Follower::table);
            return Some(invalidate_together(tables.collect(), tag));
        }
        // A version of the service that gives no tags cannot tell which entries are meant.
        LinkScope::Tag(_) | LinkScope::WholeTable => Follower::drop_all(followers(recipients)),
    }
    None
}
