//! Work on many entries, a page at a time: lists, clears and purges.

use deadpool_postgres::ClientWrapper;
use tokio_postgres::types::Type;

use super::arrays::{Arrays, HASHED_KEY, Place, asked, places};
use super::indexed::rows;
use super::sql::indexes;
use super::{Parameter, Postgres, sql};
use crate::shared::store::invalidation::logged_name;
use crate::shared::store::request::{Action, PAGE, Request, Space};
use crate::shared::store::response::Response;
use crate::shared::store::server::Reply;

/// A zero byte makes the least key after this one, so busy writers cannot hold up the pages.
fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// A purge's cursor is a space, a slash and a key.
fn start_of(request: &Request) -> Option<(String, &[u8])> {
    let Action::Purge { cursor, .. } = &request.action else { return None };
    let slash = cursor.iter().position(|byte| *byte == b'/')?;
    Some((String::from_utf8_lossy(&cursor[..slash]).into(), &cursor[slash + 1..]))
}

/// `None` for a purge of every table.
fn only_in(request: &Request) -> Option<&str> {
    (!request.space.table.is_empty()).then_some(&request.space.path)
}

impl Postgres {
    /// Gives rows' keys, and the next cursor.
    async fn page(
        &self,
        client: &ClientWrapper,
        space: &Space,
        from: &[u8],
    ) -> Reply<(Vec<Vec<u8>>, Option<Vec<u8>>)> {
        let parameters: &[Parameter] = &[(&&*space.path, Type::TEXT), (&from, Type::BYTEA)];
        let found = self.query(client, sql::KEYS, parameters).await?;
        let keys = found.iter().map(|row| row.try_get(0)).collect::<Result<Vec<Vec<u8>>, _>>()?;
        let next = keys.get(PAGE - 1).map(|last| after(last));
        Ok((keys, next))
    }

    pub(super) async fn list(
        &self,
        client: &ClientWrapper,
        space: &Space,
        from: &[u8],
    ) -> Reply<Response> {
        let (keys, next) = self.page(client, space, from).await?;
        let (hashed, keys): (Vec<_>, _) =
            keys.into_iter().partition(|key| key.starts_with(&[HASHED_KEY]));
        if !hashed.is_empty() {
            let (table, count) = (&*space.table, hashed.len());
            tracing::warn!(table, count, "`keys` skips the keys over 1,024 bytes");
        }
        Ok(Response::Keys { keys: keys.into_iter().map(Into::into).collect(), next })
    }

    pub(super) async fn clear(
        &self,
        client: &ClientWrapper,
        request: &Request,
        from: &[u8],
    ) -> Reply<Response> {
        let (space, [least_age, _]) = (&*request.space.path, request.action.spans());
        let next = if request.space.is_indexed() {
            let (keys, next) = self.page(client, &request.space, from).await?;
            let doomed = keys.into_iter().map(|key| ((space, key.into()), request));
            self.erase(client, &Vec::from_iter(doomed)).await?;
            next
        } else {
            let parameters: &[Parameter] =
                &[(&space, Type::TEXT), (&from, Type::BYTEA), (&least_age, Type::INT8)];
            let last = self.query(client, sql::CLEAR, parameters).await?;
            last.first().map(|last| last.try_get(0)).transpose()?.map(after)
        };
        Ok(next.map_or(Response::Done(true), Response::More))
    }

    pub(super) async fn purge(
        &self,
        client: &ClientWrapper,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        self.indexes.ready().await?;
        self.log_tags(client, trip).await?;
        let starts = Vec::from_iter(trip.iter().map(|request| {
            start_of(request).unwrap_or_else(|| (only_in(request).unwrap_or_default().into(), &[]))
        }));
        let most = PAGE.div_ceil(trip.len());
        let arrays = Arrays::default()
            .column(Type::BYTEA_ARRAY, trip, |request| &request.key[..])
            .column(Type::TEXT_ARRAY, &starts, |(space, _)| space)
            .column(Type::BYTEA_ARRAY, &starts, |(_, key)| *key)
            .column(Type::TEXT_ARRAY, trip, |request| only_in(request))
            .and(Type::INT8, most as i64);
        let found = self.query(client, indexes::FIND_TAGGED, &arrays.parameters()).await?;
        let (mut replies, mut counts) =
            (vec![Ok(Response::Done(true)); trip.len()], vec![0; trip.len()]);
        let mut doomed = Vec::new();
        for row in &found {
            let (nth, space, key): (i64, &str, &[u8]) =
                (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
            let nth = nth as usize - 1;
            doomed.push(((space, key.into()), trip[nth]));
            counts[nth] += 1;
            if counts[nth] == most {
                replies[nth] = Ok(Response::More([space.as_bytes(), b"/", &after(key)].concat()));
            }
        }
        self.erase(client, &doomed).await?;
        Ok(replies)
    }

    /// Logs the purges that are at their first step. It commits before their entries are sought.
    async fn log_tags(&self, client: &ClientWrapper, trip: &[&Request]) -> Reply<()> {
        let firsts = trip.iter().filter(|request| start_of(request).is_none());
        let names = Vec::from_iter(firsts.map(|it| logged_name(&it.key, &it.space.table)));
        if !names.is_empty() {
            let arrays = asked(&[]).and(Type::BYTEA_ARRAY, names).and(Type::TEXT, &self.tag_log);
            self.query(client, sql::ANNOUNCE, &arrays.parameters()).await?;
        }
        Ok(())
    }

    /// Each entry comes with the clear or the purge that has reached it.
    async fn erase(&self, client: &ClientWrapper, doomed: &[(Place<'_>, &Request)]) -> Reply<()> {
        if doomed.is_empty() {
            return Ok(());
        }
        self.indexes.ready().await?;
        let rows = rows(doomed.iter().map(|(place, _)| (place.clone(), None)));
        let terms = places(doomed.iter().map(|(place, _)| place))
            .column(Type::BYTEA_ARRAY, doomed, |(_, it)| {
                (!it.key.is_empty()).then_some(&it.key[..])
            })
            .column(Type::INT8_ARRAY, doomed, |(_, request)| request.action.spans()[0]);
        let statements =
            [(indexes::LOCK, &rows), (indexes::ERASE, &terms), (indexes::UNTAG, &rows)];
        self.transact(client, &statements).await.map(drop)
    }
}
