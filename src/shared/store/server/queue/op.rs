//! A request in the queue, with those who wait for it.

use std::collections::VecDeque;
use std::iter::repeat_n;
use std::sync::Arc;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Delivery;
use crate::shared::store::request::{Action, EncodedKey, Reach, Request, Space};
use crate::shared::store::response::{Answer, Response};
use crate::{Error, ErrorKind};

/// The caller's end of an `Op`.
pub(crate) struct Ticket {
    pub(crate) answer: oneshot::Receiver<Answer>,
    /// What is owed if the caller leaves, and the op's number.
    pub(super) debt: Option<(Arc<Space>, EncodedKey, u64)>,
}

/// When a failure leaves a delete of the key owed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owes {
    Never,
    UnlessOverloaded,
    Always,
}

struct Waiter {
    reply: oneshot::Sender<Answer>,
    /// Whether its own request is `Done` once the op has succeeded, if that is known already.
    is_done: Option<bool>,
}

pub(super) struct Op {
    pub(super) request: Request,
    pub(super) number: u64,
    pub(super) since: Instant,
    /// What it counts for in its account, with the ops that were merged into it.
    pub(super) bytes: usize,
    /// A read takes a value that is at least this old for one that is owed a delete.
    pub(super) doubt: Option<Duration>,
    /// A delete for its key's debt has gone ahead of it.
    pub(super) follows_repayment: bool,
    owes: Owes,
    waiters: SmallVec<[Waiter; 1]>,
}

impl Op {
    pub(super) fn new(request: Request, number: u64, since: Instant) -> (Self, Ticket) {
        let owes = match request.action {
            Action::Delete(_) => Owes::Always,
            Action::Set(_) if request.space.has_loader => Owes::UnlessOverloaded,
            _ => Owes::Never,
        };
        let (reply, answer) = oneshot::channel();
        let is_done = matches!(request.action, Action::Set(_)).then_some(true);
        let (bytes, waiters) = (request.bytes(), smallvec![Waiter { reply, is_done }]);
        let debt =
            (owes > Owes::Never).then(|| (request.space.clone(), request.key.clone(), number));
        let (doubt, follows_repayment) = (None, false);
        let op = Self { request, number, since, bytes, doubt, follows_repayment, owes, waiters };
        (op, Ticket { answer, debt })
    }

    /// If it fails, the debt that it was for simply stays.
    pub(super) fn repayment(request: Request, number: u64) -> (Self, Ticket) {
        let (op, ticket) = Self::new(request, number, Instant::now());
        (Self { owes: Owes::Never, ..op }, Ticket { debt: None, ..ticket })
    }

    pub(super) fn calls(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn is_change(&self) -> bool {
        self.depends_on_the_value()
            || matches!(self.request.action, Action::Set(_) | Action::Delete(_))
    }

    pub(super) fn depends_on_the_value(&self) -> bool {
        use Action::*;
        matches!(self.request.action, Add(_) | Swap(_) | Increment(_) | Expire(_))
    }

    pub(super) fn is_owed_after(&self, error: &Error) -> bool {
        let is_overloaded = error.kind() == ErrorKind::Overloaded;
        self.owes == Owes::Always || self.owes == Owes::UnlessOverloaded && !is_overloaded
    }

    /// Whether it has removed whatever a debt on its key was for.
    pub(super) fn pays(&self, response: &Response) -> bool {
        match self.request.action {
            Action::Set(_) | Action::Delete(_) => true,
            Action::Add(_) | Action::Swap(_) => response.is_done(),
            _ => false,
        }
    }

    /// Whether the key has a value just after it, if that is certain.
    fn leaves_a_value(&self) -> Option<bool> {
        match &self.request.action {
            Action::Set(value) => Some(!value.expiry.is_over()),
            Action::Add(value) if !value.expiry.is_over() => Some(true),
            Action::Delete(Reach::Any) => Some(false),
            _ => None,
        }
    }

    /// Makes one request do for this change and the `next` to its key, or gives that back. So
    /// many writers of one key need few round trips.
    pub(super) fn merge(&mut self, mut next: Self) -> Option<Self> {
        let has_value = self.leaves_a_value();
        let is_answered = || self.waiters.iter().all(|waiter| waiter.is_done.is_some());
        let (replaces, is_done) = match (&self.request.action, &next.request.action, has_value) {
            (_, Action::Add(_), Some(true))
            | (_, Action::Delete(_) | Action::Expire(_), Some(false)) => (false, Some(false)),
            (Action::Expire(_), Action::Expire(_), _) => (true, None),
            (_, Action::Set(_), _) if is_answered() => (true, Some(true)),
            (_, Action::Delete(Reach::Any), Some(true)) if is_answered() => (true, Some(true)),
            _ => return Some(next),
        };
        next.waiters.iter_mut().for_each(|waiter| waiter.is_done = is_done);
        self.waiters.append(&mut next.waiters);
        (self.number, self.since) = (next.number, next.since);
        (self.bytes, self.owes) = (self.bytes + next.bytes, self.owes.max(next.owes));
        if replaces {
            self.request = next.request;
        }
        None
    }

    pub(super) fn answers(self, answer: Answer) -> impl Iterator<Item = Delivery> {
        repeat_n(answer, self.calls()).zip(self.waiters).map(
            |(answer, Waiter { reply, is_done })| {
                (reply, answer.map(|response| is_done.map_or(response, Response::Done)))
            },
        )
    }

    pub(super) fn remove(ops: &mut VecDeque<Self>, due: &impl Fn(&Self) -> bool) -> VecDeque<Self> {
        let mut removed = VecDeque::new();
        if ops.iter().any(due) {
            (removed, *ops) = ops.drain(..).partition(due);
        }
        removed
    }
}
