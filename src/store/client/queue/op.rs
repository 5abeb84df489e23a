//! A request in the queue, with those who wait for it.

use std::collections::VecDeque;
use std::iter::repeat_n;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::Error;
use crate::store::contract::{
    Add, Create, Delete, EntryId, Kind, NewValue, Reach, Request, Response, Set,
};

/// The caller's end of an `Op`. Dropping it tells the queue that the caller has left.
pub(crate) type Receipt = oneshot::Receiver<Result<Response, Error>>;

/// An answer on its way to a caller.
pub(crate) struct Delivery {
    to: oneshot::Sender<Result<Response, Error>>,
    result: Result<Response, Error>,
}

impl Delivery {
    pub(crate) fn send(self) {
        _ = self.to.send(self.result);
    }
}

/// How the queue treats a kind of request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Those of one key go one at a time, in order.
    Change,
    /// It finishes work that has been let in, so a full queue does not refuse it.
    Fill,
    /// It is not refused either, has a runner of its own, and goes on while the store closes.
    Urgent,
    /// It is a page of work for the server, and goes alone.
    Page,
    Plain,
}

impl Class {
    pub(super) fn of(kind: Kind) -> Self {
        match kind {
            Kind::Set
            | Kind::Add
            | Kind::Create
            | Kind::Swap
            | Kind::Increment
            | Kind::Expire
            | Kind::Delete => Self::Change,
            Kind::Fill => Self::Fill,
            Kind::Hold | Kind::Settle => Self::Urgent,
            Kind::Clear | Kind::List | Kind::Checkout => Self::Page,
            Kind::Read | Kind::Purge | Kind::Conclude | Kind::Announce => Self::Plain,
        }
    }
}

struct ReplyTo {
    sender: oneshot::Sender<Result<Response, Error>>,
    /// What this caller is told once the op has succeeded, if that is known already.
    foregone: Option<fn() -> Response>,
    /// If it is told `Ok`, it counts on the op's value, as its own or as one that replaced its own.
    needs_the_value: bool,
}

pub(super) struct Op {
    pub(super) request: Request,
    /// Its success does the work of its key's pending invalidation, if that is numbered no higher.
    pub(super) number: u64,
    pub(super) since: Instant,
    pub(super) is_repeat: bool,
    /// The repeat of its key's pending invalidation has gone ahead of it.
    pub(super) follows_repeat: bool,
    /// What it counts for in its table's `Admission`, with the ops that were merged into it.
    bytes: usize,
    callers: SmallVec<[ReplyTo; 1]>,
}

impl Op {
    pub(super) fn new(request: Request, number: u64, since: Instant) -> (Self, Receipt) {
        let (sender, receipt) = oneshot::channel();
        let mut caller = ReplyTo { sender, foregone: None, needs_the_value: true };
        if request.kind() == Kind::Set {
            caller.foregone = Some(|| Response::Set(()));
        }
        let bytes = request.bytes();
        request.space().admission.add(1, bytes);
        let callers = smallvec![caller];
        let op = Self {
            request,
            number,
            since,
            is_repeat: false,
            follows_repeat: false,
            bytes,
            callers,
        };
        (op, receipt)
    }

    pub(super) fn calls(&self) -> usize {
        self.callers.len()
    }

    /// `None` unless it is a change.
    pub(super) fn changed_entry(&self) -> Option<&EntryId> {
        self.request.entry().filter(|_| Class::of(self.request.kind()) == Class::Change)
    }

    /// For a change.
    pub(super) fn depends_on_the_value(&self) -> bool {
        !matches!(self.request.kind(), Kind::Set | Kind::Delete)
    }

    /// Its caller may have changed the row again by now, so it is better not sent.
    pub(super) fn is_abandoned_set(&self) -> bool {
        self.request.kind() == Kind::Set && self.callers.iter().all(|it| it.sender.is_closed())
    }

    /// For a caller's own set or delete.
    pub(super) fn reach_after_failure(&self) -> Option<Reach> {
        match self.request.kind() {
            Kind::Set => Some(Reach::Reloadable),
            Kind::Delete if !self.is_repeat => Some(Reach::WrittenBefore(Instant::now())),
            _ => None,
        }
    }

    /// For an op that was sent: a value that it may have stored, though no caller was told so. It
    /// may have landed after an invalidation which was meant to follow it.
    ///
    /// A swap needs no undo, since it loses to any invalidation that comes first.
    pub(super) fn unconfirmed_value(&self, result: &Result<Response, Error>) -> Option<&NewValue> {
        let (Request::Set(Set(put)) | Request::Add(Add(put)) | Request::Create(Create(put))) =
            &self.request
        else {
            return None;
        };
        let is_needed = |caller: &ReplyTo| caller.needs_the_value && !caller.sender.is_closed();
        let needs_undo = match result {
            Ok(response) => has_replaced_the_value(response) && !self.callers.iter().any(is_needed),
            Err(_) => true,
        };
        needs_undo.then_some(&put.value)
    }

    /// Whether the key has a value just after it, if that is certain.
    fn leaves_a_value(&self) -> Option<bool> {
        match &self.request {
            Request::Set(Set(put)) => Some(!put.value.expiry.is_over()),
            Request::Add(Add(put)) if !put.value.expiry.is_over() => Some(true),
            Request::Delete(Delete { reach: Reach::All, .. }) => Some(false),
            _ => None,
        }
    }

    /// Makes one request do for this change and the `next` to its key, or gives that back. So
    /// many writers of one key need few round trips. Both are callers' own changes, not repeats.
    pub(super) fn merge(&mut self, mut next: Self) -> Option<Self> {
        // Two handles of one table count their calls apart.
        if !Arc::ptr_eq(self.request.space(), next.request.space()) {
            return Some(next);
        }
        let is_foregone = || self.callers.iter().all(|caller| caller.foregone.is_some());
        let (replaces, foregone): (_, Option<fn() -> _>) =
            match (next.request.kind(), self.leaves_a_value()) {
                // The next would change nothing.
                (Kind::Add, Some(true)) => (false, Some(|| Response::Add(false))),
                (Kind::Delete, Some(false)) => (false, Some(|| Response::Delete(false))),
                (Kind::Expire, Some(false)) => (false, Some(|| Response::Expire(false))),
                // The next would leave no trace of this one.
                (Kind::Expire, _) if self.request.kind() == Kind::Expire => (true, None),
                (Kind::Set, _) if is_foregone() => (true, Some(|| Response::Set(()))),
                (Kind::Delete, Some(true)) if is_foregone() => {
                    (true, Some(|| Response::Delete(true)))
                }
                _ => return Some(next),
            };
        let is_delete = next.request.kind() == Kind::Delete;
        if is_delete {
            for earlier in &mut self.callers {
                earlier.needs_the_value = false;
            }
        }
        let needs_the_value = replaces && !is_delete;
        for ReplyTo { sender, .. } in next.callers.drain(..) {
            self.callers.push(ReplyTo { sender, foregone, needs_the_value });
        }
        self.number = next.number;
        self.since = next.since;
        self.bytes += next.bytes;
        if replaces {
            self.request = next.request;
        }
        None
    }

    pub(super) fn end(self, result: Result<Response, Error>) -> impl Iterator<Item = Delivery> {
        self.request.space().admission.remove(self.calls(), self.bytes);
        repeat_n(result, self.calls()).zip(self.callers).map(|(result, caller)| Delivery {
            to: caller.sender,
            result: result.map(|response| caller.foregone.map_or(response, |it| it())),
        })
    }

    /// Takes out those that are `due`.
    pub(super) fn remove(ops: &mut VecDeque<Self>, due: &impl Fn(&Self) -> bool) -> VecDeque<Self> {
        let mut removed = VecDeque::new();
        if ops.iter().any(due) {
            (removed, *ops) = ops.drain(..).partition(due);
        }
        removed
    }
}

/// Whether a change has left nothing of its key's old value and lease that an invalidation which
/// was pending when it began would remove.
pub(super) fn has_replaced_the_value(response: &Response) -> bool {
    matches!(
        response,
        Response::Set(())
            | Response::Delete(_)
            | Response::Add(true)
            | Response::Create(true)
            | Response::Swap(true)
    )
}
