//! Checks reports out, and settles them.
//!
//! Listeners skip the rows that others have locked, so the index of reports' times needs no
//! segments.

use tokio_postgres::types::Type;

use super::arrays::{Asked, Parameter, asked_in_order, lock_order};
use super::dialer::SqlConnection;
use super::sql::indexes;
use super::state::Postgres;
use crate::store::contract::{CHECKOUT, Checkout, Reply, Report, ReportPage, Settle, millis};

impl Postgres {
    pub(super) async fn check_out(
        &self,
        client: &SqlConnection,
        Checkout { space, most }: &Checkout,
    ) -> Reply<ReportPage> {
        self.index_tables.ready().await?;
        let (floor, began) = (self.floors.get(&space.path), self.server_time());
        let parameters: &[Parameter] = &[
            (&&*space.path, Type::TEXT),
            (&(*most as i64), Type::INT8),
            (&millis(CHECKOUT), Type::INT8),
            (&millis(space.keep_for.unwrap_or_default()), Type::INT8),
            (&floor, Type::TIMESTAMPTZ),
        ];
        let rows = self.query(client, indexes::CHECK_OUT, parameters).await?;
        let mut reports = Vec::new();
        for row in &rows {
            // With no value, its entry still lives and the report was only put off.
            if let Some(bytes) = row.try_get(2)? {
                let key: &[u8] = row.try_get(0)?;
                reports.push(Report { key: key.into(), stamp: row.try_get(1)?, bytes });
            }
        }
        let has_more = rows.len() == *most;
        if !has_more {
            self.floors.raise(&space.path, floor, began);
        }
        Ok(ReportPage { reports, has_more })
    }

    pub(super) async fn settle(&self, client: &SqlConnection, settles: &[&Settle]) -> Reply<()> {
        let rows = settles.iter().map(|Settle { entry, stamp, hold }| Asked {
            token: *stamp,
            span: *hold,
            ..Asked::about(entry)
        });
        let (taken, held): (Vec<_>, Vec<_>) = rows.partition(|row| row.span.is_none());
        for (statement, rows) in [(indexes::REMOVE_REPORTS, taken), (indexes::HOLD_REPORTS, held)] {
            if !rows.is_empty() {
                let arrays = asked_in_order(&rows, &lock_order(&rows));
                self.query(client, statement, &arrays.parameters()).await?;
            }
        }
        Ok(())
    }
}
