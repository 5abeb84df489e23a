//! Checks reports out, and settles them. A segment only says where to look, and `checkout.lua`
//! decides.

use std::sync::LazyLock;
use std::time::Duration;

use redis::Cmd;

use super::connection::TimedConnection;
use super::names::{Naming, SEGMENTS, entry_key, parse_member, reports_key, segment_key, split};
use super::script::{Script, ScriptStep, Span};
use super::sets::SetStep;
use super::state::Redis;
use crate::store::contract::{
    CHECKOUT, Checkout, Reply, Report, ReportPage, Settle, Token, millis,
};

static REPORTS: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[include_str!("lua/reports.lua"), include_str!("lua/checkout.lua")])
});

struct ReportStep {
    entry: Vec<u8>,
    verb: &'static str,
    stamp: Token,
    hold: Option<Duration>,
}

impl ScriptStep for ReportStep {
    const KEYS: usize = 2;

    fn add_keys(&self, command: &mut Cmd, naming: Naming) {
        command.arg((&self.entry, reports_key(&self.entry, naming)));
    }

    fn add_arguments(&self, command: &mut Cmd) {
        command.arg((self.verb, &self.stamp.to_be_bytes(), Span(self.hold)));
    }
}

/// The value if it was checked out, and when to look at its report again.
type ReportState = (Option<Vec<u8>>, i64);

/// The score that a segment's due members were moved to, and those members.
type DueMembers = (String, Vec<Vec<u8>>);

impl Redis {
    /// A shard that fails holds up only its own reports, which fall due again.
    pub(super) async fn check_out(
        &self,
        on: &TimedConnection,
        Checkout { space, most }: &Checkout,
    ) -> Reply<ReportPage> {
        let share = most.div_ceil(SEGMENTS as usize);
        let take = |segment| {
            vec![SetStep {
                key: segment_key(&self.prefix, space.path.as_bytes(), segment),
                verb: "take",
                member: Vec::new(),
                span: millis(CHECKOUT),
                linger: space.keep_for.unwrap_or_default(),
                detail: share.to_string(),
            }]
        };
        let mut taken = self.on_sets::<DueMembers>(on, (0..SEGMENTS).map(take).collect()).await?;
        if let [Err(fault), ..] = &taken[..]
            && taken.iter().all(Result::is_err)
        {
            return Err(fault.clone());
        }

        let mut steps = Vec::new();
        let mut scores = Vec::new();
        let mut has_more = false;
        // So that no segment always comes last.
        fastrand::shuffle(&mut taken);
        for (score, members) in taken.into_iter().flatten().flatten() {
            has_more |= members.len() == share || steps.len() + members.len() > *most;
            for (entry, stamp) in members.iter().filter_map(|member| parse_member(member)) {
                steps.push(ReportStep { entry: entry.into(), verb: "take", stamp, hold: None });
                scores.push(score.clone());
            }
        }
        // Fewer may be wanted than there are segments. The rest are due again at once.
        let mut states = self.on_reports(on, &steps[..steps.len().min(*most)]).await?;
        states.resize(steps.len(), Ok((None, 0)));

        let mut reports = Vec::new();
        let mut refiles = Vec::new();
        for ((ReportStep { entry, stamp, .. }, score), state) in
            steps.into_iter().zip(scores).zip(states)
        {
            match state {
                Ok((Some(bytes), _)) => {
                    reports.push(Report { key: split(&entry).1.into(), stamp, bytes })
                }
                Ok((None, span)) => {
                    let refile = self.on_segment("file", (&entry, stamp), span, space.keep_for);
                    refiles.push(SetStep { detail: score, ..refile });
                }
                Err(_) => {}
            }
        }
        // If this fails, a listener looks when the checkout lapses.
        _ = self.on_sets::<i64>(on, vec![refiles]).await;
        Ok(ReportPage { reports, has_more })
    }

    pub(super) async fn settle(
        &self,
        on: &TimedConnection,
        settles: &[&Settle],
    ) -> Reply<Vec<Reply<()>>> {
        let steps = Vec::from_iter(settles.iter().map(|Settle { entry, stamp, hold }| {
            ReportStep { entry: entry_key(entry), verb: "settle", stamp: *stamp, hold: *hold }
        }));
        let states = self.on_reports(on, &steps).await?;
        let mut refiles = Vec::new();
        for ((settle, step), state) in settles.iter().zip(&steps).zip(&states) {
            if let Ok((_, span)) = state {
                let keep_for = settle.entry.space.keep_for;
                refiles.push(self.on_segment("file", (&step.entry, step.stamp), *span, keep_for));
            }
        }
        // If this fails, a listener looks when the checkout lapses.
        _ = self.on_sets::<i64>(on, vec![refiles]).await;
        Ok(states.into_iter().map(|state| state.map(drop)).collect())
    }

    async fn on_reports(
        &self,
        on: &TimedConnection,
        steps: &[ReportStep],
    ) -> Reply<Vec<Reply<ReportState>>> {
        self.run_script(on, &REPORTS, millis(CHECKOUT), steps).await
    }
}
