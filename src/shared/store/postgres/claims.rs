//! Claims reports, and settles them.

use deadpool_postgres::ClientWrapper;
use tokio_postgres::types::Type;

use super::arrays::{asked, sorted};
use super::sql::indexes;
use super::{Parameter, Postgres};
use crate::shared::store::request::{Action, CLAIM, Request, Space};
use crate::shared::store::response::{Report, Response};
use crate::shared::store::server::Reply;

impl Postgres {
    pub(super) async fn claim(
        &self,
        client: &ClientWrapper,
        space: &Space,
        most: usize,
    ) -> Reply<Response> {
        self.indexes.ready().await?;
        let [claim, keep] =
            [CLAIM, space.keep_for.unwrap_or_default()].map(|it| it.as_millis() as i64);
        let parameters: &[Parameter] = &[
            (&&*space.path, Type::TEXT),
            (&(most as i64), Type::INT8),
            (&claim, Type::INT8),
            (&keep, Type::INT8),
        ];
        let (rows, mut reports) =
            (self.query(client, indexes::CLAIM, parameters).await?, Vec::new());
        for row in &rows {
            let (key, stamp): (&[u8], _) = (row.try_get(0)?, row.try_get(1)?);
            let bytes: Option<_> = row.try_get(2)?;
            reports.extend(bytes.map(|bytes| Report { key: key.into(), stamp, bytes }));
        }
        Ok(Response::Reports { reports, has_more: rows.len() == most })
    }

    pub(super) async fn settle(
        &self,
        client: &ClientWrapper,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let (taken, held): (Vec<_>, _) =
            trip.iter().partition(|it| matches!(it.action, Action::Settle { hold: None, .. }));
        for (statement, some) in [(indexes::REMOVE_REPORTS, taken), (indexes::HOLD_REPORTS, held)] {
            if !some.is_empty() {
                self.query(client, statement, &asked(&sorted(&some)).parameters()).await?;
            }
        }
        Ok(vec![Ok(Response::Done(true)); trip.len()])
    }
}
