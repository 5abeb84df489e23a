//! Changes to entries. A round trip is one commit.

use deadpool_postgres::ClientWrapper;
use tokio_postgres::types::Type;

use super::arrays::{Arrays, asked, done, sorted};
use super::{Postgres, sql};
use crate::shared::store::request::{Action, Request, Swap};
use crate::shared::store::response::Response;
use crate::shared::store::server::Reply;

impl Postgres {
    pub(super) async fn change(
        &self,
        client: &ClientWrapper,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let [first, ..] = trip else { return Ok(Vec::new()) };
        let statement = match first.action {
            Action::Fill(_) => sql::FILL,
            Action::Hold { .. } => sql::HOLD,
            Action::Set(_) => sql::SET,
            Action::Add(_) | Action::Swap(Swap { over: None, .. }) => sql::ADD,
            Action::Swap(_) => sql::SWAP,
            Action::Expire(_) => sql::EXPIRE,
            Action::Delete(_) => sql::DELETE,
            _ => sql::ANNOUNCE,
        };
        let arrays = self.arrays_of_changes(trip);
        let is_indexed =
            first.space.is_indexed() && ![sql::HOLD, sql::ANNOUNCE].contains(&statement);
        let rows = match is_indexed {
            true => self.change_indexed(client, (statement, &arrays), trip).await?,
            false => self.query(client, statement, &arrays.parameters()).await?,
        };
        if !first.notice.is_empty() {
            self.has_logged.notify_one();
        }
        Ok(done(trip, &rows)?.into_iter().map(|done| Ok(Response::Done(done))).collect())
    }

    /// Those of `sql::ASKED`, then the log's if the requests have notices, and then a swap's.
    fn arrays_of_changes<'a>(&'a self, trip: &[&'a Request]) -> Arrays<'a> {
        let sorted = sorted(trip);
        let (mut arrays, requests) =
            (asked(&sorted), || sorted.iter().map(|(_, request)| *request));
        if requests().any(|request| !request.notice.is_empty()) {
            arrays = arrays
                .column(Type::BYTEA_ARRAY, requests(), |request| &request.notice)
                .and(Type::TEXT, &self.settings.prefix);
        }
        let swaps = Vec::from_iter(requests().filter_map(|request| match request.action {
            Action::Swap(Swap { over, keeps_limits, .. }) => Some((over?, keeps_limits)),
            _ => None,
        }));
        if swaps.is_empty() {
            return arrays;
        }
        let arrays = arrays.column(Type::INT8_ARRAY, &swaps, |(over, _)| *over);
        arrays.column(Type::BOOL_ARRAY, &swaps, |(_, keeps_limits)| *keeps_limits)
    }
}
