//! Deletes the values that a tag's set lists, a page at a time.

use super::Redis;
use super::changes::Change;
use super::connection::Connection;
use super::edits::Edit;
use super::names::{parse_member, split, tag_key};
use super::sets::{NEVER, OnSet};
use crate::shared::store::invalidation::logged_name;
use crate::shared::store::request::{Action, PAGE, Request};
use crate::shared::store::response::Response;
use crate::shared::store::server::Reply;

/// The next cursor, and some members.
type Page = (Vec<u8>, Vec<Vec<u8>>);

fn cursor_of(request: &Request) -> &[u8] {
    if let Action::Purge { cursor, .. } = &request.action { cursor } else { &[] }
}

impl Redis {
    pub(super) async fn purge(
        &self,
        on: &Connection,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let records = trip.iter().filter(|request| cursor_of(request).is_empty());
        let records =
            records.map(|it| self.log_step("record", 0, logged_name(&it.key, &it.space.table)));
        self.on_log(on, vec![records.collect()])
            .await?
            .into_iter()
            .try_for_each(|it| it.map(drop))?;

        let scan = |request: &&Request| {
            let (key, span) =
                (tag_key(&self.prefix, &request.key), PAGE.div_ceil(trip.len()) as i64);
            let member =
                Some(cursor_of(request)).filter(|it| !it.is_empty()).unwrap_or(b"0").into();
            vec![OnSet { key, verb: "scan", member, span, ..OnSet::default() }]
        };
        let pages = self.on_sets::<Page>(on, trip.iter().map(scan).collect()).await?;
        let (mut replies, mut edits, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for (nth, (request, page)) in trip.iter().zip(pages).enumerate() {
            replies.push(page.map(|mut page| {
                let (next, members) = page.pop().unwrap_or_default();
                edits.extend(members.iter().filter_map(|member| purge_of(request, member)));
                places.resize(edits.len(), nth);
                if next == b"0" { Response::Done(true) } else { Response::More(next) }
            }));
        }

        let mut steps = Vec::from_iter(trip.iter().map(|_| Vec::new()));
        for ((nth, edit), edited) in
            places.into_iter().zip(&edits).zip(self.edit(on, &edits).await?)
        {
            let Change { entry, token, spans: [least_age, _], bytes: digest, .. } = &edit.change;
            match edited {
                Ok(edited) => {
                    // A repeat leaves the members of the values that it spares, or has yet to see.
                    if least_age.is_none() || edited.old.stamp != edited.new.stamp {
                        steps[nth].extend(self.on_tags("withdraw", (entry, *token), digest, NEVER));
                    }
                    steps[nth].extend(self.retirement(edit, &edited));
                }
                Err(fault) => replies[nth] = Err(fault),
            }
        }
        let unlisted = self.on_sets::<i64>(on, steps).await?;
        Ok(unlisted.into_iter().zip(replies).map(|(unlisted, reply)| unlisted.and(reply)).collect())
    }
}

/// `None` for a member of another table.
fn purge_of<'a>(request: &'a Request, member: &[u8]) -> Option<Edit<'a>> {
    let (entry, token) =
        parse_member(member).filter(|(it, _)| request.space.covers(split(it).0))?;
    let (spans, bytes) = (request.action.spans(), &request.key[..]);
    let change = Change { entry: entry.into(), verb: "purge", token, spans, bytes, notice: &[] };
    Some(Edit { change, has_reports: true, keep_for: request.space.keep_for, ..Edit::default() })
}
