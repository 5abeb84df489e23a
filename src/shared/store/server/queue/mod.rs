//! The calls that wait for a round trip. It is plain data: it sends nothing, and wakes nobody.
//!
//! 1. A round trip takes the calls of one lane. Each kind of call has a lane for tables with tags
//!    or reports, and one for the rest. Lanes take turns, and so do tables within a lane.
//! 2. A key has at most one change in a lane or in flight. Later ones wait in its table's
//!    `Account`, and so keep their order. Reads wait for no change.
//! 3. Every call that enters leaves through `end`, which settles its debt and answers it.

mod account;
mod debts;
mod lane;
mod op;
mod tag_debts;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::backend::{Line, Width};
use crate::shared::store::invalidation::Invalidation;
use crate::shared::store::request::{Action, EncodedKey, Reach, Request, Space};
use crate::shared::store::response::{Answer, Response};
use crate::shared::store::tier::overloaded;
use crate::{Error, ErrorKind};
use account::Account;
use lane::{Kind, Lane};
use op::Op;
pub(super) use op::Ticket;
use tag_debts::TagDebts;

/// A call that has waited this long is refused.
pub(super) const TIMEOUTS_PER_WAIT: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    User,
    /// The store's own calls go on while it closes.
    Store,
}

/// The calls of one round trip.
pub(super) struct Trip {
    lane: usize,
    ops: Vec<Op>,
    /// The lane's limit, if it had more than fitted.
    filled: Option<usize>,
    taken: Instant,
}

impl Trip {
    pub(super) fn requests(&self) -> Vec<&Request> {
        self.ops.iter().map(|op| &op.request).collect()
    }
}

pub(super) type Delivery = (oneshot::Sender<Answer>, Answer);

/// What is to happen once the queue is unlocked.
#[derive(Default)]
pub(super) struct Effects {
    pub(super) answers: Vec<Delivery>,
    pub(super) lines_with_work: [Option<Line>; 2],
    pub(super) has_new_debt: bool,
}

pub(super) struct Queue {
    timeout: Duration,
    width: Width,
    /// Two for each of `Kind::ALL`.
    lanes: [Lane; 2 * Kind::ALL.len()],
    /// For each `Line`.
    next_lane: [usize; 2],
    /// By the path of a table that has calls or debts.
    accounts: HashMap<Arc<str>, Account, RandomState>,
    tag_debts: TagDebts,
    last_number: u64,
    last_answered: Option<Instant>,
    last_shed: Instant,
    effects: Effects,
}

impl Queue {
    pub(super) fn new(timeout: Duration, width: Width) -> Self {
        let (next_lane, accounts, last_number, last_answered, effects) = Default::default();
        let lanes = std::array::from_fn(|lane| Lane::new(Kind::ALL[lane / 2]));
        Self {
            timeout,
            width,
            lanes,
            next_lane,
            accounts,
            tag_debts: TagDebts::default(),
            last_number,
            last_answered,
            last_shed: Instant::now(),
            effects,
        }
    }

    pub(super) fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    /// Numbers put calls and debts in the order of their making.
    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn account(&mut self, space: &Arc<Space>) -> &mut Account {
        self.accounts.entry(space.path.clone()).or_insert_with(|| Account::new(space))
    }

    /// The requests are of one kind and for one table. They enter or are refused together.
    pub(super) fn submit(&mut self, requests: Vec<Request>, refusal: Option<Error>) -> Vec<Ticket> {
        let Some(first) = requests.first() else { return Vec::new() };
        // These finish work that has been let in.
        let is_exempt =
            matches!(first.action, Action::Fill(_) | Action::Hold { .. } | Action::Settle { .. });
        let is_full = !is_exempt && self.account(&first.space).is_full();
        let refusal = refusal.or_else(|| is_full.then(|| overloaded("this table's queue is full")));
        let now = Instant::now();
        let submit = |request| {
            let (op, ticket) = Op::new(request, self.next_number(), now);
            self.enter(op, refusal.as_ref());
            ticket
        };
        requests.into_iter().map(submit).collect()
    }

    fn enter(&mut self, op: Op, refusal: Option<&Error>) {
        let account = self.account(&op.request.space);
        account.count(&op);
        match refusal {
            Some(refusal) => self.end(op, Err(refusal.clone())),
            None => account.order(op).into_iter().for_each(|op| self.line_up(op)),
        }
    }

    fn line_up(&mut self, op: Op) {
        let kind = Kind::of(&op.request);
        self.lanes[2 * kind as usize + usize::from(op.request.space.is_indexed())].push(op);
        self.call_runner(kind.line());
    }

    fn call_runner(&mut self, line: Line) {
        self.effects.lines_with_work[line as usize] = Some(line);
    }

    fn in_flight(&self, counts: fn(Kind) -> bool) -> usize {
        self.lanes.iter().filter(|lane| counts(lane.kind)).map(|lane| lane.in_flight).sum()
    }

    fn choose_lane(&self, line: Line) -> Option<usize> {
        let may_go = |lane: &Lane| match lane.kind {
            kind if lane.is_empty() || kind.line() != line => false,
            Kind::Large => self.in_flight(|kind| kind == Kind::Large) == 0,
            kind => !kind.is_change() || self.in_flight(Kind::is_change) < self.width.changes,
        };
        let next = self.next_lane[line as usize];
        (next..self.lanes.len()).chain(0..next).find(|lane| may_go(&self.lanes[*lane]))
    }

    pub(super) fn has_work(&self, line: Line) -> bool {
        self.choose_lane(line).is_some()
    }

    pub(super) fn take(&mut self, line: Line) -> Option<Trip> {
        let now = Instant::now();
        if now - self.last_shed >= self.timeout / 4 {
            let limit = self.timeout * TIMEOUTS_PER_WAIT;
            let error = overloaded(&format!("the call could not start within {limit:?}"));
            self.shed(|op| now - op.since >= limit, &error);
            self.tag_debts.drop_those_paid(limit);
            self.last_shed = now;
        }
        let lane = self.choose_lane(line)?;
        self.next_lane[line as usize] = lane + 1;
        let (mut ops, filled) = self.lanes[lane].take(now, self.timeout);
        if matches!(self.lanes[lane].kind, Kind::Read | Kind::Large) {
            for op in &mut ops {
                op.doubt = self.accounts.get(&op.request.space.path).and_then(|it| it.doubt(op));
            }
        }
        if self.has_work(line) {
            self.call_runner(line);
        }
        Some(Trip { lane, ops, filled, taken: now })
    }

    pub(super) fn finish(
        &mut self,
        trip: Trip,
        mut answers: impl Iterator<Item = Answer>,
    ) -> Vec<Delivery> {
        let now = Instant::now();
        self.lanes[trip.lane].finished(now - trip.taken, self.timeout, trip.filled);
        for op in trip.ops {
            let lost = || Err(Error::new(ErrorKind::Store, "the store left a call unanswered"));
            let answer = answers.next().unwrap_or_else(lost).map(|response| match response {
                Response::Value(stored)
                    if op.doubt.is_some_and(|least_age| stored.age >= least_age)
                        || self.tag_debts.covers(&op.request.space, &stored, trip.taken) =>
                {
                    Response::Doubted(stored.stamp)
                }
                response => response,
            });
            self.last_answered = answer.is_ok().then_some(now).or(self.last_answered);
            self.end_turn(op, answer);
        }
        std::mem::take(&mut self.effects.answers)
    }

    /// Ends a call that has been in a lane, and lets its key's next change go.
    fn end_turn(&mut self, op: Op, answer: Answer) {
        let change = op.is_change().then(|| (op.request.space.clone(), op.request.key.clone()));
        self.end(op, answer);
        if let Some((space, key)) = change {
            match self.account(&space).next_change(&key) {
                Some(next) => self.line_up(next),
                None => self.close_if_idle(&space),
            }
        }
    }

    fn end(&mut self, op: Op, answer: Answer) {
        let space = op.request.space.clone();
        self.effects.has_new_debt |= self.account(&space).settle(&op, &answer);
        self.effects.answers.extend(op.answers(answer));
        self.close_if_idle(&space);
    }

    fn close_if_idle(&mut self, space: &Space) {
        if self.accounts.get(&space.path).is_some_and(Account::is_idle) {
            self.accounts.remove(&space.path);
        }
    }

    /// Fails the waiting calls that are `due`.
    fn shed(&mut self, due: impl Fn(&Op) -> bool, error: &Error) {
        let parked = self.accounts.values_mut().flat_map(|account| account.remove(&due));
        Vec::from_iter(parked).into_iter().for_each(|op| self.end(op, Err(error.clone())));
        let lined_up = Vec::from_iter(self.lanes.iter_mut().flat_map(|lane| lane.remove(&due)));
        lined_up.into_iter().for_each(|op| self.end_turn(op, Err(error.clone())));
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        self.shed(|_| true, error);
    }

    /// The caller has left. Its change still goes, and is a debt until it has succeeded.
    pub(super) fn abandon(&mut self, ticket: Ticket) {
        if let Some((space, key, number)) = ticket.debt
            && let Some(account) = self.accounts.get_mut(&space.path)
            && account.is_changing(&key)
        {
            account.debts.add(&space, Some(key), number);
            self.effects.has_new_debt = true;
        }
    }

    /// With no key, it owes a clear.
    pub(super) fn owe(&mut self, space: &Arc<Space>, key: Option<EncodedKey>) {
        let number = self.next_number();
        self.account(space).debts.add(space, key, number);
        self.effects.has_new_debt = true;
    }

    pub(super) fn owe_tag(&mut self, invalidation: Invalidation) {
        let number = self.next_number();
        self.tag_debts.add(invalidation, number).inspect(|crowded| self.owe(crowded, None));
        self.effects.has_new_debt = true;
    }

    pub(super) fn owed_tags(&self) -> Vec<(Invalidation, Instant)> {
        self.tag_debts.repayments()
    }

    /// An invalidation that `began` at that number has succeeded.
    pub(super) fn invalidated(&mut self, invalidation: &Invalidation, began: u64) {
        self.tag_debts.pay(invalidation, began);
    }

    pub(super) fn has_debts(&self) -> bool {
        !self.tag_debts.is_empty()
            || self.accounts.values().any(|account| !account.debts.is_empty())
    }

    /// Queues deletes for the oldest debts of each table.
    pub(super) fn submit_repayments(&mut self) -> Vec<Ticket> {
        let requests = Vec::from_iter(self.accounts.values().flat_map(Account::repayments));
        let submit = |request| {
            let (op, ticket) = Op::repayment(request, self.next_number());
            self.enter(op, None);
            ticket
        };
        requests.into_iter().map(submit).collect()
    }

    pub(super) fn owed_clears(&self) -> Vec<(Arc<Space>, Reach)> {
        let owed = |account: &Account| Some((account.space.clone(), account.debts.of_table()?));
        self.accounts.values().filter_map(owed).collect()
    }

    /// A clear that `began` at that number has succeeded.
    pub(super) fn cleared(&mut self, space: &Arc<Space>, began: u64) {
        self.account(space).debts.pay_table(began);
        self.close_if_idle(space);
    }

    /// It has no calls and no debts.
    pub(super) fn is_settled(&self) -> bool {
        self.accounts.is_empty() && self.tag_debts.is_empty()
    }

    /// An empty name stands for every table.
    pub(super) fn unsettled_tables(&self) -> BTreeSet<Arc<str>> {
        let tagged = self.owed_tags().into_iter().map(|(owed, _)| owed.space.table.clone());
        self.accounts.values().map(|account| account.space.table.clone()).chain(tagged).collect()
    }

    pub(super) fn was_answered_since(&self, moment: Instant) -> bool {
        self.last_answered >= Some(moment)
    }

    /// A round trip is under way, or one was answered within the timeout.
    pub(super) fn is_moving(&self) -> bool {
        self.in_flight(|_| true) > 0
            || self.last_answered.is_some_and(|answered| answered.elapsed() < self.timeout)
    }
}
