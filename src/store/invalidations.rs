//! The invalidations that take several steps: those of a table, and of a tag.
//!
//! A stored value carries a digest of each of its tags. The store has an index from a digest to
//! entries, and a log like that of a local table. An invalidation takes three steps:
//!
//! 1. It puts the digest under way, and deletes the indexed entries page by page.
//! 2. It invalidates the tag among its own node's copies.
//! 3. It *concludes*: it sends a notice, on which each other node does the same, and logs the
//!    digest.
//!
//! A lease comes with the log's latest number. A fill is refused if one of its digests is under way
//! or was logged after that, or if the log can no longer tell. A digest stays under way for eight
//! timeouts after a page, in case its node dies. If a full server has evicted the log meanwhile,
//! the invalidation starts again.
//!
//! That leaves one race:
//!
//! 1. An invalidation concludes. Its notice is on its way to another node.
//! 2. That node takes a lease for a page, with the new number.
//! 3. The page's loader reads that node's old copy of a row.
//!
//! So a node whose lease has a number that it has not seen before *catches up* before it loads: it
//! waits for a heartbeat, which arrives after every earlier notice. If none comes, it drops the
//! copies of all its tables that have tags. A `Cache` with several shared tables logs its
//! invalidation as one for all tables, and sends every notice before it concludes.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use scopeguard::{ScopeGuard, guard};
use tokio::time::Instant;

use super::contract::{
    Announce, Conclude, Invalidation, Logged, Reach, Space, Target, Token, new_token,
};
use super::handle::{EndsAtClose, Store};
use super::tier;
use crate::engine::invalidate_together;
use crate::pace::run_in_slices;
use crate::tags::MAX_TAG_BYTES;
use crate::{Error, ErrorKind};

/// How often a tag's invalidation is tried, while a full server keeps evicting its log.
const ATTEMPTS: usize = 5;

struct Unfinished {
    store: Store,
    invalidation: Invalidation,
}

impl Unfinished {
    fn new(store: &Store, space: Arc<Space>, target: Target) -> Arc<Self> {
        let invalidation = Invalidation { space, target };
        let unfinished = Arc::new(Self { store: store.clone(), invalidation });
        // A close refuses its next step, and must not wait for its caller to notice.
        store.end_at_close(&unfinished);
        unfinished
    }

    fn space(&self) -> Arc<Space> {
        self.invalidation.space.clone()
    }

    /// This node's tables ignore a tag's notice, since the call itself removes their copies.
    fn tags_notice(&self) -> Vec<u8> {
        self.invalidation.notice(self.store.tier.feed().origin)
    }
}

impl EndsAtClose for Unfinished {
    fn end(&self) {
        let reach = Reach::WrittenBefore(Instant::now());
        self.store.invalidate_later(self.invalidation.clone(), reach);
    }
}

impl Store {
    /// Deletes every entry that has this tag, in every shared or linked table under this store's
    /// prefix, whether or not this process has built it. No table keeps a loaded value with the tag
    /// that was made from an entry which this call removes from another. The rules of
    /// [`SharedTable::invalidate_tag`](crate::SharedTable::invalidate_tag) apply.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// let builder = ebbcache::Table::<u32, String>::builder().name("carts");
    /// let carts = builder.tags_by(|_, owner| [owner.clone()]).build_shared(&store).await?;
    /// carts.set(1, "acme".into()).await?;
    /// store.invalidate_tag("acme").await?;
    /// assert_eq!(carts.get(&1).await?, None);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), Error> {
        let path = format!("{}:", self.prefix).into();
        let every_table = Space { path, is_tagged: true, ..Space::default() };
        invalidate_tag_in(vec![(self.clone(), every_table.into())], tag).await
    }

    /// Unless it succeeds, it is repeated. Its notice carries `origin`.
    pub(crate) async fn clear(&self, space: Arc<Space>, origin: Token) -> Result<(), Error> {
        let call = guard(Unfinished::new(self, space, Target::WholeTable), |call| call.end());
        let notice = call.invalidation.notice(origin);
        tier::invalidate(&*self.tier, call.invalidation.clone(), Reach::All, notice).await?;
        ScopeGuard::into_inner(call);
        Ok(())
    }
}

/// One invalidation of a tag in all these tables. Unless it succeeds, it is repeated, even if the
/// future is never polled. This module's header has the reasons for the order of its steps.
pub(crate) fn invalidate_tag_in(
    mut tables: Vec<(Store, Arc<Space>)>,
    tag: &str,
) -> impl Future<Output = Result<(), Error>> + Send {
    // No stored value has such a tag, so nothing is left to repeat.
    let is_too_large = tag.len() > MAX_TAG_BYTES;
    tables.retain(|_| !is_too_large);
    let begin = |(store, space): (Store, _)| {
        Unfinished::new(&store, space, Target::Tag(store.digest(tag), tag.into()))
    };
    // The copies go last, so that the next read already doubts what the store holds.
    let calls = guard(Vec::from_iter(tables.into_iter().map(begin)), move |calls| {
        calls.iter().for_each(|call| call.end());
        for call in calls {
            call.store.tier.feed().drop_tagged_soon(&call.space().table, tag);
        }
    });
    async move {
        if is_too_large {
            return Err(Error::new(ErrorKind::TooLarge, "the tag is over the limit of 1 KiB"));
        }
        let mut outcome = Ok(false);
        for _ in 0..ATTEMPTS {
            if matches!(outcome, Ok(false)) {
                outcome = attempt(&calls, tag).await;
            }
        }
        if matches!(outcome, Ok(true)) {
            ScopeGuard::into_inner(calls);
            return Ok(());
        }
        // A caller that is told of the failure has no old copy either.
        let stores = Vec::from_iter(calls.iter().map(|call| call.store.clone()));
        drop(calls);
        for store in stores {
            store.tier.feed().settled().await;
        }
        outcome.and(Err(tier::log_was_lost()))
    }
}

/// Says whether the tag was under way in every table from start to end.
async fn attempt(calls: &[Arc<Unfinished>], tag: &str) -> Result<bool, Error> {
    let owner = new_token();
    let logged = |call: &Arc<Unfinished>| {
        let table = if calls.len() > 1 { Arc::default() } else { call.space().table.clone() };
        Logged { digest: call.store.digest(tag), table, owner }
    };
    let logged = Vec::from_iter(calls.iter().map(logged));

    // 1. The stored values go. A store that fails holds up no other's.
    let mut purges = Vec::new();
    for (call, logged) in calls.iter().zip(&logged) {
        purges.push(tier::purge(&*call.store.tier, &call.invalidation.space, logged, Reach::All));
    }
    for purged in join_all(purges).await {
        purged?;
    }

    // 2. This node's copies go, now that none can come back from the store.
    let copies = |call: &Arc<Unfinished>| call.store.tier.feed().copies_of(&call.space().table);
    let steps = invalidate_together(calls.iter().flat_map(copies).collect(), tag);
    run_in_slices(steps).await;

    // 3. Other nodes are told of every table before any table may be filled again.
    if calls.len() > 1 {
        let mut announcements = Vec::new();
        for call in calls {
            let announce = Announce { space: call.space(), notice: call.tags_notice() };
            announcements.push(call.store.call_one(announce));
        }
        try_join_all(announcements).await?;
    }
    let mut conclusions = Vec::new();
    for (call, logged) in calls.iter().zip(logged) {
        let conclude = Conclude { space: call.space(), logged, notice: call.tags_notice() };
        conclusions.push(call.store.call_one(conclude));
    }
    Ok(!try_join_all(conclusions).await?.contains(&false))
}
