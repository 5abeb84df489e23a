//! One table's share of the queue, the order of its changes, and its debts.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;

use super::debts::{Debts, REPAYMENTS};
use super::op::Op;
use crate::shared::store::request::{EncodedKey, Request, Space};
use crate::shared::store::response::Answer;
use crate::shared::store::tier::MAX_CALLS;

/// A table with this much in the queue is refused more.
const MAX_BYTES: usize = 512 << 20;

pub(super) struct Account {
    pub(super) space: Arc<Space>,
    pub(super) debts: Debts,
    calls: usize,
    bytes: usize,
    /// Each key that has a change in a lane or in flight, with the changes that wait behind it.
    changing: HashMap<EncodedKey, VecDeque<Op>, RandomState>,
}

impl Account {
    pub(super) fn new(space: &Arc<Space>) -> Self {
        let (debts, calls, bytes, changing) = Default::default();
        Self { space: space.clone(), debts, calls, bytes, changing }
    }

    pub(super) fn is_full(&self) -> bool {
        self.calls >= MAX_CALLS || self.bytes >= MAX_BYTES
    }

    pub(super) fn is_idle(&self) -> bool {
        self.calls == 0 && self.changing.is_empty() && self.debts.is_empty()
    }

    pub(super) fn is_changing(&self, key: &EncodedKey) -> bool {
        self.changing.contains_key(key)
    }

    pub(super) fn count(&mut self, op: &Op) {
        (self.calls, self.bytes) = (self.calls + op.calls(), self.bytes + op.bytes);
    }

    /// Takes an op that has ended off the account, and says whether it leaves a debt.
    pub(super) fn settle(&mut self, op: &Op, answer: &Answer) -> bool {
        (self.calls, self.bytes) = (self.calls - op.calls(), self.bytes - op.bytes);
        let Request { space, key, .. } = &op.request;
        match answer {
            Ok(response) if op.pays(response) => self.debts.pay(key, op.number),
            Err(error) if op.is_owed_after(error) => {
                self.debts.add(space, Some(key.clone()), op.number);
                return true;
            }
            _ => {}
        }
        false
    }

    /// Gives what is to go in a lane now. A change waits here for its key's earlier ones.
    pub(super) fn order(&mut self, op: Op) -> Option<Op> {
        if !op.is_change() {
            return Some(op);
        }
        match self.changing.entry(op.request.key.clone()) {
            Entry::Occupied(waiting) => {
                let waiting = waiting.into_mut();
                let unmerged = match waiting.back_mut() {
                    Some(last) => last.merge(op),
                    None => Some(op),
                };
                waiting.extend(unmerged);
                None
            }
            Entry::Vacant(waiting) => {
                waiting.insert(VecDeque::new());
                Some(self.repaying_first(op))
            }
        }
    }

    /// The key's change has ended.
    pub(super) fn next_change(&mut self, key: &EncodedKey) -> Option<Op> {
        let Some(next) = self.changing.get_mut(key)?.pop_front() else {
            self.changing.remove(key);
            return None;
        };
        Some(self.repaying_first(next))
    }

    /// A change that depends on the value must not find one that is owed a delete.
    fn repaying_first(&mut self, mut op: Op) -> Op {
        let Request { space, key, .. } = &op.request;
        let is_exposed = op.depends_on_the_value() && !op.follows_repayment;
        let Some(reach) = self.debts.covering(key).filter(|_| is_exposed) else { return op };
        let (delete, _) =
            Op::repayment(Request::repeated_delete(space, key.clone(), reach), op.number);
        self.count(&delete);
        op.follows_repayment = true;
        self.changing.entry(delete.request.key.clone()).or_default().push_front(op);
        delete
    }

    /// The least age of a value that a read, sent now, must not trust.
    pub(super) fn doubt(&self, read: &Op) -> Option<Duration> {
        read.request.action.as_read()?;
        let least_age = self.debts.covering(&read.request.key)?.least_age().unwrap_or_default();
        // Redis gives ages in whole milliseconds.
        Some(Duration::from_millis(least_age.as_millis() as u64))
    }

    /// A key with a change under way is left out, since that change may pay its debt.
    pub(super) fn repayments(&self) -> impl Iterator<Item = Request> {
        let owed = self.debts.of_keys().filter(|(key, _)| !self.is_changing(key)).take(REPAYMENTS);
        owed.map(|(key, reach)| Request::repeated_delete(&self.space, key.clone(), reach))
    }

    /// Takes out the waiting changes that are `due`.
    pub(super) fn remove(&mut self, due: &impl Fn(&Op) -> bool) -> Vec<Op> {
        self.changing.values_mut().flat_map(|waiting| Op::remove(waiting, due)).collect()
    }
}
