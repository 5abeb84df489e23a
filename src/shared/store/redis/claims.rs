//! Claims reports, and settles them. A segment only says where to look, and `claim.lua` decides.

use std::sync::LazyLock;

use redis::Cmd;

use super::changes::Span;
use super::connection::Connection;
use super::names::{SEGMENTS, parse_member, reports_key, segment_key, split};
use super::script::{Script, Step};
use super::sets::OnSet;
use super::{Redis, redis_key};
use crate::shared::store::request::{CLAIM, Request, Space, Token};
use crate::shared::store::response::{Report, Response};
use crate::shared::store::server::Reply;

static CLAIMS: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[include_str!("lua/reports.lua"), include_str!("lua/claim.lua")])
});

const CLAIM_MS: i64 = CLAIM.as_millis() as i64;

struct OnReport {
    entry: Vec<u8>,
    verb: &'static str,
    stamp: Token,
    hold: Option<i64>,
}

impl Step for OnReport {
    const KEYS: usize = 2;

    fn add_keys(&self, command: &mut Cmd) {
        command.arg((&self.entry, reports_key(&self.entry)));
    }

    fn add_arguments(&self, command: &mut Cmd) {
        command.arg((self.verb, &self.stamp.to_be_bytes(), Span(self.hold)));
    }
}

/// A claimed value, and when to look at its report again.
type Verdict = (Option<Vec<u8>>, i64);

impl Redis {
    /// A shard that fails holds up only its own reports, which fall due again.
    pub(super) async fn claim(
        &self,
        on: &Connection,
        space: &Space,
        most: usize,
    ) -> Reply<Response> {
        let (share, linger) =
            (most.div_ceil(SEGMENTS as usize), space.keep_for.unwrap_or_default());
        let take = |segment| {
            let key = segment_key(&self.prefix, space.path.as_bytes(), segment);
            let detail = share.to_string();
            vec![OnSet { key, verb: "take", span: CLAIM_MS, linger, detail, ..OnSet::default() }]
        };
        let taken = self.on_sets::<(String, Vec<Vec<u8>>)>(on, (0..SEGMENTS).map(take).collect());
        let mut taken = taken.await?;
        if let [Err(fault), ..] = &taken[..]
            && taken.iter().all(Result::is_err)
        {
            return Err(fault.clone());
        }
        let (mut claims, mut scores, mut has_more) = (Vec::new(), Vec::new(), false);
        // So that no segment always comes last.
        fastrand::shuffle(&mut taken);
        for (score, members) in taken.into_iter().flatten().flatten() {
            has_more |= members.len() == share || claims.len() + members.len() > most;
            for (entry, stamp) in members.iter().filter_map(|member| parse_member(member)) {
                claims.push(OnReport { entry: entry.into(), verb: "claim", stamp, hold: None });
                scores.push(score.clone());
            }
        }
        // Fewer may be wanted than there are segments. The rest are due again at once.
        let wanted = &claims[..claims.len().min(most)];
        let mut verdicts = self.run_script::<_, Verdict>(on, &CLAIMS, CLAIM_MS, wanted).await?;
        verdicts.resize(claims.len(), Ok((None, 0)));
        let (mut reports, mut refiles) = (Vec::new(), Vec::new());
        for ((OnReport { entry, stamp, .. }, detail), verdict) in
            claims.into_iter().zip(scores).zip(verdicts)
        {
            match verdict {
                Ok((Some(bytes), _)) => {
                    reports.push(Report { key: split(&entry).1.into(), stamp, bytes })
                }
                Ok((None, span)) => {
                    let refile = self.on_segment("file", (&entry, stamp), span, space.keep_for);
                    refiles.push(OnSet { detail, ..refile });
                }
                Err(_) => {}
            }
        }
        _ = self.on_sets::<i64>(on, vec![refiles]).await;
        Ok(Response::Reports { reports, has_more })
    }

    pub(super) async fn settle(
        &self,
        on: &Connection,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let settles = Vec::from_iter(trip.iter().map(|request| {
            let (stamp, [hold, _]) = (request.action.token(), request.action.spans());
            OnReport { entry: redis_key(request), verb: "settle", stamp, hold }
        }));
        let verdicts = self.run_script::<_, Verdict>(on, &CLAIMS, CLAIM_MS, &settles).await?;
        let refiles =
            trip.iter().zip(&settles).zip(&verdicts).filter_map(|((request, it), verdict)| {
                let (_, span) = verdict.as_ref().ok()?;
                Some(self.on_segment("file", (&it.entry, it.stamp), *span, request.space.keep_for))
            });
        // If this fails, a listener looks when the claim lapses.
        _ = self.on_sets::<i64>(on, vec![refiles.collect()]).await;
        Ok(verdicts.into_iter().map(|verdict| verdict.and(Ok(Response::Done(true)))).collect())
    }
}
