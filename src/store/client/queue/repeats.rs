//! How pending invalidations enter the queue's list, become requests, and leave it.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::calls::Queue;
use super::op::{Op, Receipt};
use super::pending::{Repeat, TargetKind, UnderWay};
use crate::store::codec::Envelope;
use crate::store::contract::{
    Delete, EntryId, Invalidation, NewValue, Reach, Target, Token, new_token,
};

impl Queue {
    pub(crate) fn add_pending(
        &mut self,
        invalidation: Invalidation,
        reach: Reach,
        undo: Option<Token>,
    ) {
        let number = self.next_number();
        self.add_repeat(invalidation, Repeat::new(number, reach, undo));
    }

    pub(super) fn add_repeat(&mut self, invalidation: Invalidation, repeat: Repeat) {
        let kind = self.pending.add(invalidation, repeat);
        self.wakeups.repeaters[kind as usize] = true;
    }

    /// For a value whose write was asked for at `since`, and has just ended unconfirmed.
    pub(super) fn undo(&mut self, entry: &EntryId, value: &NewValue, since: Instant) {
        let pending = self.pending.reaching(entry, Envelope::of(&value.bytes).digests);
        let reach = match pending.map(|repeat| repeat.reach) {
            // An invalidation came after the write, and failed while that was on its way. Its
            // repeat must not take the value for a later one.
            Some(Reach::WrittenBefore(failed)) if since <= failed => {
                Reach::WrittenBefore(Instant::now())
            }
            _ => Reach::Reloadable,
        };
        self.add_pending(entry.into(), reach, Some(value.stamp));
    }

    /// Something that `began` at that number has done its work.
    pub(crate) fn remove_pending(&mut self, invalidation: &Invalidation, began: u64) {
        if let Some(repeat) = self.pending.remove(invalidation, began) {
            for list in self.overtaking.values_mut() {
                list.add(invalidation.clone(), repeat);
            }
        }
    }

    /// A key with a change under way is left out, since that change may do the repeat's work.
    pub(crate) fn next_repeats(
        &mut self,
        kind: TargetKind,
        under_way: &UnderWay,
    ) -> Vec<(Invalidation, Repeat)> {
        self.pending.next_round(kind, under_way, |space, target| match target {
            Target::Key(key) => {
                !self.key_order.is_changing(&EntryId { space: space.clone(), key: key.clone() })
            }
            Target::Tag(..) | Target::WholeTable => true,
        })
    }

    /// They are chosen and lined up in one step, so that no caller's change comes between.
    pub(crate) fn submit_key_repeats(&mut self) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        let round = self.next_repeats(TargetKind::Key, &UnderWay::default());
        for (Invalidation { space, target }, repeat) in round {
            let Target::Key(key) = target else { continue };
            let (op, receipt) = self.key_repeat(EntryId { space, key }, repeat);
            receipts.push(receipt);
            if let Some(op) = self.key_order.enter(op) {
                self.line_up(op);
            }
        }
        receipts
    }

    pub(super) fn key_repeat(&mut self, entry: EntryId, repeat: Repeat) -> (Op, Receipt) {
        // A new token, so that this node too drops what it has read since.
        let notice = entry.notice(new_token());
        let delete = Delete { entry, reach: repeat.reach, undo: repeat.undo, notice };
        let (mut op, receipt) = self.new_op(delete.into(), repeat.number, Instant::now());
        op.is_repeat = true;
        (op, receipt)
    }

    pub(crate) fn has_pending_from_before(&self, number: u64) -> bool {
        self.pending.has_any_from_before(number)
    }

    /// The tables with an invalidation that never will be delivered, and perhaps those with one
    /// that is pending.
    pub(crate) fn undelivered(&self, with_pending: bool) -> BTreeSet<Arc<str>> {
        let pending = self.pending.tables().filter(|_| with_pending);
        pending.chain(self.pending.undelivered.iter().cloned()).collect()
    }

    /// For a store that sends no more. Gives the tables whose changes or invalidations were not all
    /// delivered, now or before. An empty name stands for every table.
    pub(crate) fn give_up(&mut self) -> BTreeSet<Arc<str>> {
        let unfinished = Vec::from_iter(self.pending.tables().chain(self.key_order.tables()));
        self.pending.undelivered.extend(unfinished);
        self.pending.undelivered.clone()
    }
}
