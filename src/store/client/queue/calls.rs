//! The way of a call through the queue.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::batch_queue::RoundTrip;
use super::key_order::KeyOrder;
use super::op::{Class, Delivery, Op, Receipt, has_replaced_the_value};
use super::pending::{Pending, Repeat, TargetKind};
use super::schedule::Schedule;
use crate::Error;
use crate::store::codec::Envelope;
use crate::store::contract::{
    Doubted, Kind, Lookup, Priority, Reply, Request, Response, Trouble, Width, overloaded,
    unanswered,
};

/// A call that has waited this long is refused.
pub(crate) const TIMEOUTS_PER_WAIT: u32 = 5;

/// A call whose keys are migrating is sent again until it is this old.
const TIMEOUTS_PER_MIGRATION: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    User,
    /// The store's own calls go on while it closes, and however full the queue is.
    Store,
}

/// Who is to be woken once the queue is unlocked.
#[derive(Default)]
pub(crate) struct Wakeups {
    pub(crate) deliveries: Vec<Delivery>,
    pub(crate) runners: [Option<Priority>; 2],
    /// For each `TargetKind`.
    pub(crate) repeaters: [bool; 3],
}

/// What is left to do of a round trip.
pub(crate) struct Finished {
    pub(crate) deliveries: Vec<Delivery>,
    pub(crate) in_doubt: Vec<InDoubt>,
    pub(crate) postponed: Vec<Postponed>,
}

/// A call that has done nothing, and is to be sent again in a moment.
pub(crate) struct Postponed(Op);

/// A write that has failed here, and that may still reach the server before its deadline.
pub(crate) struct InDoubt(Op, Error);

pub(crate) struct Queue {
    timeout: Duration,
    schedule: Schedule,
    pub(super) key_order: KeyOrder,
    pub(super) pending: Pending,
    /// For each round trip of reads in flight, the invalidations that have stopped being pending
    /// since it left. The server may have answered it before it had them.
    pub(super) overtaking: HashMap<u64, Pending>,
    /// Those that have entered and not ended.
    calls: usize,
    /// Numbers put calls and pending invalidations in the order of their making.
    last_number: u64,
    last_answered: Option<Instant>,
    last_shed: Instant,
    pub(super) wakeups: Wakeups,
}

impl Queue {
    pub(crate) fn new(timeout: Duration, width: Width) -> Self {
        Self {
            timeout,
            schedule: Schedule::new(timeout, width),
            key_order: KeyOrder::default(),
            pending: Pending::default(),
            overtaking: HashMap::new(),
            calls: 0,
            last_number: 0,
            last_answered: None,
            last_shed: Instant::now(),
            wakeups: Wakeups::default(),
        }
    }

    pub(crate) fn take_wakeups(&mut self) -> Wakeups {
        std::mem::take(&mut self.wakeups)
    }

    pub(crate) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn new_op(&mut self, request: Request, number: u64, now: Instant) -> (Op, Receipt) {
        self.calls += 1;
        Op::new(request, number, now)
    }

    /// The requests are of one kind and for one table. They enter or are refused together.
    pub(crate) fn submit(
        &mut self,
        requests: Vec<Request>,
        caller: Caller,
        refusal: impl FnOnce(Caller) -> Option<Error>,
    ) -> Vec<Receipt> {
        let Some(first) = requests.first() else { return Vec::new() };
        let class = Class::of(first.kind());
        let caller = if class == Class::Urgent { Caller::Store } else { caller };
        let mut refusal = refusal(caller);
        if refusal.is_none() && caller == Caller::User && class != Class::Fill {
            refusal = first.space().admission.check_step().err();
        }
        let now = Instant::now();
        let mut receipts = Vec::with_capacity(requests.len());
        for request in requests {
            let number = self.next_number();
            let (op, receipt) = self.new_op(request, number, now);
            receipts.push(receipt);
            if let Some(refusal) = &refusal {
                self.end(op, Err(refusal.clone()));
            } else if let Some(op) = self.key_order.enter(op) {
                self.line_up_behind_repeat(op);
            }
        }
        receipts
    }

    /// A change that depends on its key's value must not find one that is still to be removed. And
    /// no change may hide a value that is still to be undone. So the repeat goes first.
    fn line_up_behind_repeat(&mut self, mut op: Op) {
        if !self.pending.is_empty()
            && !op.follows_repeat
            && let Some(entry) = op.changed_entry().cloned()
            && let Some(repeat) = self.pending.reaching(&entry, &[])
            && (op.depends_on_the_value() || repeat.undo.is_some())
        {
            op.follows_repeat = true;
            self.key_order.put_back(&entry, op);
            (op, _) = self.key_repeat(entry, repeat);
        }
        self.line_up(op);
    }

    pub(super) fn line_up(&mut self, op: Op) {
        let priority = self.schedule.push(op);
        self.wakeups.runners[priority as usize] = Some(priority);
    }

    pub(crate) fn has_work(&self, priority: Priority) -> bool {
        self.schedule.has_work(priority)
    }

    pub(crate) fn take(&mut self, priority: Priority) -> Option<RoundTrip> {
        let now = Instant::now();
        if now - self.last_shed >= self.timeout / 4 {
            let limit = self.timeout * TIMEOUTS_PER_WAIT;
            let error = overloaded(&format!("the call could not start within {limit:?}"));
            self.shed(|op| now - op.since >= limit, &error);
            self.last_shed = now;
        }
        let number = self.next_number();
        let mut round_trip = self.schedule.take(priority, now, number)?;
        for op in Vec::from_iter(round_trip.ops.extract_if(.., |op| op.is_abandoned_set())) {
            self.end_lined_up(op, Err(unanswered()));
        }
        if round_trip.ops.is_empty() {
            self.schedule.finish(&round_trip, now);
            return None;
        }
        if round_trip.kind == Kind::Read {
            self.overtaking.insert(number, Pending::default());
        }
        if self.has_work(priority) {
            self.wakeups.runners[priority as usize] = Some(priority);
        }
        Some(round_trip)
    }

    pub(crate) fn finish(
        &mut self,
        round_trip: RoundTrip,
        replies: Vec<Reply<Response>>,
        deadline: Instant,
    ) -> Finished {
        let now = Instant::now();
        self.schedule.finish(&round_trip, now);
        let RoundTrip { kind, ops, taken, number, .. } = round_trip;
        let overtaking = self.overtaking.remove(&number).unwrap_or_default();
        let is_write =
            Class::of(kind) == Class::Change || matches!(kind, Kind::Clear | Kind::Purge);
        let mut replies = replies.into_iter();
        let mut in_doubt = Vec::new();
        let mut postponed = Vec::new();
        for op in ops {
            match replies.next() {
                Some(Ok(response)) => {
                    self.last_answered = Some(now);
                    let response = self.doubt(&op, response, taken, &overtaking);
                    self.end_sent(op, Ok(response));
                }
                Some(Err(fault)) if is_write && fault.trouble.is_unanswered() && now < deadline => {
                    in_doubt.push(InDoubt(op, fault.error));
                }
                Some(Err(fault))
                    if fault.trouble == Trouble::Migrating
                        && now - op.since < self.timeout * TIMEOUTS_PER_MIGRATION =>
                {
                    postponed.push(Postponed(op));
                }
                Some(Err(fault)) => self.end_sent(op, Err(fault.error)),
                None => self.end_sent(op, Err(unanswered())),
            }
        }
        Finished { deliveries: std::mem::take(&mut self.wakeups.deliveries), in_doubt, postponed }
    }

    /// Each has kept its place ahead of its key's later changes.
    pub(crate) fn resume(&mut self, calls: Vec<Postponed>, refusal: Option<Error>) {
        for Postponed(op) in calls {
            match &refusal {
                Some(refusal) => self.end_sent(op, Err(refusal.clone())),
                None => self.line_up(op),
            }
        }
    }

    /// Hides a value that a read has found, if a repeat will remove it or has just done so.
    fn doubt(&self, op: &Op, response: Response, sent: Instant, overtaking: &Pending) -> Response {
        if let Response::Read(Lookup::Value(stored)) = &response
            && let Some(entry) = op.request.entry()
            && [&self.pending, overtaking]
                .iter()
                .any(|list| !list.is_empty() && list.will_remove(entry, stored, sent))
        {
            let is_reloadable = Envelope::of(&stored.bytes).is_reloadable;
            return Response::Read(Lookup::Doubted(Doubted { stamp: stored.stamp, is_reloadable }));
        }
        response
    }

    /// Their deadline has passed.
    pub(crate) fn end_in_doubt(&mut self, writes: Vec<InDoubt>) {
        for InDoubt(op, error) in writes {
            self.end_sent(op, Err(error));
        }
    }

    fn end_sent(&mut self, op: Op, result: Result<Response, Error>) {
        if let Some(entry) = op.changed_entry() {
            if !self.pending.is_empty() && result.as_ref().is_ok_and(has_replaced_the_value) {
                self.remove_pending(&entry.into(), op.number);
            }
            if let Some(value) = op.unconfirmed_value(&result) {
                self.undo(entry, value, op.since);
            }
        }
        self.end_lined_up(op, result);
    }

    /// It lets its key's next change go.
    fn end_lined_up(&mut self, op: Op, result: Result<Response, Error>) {
        let Some(entry) = op.changed_entry() else { return self.end(op, result) };
        let mut next = self.key_order.next(entry);
        let mut dependent = None;
        if let Err(error) = &result
            && let Some(change) = next.take_if(|next| next.follows_repeat)
        {
            // What has failed was the repeat that this change needs.
            dependent = Some((change, error.clone()));
            next = self.key_order.next(entry);
        }
        self.end(op, result);
        if let Some((change, error)) = dependent {
            self.end(change, Err(error));
        }
        if let Some(next) = next {
            return self.line_up_behind_repeat(next);
        }
        // A round of repeats passes over a key while it changes.
        self.wakeups.repeaters[TargetKind::Key as usize] |= !self.pending.is_empty();
    }

    fn end(&mut self, op: Op, result: Result<Response, Error>) {
        // Its caller does this too, but may not run before the key's next change, or a close.
        if result.is_err()
            && let Some(reach) = op.reach_after_failure()
            && let Some(entry) = op.changed_entry()
        {
            self.add_repeat(entry.into(), Repeat::new(op.number, reach, None));
        }
        self.calls -= op.calls();
        self.wakeups.deliveries.extend(op.end(result));
    }

    /// Fails the waiting calls that are `due`.
    fn shed(&mut self, due: impl Fn(&Op) -> bool, error: &Error) {
        for op in self.key_order.remove(&due) {
            self.end(op, Err(error.clone()));
        }
        for op in self.schedule.remove(&due) {
            self.end_lined_up(op, Err(error.clone()));
        }
    }

    pub(crate) fn fail_all(&mut self, error: &Error) {
        self.shed(|_| true, error);
    }

    /// It has no calls, and nothing is pending.
    pub(crate) fn is_idle(&self) -> bool {
        self.calls == 0 && self.pending.is_empty()
    }

    pub(crate) fn calls(&self) -> usize {
        self.calls
    }

    pub(crate) fn was_answered_since(&self, moment: Instant) -> bool {
        self.last_answered >= Some(moment)
    }

    /// A round trip is under way, or one was answered within the timeout.
    pub(crate) fn is_moving(&self) -> bool {
        self.schedule.has_any_in_flight()
            || self.last_answered.is_some_and(|answered| answered.elapsed() < self.timeout)
    }
}
