//! Polls the log, applies its changes, and proves that none was missed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::Client;

use super::answers::{SqlAnswers, unexpected, within};
use super::changes::{self, Changes};
use super::common::{Common, PollOutcome};
use super::dependent::{Loss, drop_outdated};
use super::log::{self, LogRun, LoggingState, Position};
use super::shape::{self, Flaw, Shape};
use super::upkeep;
use super::watch::Watch;
use crate::backoff::Backoff;
use crate::remote::Proof;
use crate::stats::Counter;
use crate::store::SqlConnection;
use crate::store::contract::{Fault, PROOF_LIFE, Reply, Trouble};

/// The time between looks at the catalog, while transactions commit.
const BUSY_CHECKS: Duration = Duration::from_millis(250);
/// And while none does. Then a look only keeps the run going.
const IDLE_CHECKS: Duration = Duration::from_secs(2);
/// For a trim on the poller's own connection. One that outlasts the proof costs the entries.
const TRIM_LIMIT: Duration = Duration::from_secs(60);
/// A poll starts over after it has begun a run, or has met two servers.
const ATTEMPTS: usize = 3;

/// How far the tables have followed.
struct LogCursor {
    position: Position,
    run: i64,
    /// When the catalog was last read.
    checked_at: Instant,
    /// No transaction has ended since then.
    is_checked: bool,
}

/// What the second round trip of a poll brings.
struct LogReading {
    changes: Vec<Changes>,
    state: LoggingState,
    /// Empty unless the poll reads the catalog.
    shapes: Vec<Result<Shape, Flaw>>,
}

pub(super) struct Poller {
    common: Arc<Common>,
    interval: Duration,
    last_poll: watch::Sender<PollOutcome>,
    cursor: Option<LogCursor>,
}

impl Poller {
    pub(super) fn new(
        common: Arc<Common>,
        interval: Duration,
        last_poll: watch::Sender<PollOutcome>,
    ) -> Self {
        Self { common, interval, last_poll, cursor: None }
    }

    pub(super) async fn run(mut self, first: SqlConnection) {
        let new_backoff = || Backoff::starting_at(Duration::from_millis(100));
        let (mut connection, mut backoff) = (Some(first), new_backoff());
        loop {
            let began = Instant::now();
            let is_awaited = self.common.is_awaited.swap(false, SeqCst);
            // One broken connection costs no entry, since the log keeps our place.
            if let Some(client) = &connection
                && self.poll(client, is_awaited).await.is_err()
            {
                connection = None;
            }
            if connection.is_none() {
                match self.reconnect().await {
                    Ok(client) => (connection, backoff) = (Some(client), new_backoff()),
                    Err(fault) => {
                        self.give_up_proof(began, &fault);
                        backoff.pause(fault.longest_pause()).await;
                        continue;
                    }
                }
            }
            if let Some(client) = &connection
                && self.common.poller_must_trim.swap(false, SeqCst)
            {
                upkeep::trim(&self.common, client, TRIM_LIMIT).await;
            }
            tokio::select! {
                () = sleep_until(began + self.interval) => {}
                () = self.common.poll_now.notified() => {}
            }
        }
    }

    async fn reconnect(&mut self) -> Reply<SqlConnection> {
        let client = self.common.connect().await?;
        self.poll(&client, true).await?;
        Ok(client)
    }

    fn give_up_proof(&mut self, began: Instant, Fault { error, .. }: &Fault) {
        self.cursor = None;
        Watch::set_proof(&self.common.watches(), Proof::Lost);
        let last = self.last_poll.send_replace(PollOutcome { began, result: Err(error.clone()) });
        if last.result.err().is_none_or(|last| last.to_string() != error.to_string()) {
            tracing::warn!(cause = %error, "cannot follow the database");
        }
    }

    async fn poll(&mut self, client: &Client, is_awaited: bool) -> Reply<()> {
        for _ in 0..ATTEMPTS {
            if self.attempt(client, is_awaited).await? {
                return Ok(());
            }
        }
        let cause = "its server or its log keeps changing";
        Err(Fault::new(Trouble::Refused, "cannot follow the database", cause))
    }

    /// Gives `false` if the poll has to start over.
    async fn attempt(&mut self, client: &Client, is_awaited: bool) -> Reply<bool> {
        let began = Instant::now();
        let watches = self.common.watches();
        let position = within(PROOF_LIFE, Position::now(client)).await?;

        let cursor = self.cursor.as_ref();
        let is_quiet = cursor.is_some_and(|it| it.is_checked && it.position == position);
        let period = if is_quiet { IDLE_CHECKS } else { BUSY_CHECKS };
        let checks = cursor.is_none_or(|cursor| began >= cursor.checked_at + period)
            || watches.iter().any(|watch| !watch.is_checked())
            || (is_awaited && !is_quiet);
        if watches.is_empty() {
            self.cursor = None;
        } else if checks || !is_quiet {
            if !self.follow_to(client, position, &watches, checks).await? {
                return Ok(false);
            }
            // The log alone proves nothing, since some changes show only in the catalog.
            if !checks {
                return Ok(true);
            }
        }

        Watch::prove(&watches, began + PROOF_LIFE);
        if self.last_poll.send_replace(PollOutcome { began, result: Ok(()) }).result.is_err() {
            tracing::info!("following the database again");
        }
        Ok(true)
    }

    /// Applies the commits between the cursor and `position`. Gives `false` if it cannot yet.
    async fn follow_to(
        &mut self,
        client: &Client,
        position: Position,
        watches: &[Arc<Watch>],
        checks: bool,
    ) -> Reply<bool> {
        let names = &self.common.names;
        let LogReading { mut changes, state, shapes } =
            within(PROOF_LIFE, self.read(client, &position, watches, checks)).await?;
        if state.server != position.server {
            return Ok(false);
        }
        let run = match state.run {
            Some(run) if run.is_live => run,
            ended => {
                let ended = ended.map(|run| run.number);
                within(PROOF_LIFE, log::begin_run(client, names, ended)).await?;
                return Ok(false);
            }
        };
        // Before anything is noted, so that a failure here loses nothing.
        if run.needs_renewal && within(PROOF_LIFE, log::renew(client, names)).await? {
            self.common.trim_now.notify_one();
        }

        if !self.cursor.as_ref().is_some_and(|cursor| cursor.leads_to(&position, &run)) {
            changes.fill_with(|| Changes::Unknown);
        }
        for ((watch, changes), shape) in watches.iter().zip(&mut changes).zip(shapes) {
            if let Err(Flaw::OffForReplication(_)) = shape {
                self.common.to_enable.send_replace(Some(watch.trigger.clone()));
            }
            if watch.note(shape.map_err(|flaw| flaw.error(&watch.trigger))) {
                *changes = Changes::Unknown;
            }
        }
        apply(watches, &changes).await;

        let unchecked = self.cursor.as_ref().filter(|_| !checks);
        let checked_at = unchecked.map_or_else(Instant::now, |cursor| cursor.checked_at);
        self.cursor = Some(LogCursor { position, run: run.number, checked_at, is_checked: checks });
        Ok(true)
    }

    /// In this order: whatever took rows from the log before they were read shows in the rest.
    async fn read(
        &self,
        client: &Client,
        position: &Position,
        watches: &[Arc<Watch>],
        checks: bool,
    ) -> Reply<LogReading> {
        let names = &self.common.names;
        let since = |cursor: &LogCursor| position.snapshot.ended_since(&cursor.position.snapshot);
        let cursor = self.cursor.as_ref().filter(|it| it.position.server == position.server);
        let ended = cursor.map(since).unwrap_or_default();
        let mut statements =
            vec![changes::query(names, watches, &ended), LoggingState::query(names)];
        if checks {
            statements.push(shape::query(names, watches.iter().map(|watch| &*watch.trigger)));
        }

        let mut answers = SqlAnswers::to(client, &statements.join(";")).await?;
        let changes = changes::read(&mut answers, watches).await?;
        let state = LoggingState::read(answers.rows().await?.first().ok_or_else(unexpected)?)?;
        let mut shapes = Vec::new();
        if checks {
            shapes = answers.rows().await?.iter().map(shape::read).collect::<Reply<_>>()?;
        }
        Ok(LogReading { changes, state, shapes })
    }
}

impl LogCursor {
    /// Whether the log has every change from here to there.
    fn leads_to(&self, there: &Position, run: &LogRun) -> bool {
        let here = &self.position.snapshot;
        let oldest = there.snapshot.ended_since(here).first().map(|range| range.start);
        self.position.server == there.server
            && self.run == run.number
            && there.snapshot.includes(here)
            && here.includes(&run.trimmed)
            && oldest.is_none_or(|xid| xid >= run.complete_from)
    }
}

async fn apply(watches: &[Arc<Watch>], changes: &[Changes]) {
    let mut losses = Vec::new();
    for (watch, changes) in watches.iter().zip(changes) {
        for dependent in watch.dependents() {
            let (loss, heard) = match changes {
                Changes::Rows(rows) if rows.is_empty() => continue,
                Changes::Rows(rows) => (dependent.judge(rows).await, rows.len()),
                Changes::Unknown => (Loss::Everything, 1),
            };
            if let Some(table) = dependent.follower().table() {
                table.counters().add(Counter::InvalidationsHeard, heard as u64);
            }
            losses.push((dependent, loss));
        }
    }
    drop_outdated(&losses).await;
}
