//! Reads and writes of tables with tags or reports. `docs/fleet-design.md` explains the steps.

use super::connection::Connection;
use super::edits::{Edit, Edited};
use super::sets::{GONE, MOVED_SOONER, NEVER, OnSet};
use super::{Redis, record, redis_key};
use crate::shared::codec::digests_in;
use crate::shared::store::invalidation::names_reaching;
use crate::shared::store::request::{Action, Request, Token};
use crate::shared::store::response::Response;
use crate::shared::store::server::Reply;

type Replies = Vec<Reply<Response>>;

impl Redis {
    /// Swaps and increments of other tables come here too, and have only the middle step.
    pub(super) async fn change_indexed(
        &self,
        on: &Connection,
        trip: &[&Request],
    ) -> Reply<Replies> {
        let mut replies = Vec::from_iter(trip.iter().map(|_| Ok(Response::Done(false))));
        let (mut places, mut edits) = (Vec::new(), Vec::new());
        for (nth, is_wanted) in self.enlist(on, trip).await?.into_iter().enumerate() {
            let request = trip[nth];
            match is_wanted {
                Ok(true) => edits.push(self.edit_for(on, request)),
                Ok(false) => edits.push(self.edit_for(on, request).into_release()),
                Err(fault) => {
                    replies[nth] = Err(fault);
                    continue;
                }
            }
            places.push(nth);
        }
        let (mut steps, mut confirming) = (Vec::new(), Vec::new());
        for ((nth, edit), edited) in
            places.into_iter().zip(&edits).zip(self.edit(on, &edits).await?)
        {
            let (request, is_release) = (trip[nth], edit.change.verb == "hold");
            replies[nth] = edited.and_then(|mut edited| {
                edited.is_done = edited.is_done.map(|is_done| is_done && !is_release);
                steps.push(self.confirmation(request, edit, &edited));
                confirming.push((nth, edited.new.stamp));
                response(request, edited)
            });
        }
        let (mut unlisted, mut shortened) = (Vec::new(), Vec::new());
        let confirmed = self.on_sets::<i64>(on, steps).await?;
        for ((nth, stamp), confirmed) in confirming.into_iter().zip(confirmed) {
            match confirmed {
                Ok(found) if found.contains(&GONE) => unlisted.push((trip[nth], stamp)),
                Ok(found) if found.contains(&MOVED_SOONER) => shortened.push(trip[nth]),
                Err(fault) if stamp != 0 => replies[nth] = Err(fault),
                _ => {}
            }
        }
        // These only tidy up: a read would do the same.
        _ = self.unstore(on, &unlisted).await;
        _ = self.relist(on, &shortened).await;
        Ok(replies)
    }

    /// The first step. Says for each request whether it may go on, which an outdated fill may not.
    async fn enlist(&self, on: &Connection, trip: &[&Request]) -> Reply<Vec<Reply<bool>>> {
        let steps = trip.iter().map(|request| self.on_own_members(request, "enlist"));
        let enlisted = self.on_sets::<i64>(on, steps.collect()).await?;
        let checks = trip.iter().map(|Request { space, action, .. }| {
            let Action::Fill(value) = action else { return Vec::new() };
            let names = names_reaching(space, &value.bytes);
            names.map(|name| self.log_step("check", value.mark, name)).collect()
        });
        let checked = self.on_log(on, checks.collect()).await?;
        let both = enlisted.into_iter().zip(checked);
        Ok(both.map(|(enlisted, checked)| Ok(!enlisted.and(checked)?.contains(&0))).collect())
    }

    /// A step for each member that the request's value needs.
    fn on_own_members(&self, request: &Request, verb: &'static str) -> Vec<OnSet> {
        let (space, action) = (&request.space, &request.action);
        let Some(value) = action.value().filter(|it| space.is_indexed() && !it.expiry.is_over())
        else {
            return Vec::new();
        };
        let own = (&redis_key(request)[..], value.stamp);
        let life = action.spans().into_iter().flatten().min();
        let span = life.unwrap_or(NEVER);
        let mut steps = self.on_tags(verb, own, digests_in(&value.bytes).as_flattened(), span);
        if space.keep_for.is_some() && life.is_some() {
            steps.push(self.on_segment(verb, own, span, space.keep_for));
        }
        steps
    }

    /// The last step.
    fn confirmation(&self, request: &Request, edit: &Edit<'_>, edited: &Edited) -> Vec<OnSet> {
        let mut steps = self.retirement(edit, edited);
        steps.extend(match edited.is_done {
            Ok(true) => self.renewal(edit, edited, matches!(request.action, Action::Expire(_))),
            _ => self.on_own_members(request, "withdraw"),
        });
        steps
    }

    /// Deletes values that a tag's set does not list.
    async fn unstore(&self, on: &Connection, values: &[(&Request, Token)]) -> Reply<()> {
        let unstore =
            |(request, stamp): &(&Request, Token)| Edit::beside(request, "unstore", *stamp);
        let edits = Vec::from_iter(values.iter().map(unstore));
        let mut steps = Vec::new();
        for (edit, edited) in edits.iter().zip(self.edit(on, &edits).await?) {
            steps.push(self.retirement(edit, &edited?));
        }
        self.on_sets::<i64>(on, steps).await.map(drop)
    }

    /// Gives entries' members and reports the life that the entries have now. After moving a
    /// member sooner, this undoes the harm if another node has just made its entry live longer.
    async fn relist(&self, on: &Connection, requests: &[&Request]) -> Reply<()> {
        let edits = Vec::from_iter(requests.iter().map(|it| Edit::beside(it, "look", 0)));
        let mut steps = Vec::new();
        for (edit, edited) in edits.iter().zip(self.edit(on, &edits).await?) {
            steps.push(self.renewal(edit, &edited?, false));
        }
        self.on_sets::<i64>(on, steps).await?.into_iter().try_for_each(|reply| reply.map(drop))
    }

    pub(super) async fn read_indexed(&self, on: &Connection, trip: &[&Request]) -> Reply<Replies> {
        let mut replies = self.read(on, trip).await?;
        let (mut steps, mut idling, mut leasing) = (Vec::new(), Vec::new(), Vec::new());
        for (nth, (request, reply)) in trip.iter().zip(&replies).enumerate() {
            let Request { space, action, .. } = request;
            let mut checks = Vec::new();
            if let Ok(Response::Value(stored)) = reply {
                let life = stored.left.map_or(NEVER, |left| left.as_millis() as i64);
                let digests = digests_in(&stored.bytes).as_flattened();
                checks = self.on_tags("keep", (&redis_key(request), stored.stamp), digests, life);
                let is_access = action.as_read().is_some_and(|it| it.access.restarts_idle_time());
                if space.keep_for.is_some() && stored.idle.is_some() && is_access {
                    idling.push(*request);
                }
            } else if space.is_tagged && matches!(reply, Ok(Response::Granted(_))) {
                leasing.push(nth);
            }
            steps.push(checks);
        }
        let mark = async { if leasing.is_empty() { Ok(0) } else { self.mark(on).await } };
        let (checked, mark, relisted) =
            tokio::join!(self.on_sets::<i64>(on, steps), mark, self.relist(on, &idling));
        leasing.into_iter().for_each(|nth| replies[nth] = mark.clone().map(Response::Granted));
        if let Err(fault) = relisted {
            tracing::warn!(cause = %fault.error, "cannot put off the report of an entry that was read");
        }
        let (mut unlisted, mut places) = (Vec::new(), Vec::new());
        for (nth, checked) in checked?.into_iter().enumerate() {
            match (checked, &replies[nth]) {
                (Ok(found), Ok(Response::Value(stored))) if found.contains(&GONE) => {
                    unlisted.push((trip[nth], stored.stamp));
                    places.push((nth, Response::Again(stored.bytes.len())));
                }
                (Err(fault), _) => replies[nth] = Err(fault),
                _ => {}
            }
        }
        let unstored = self.unstore(on, &unlisted).await;
        places.into_iter().for_each(|(nth, again)| replies[nth] = unstored.clone().and(Ok(again)));
        Ok(replies)
    }
}

fn response(
    request: &Request,
    Edited { is_done, record: (record, now), .. }: Edited,
) -> Reply<Response> {
    let is_done = is_done?;
    let counter = matches!(request.action, Action::Increment(_))
        .then(|| record::parse_any(record, now, None));
    Ok(counter.flatten().map_or(Response::Done(is_done), Response::Value))
}
