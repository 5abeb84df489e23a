//! The tags whose invalidation is under way. Each has a row with no value among the entries, which
//! lapses if its node dies. Its key is the tag's logged name, and its stamp is the owner.

use std::time::SystemTime;

use tokio_postgres::types::Type;

use super::arrays::{Arrays, Asked, asked, asked_in_order, lock_order, one_for_each_key};
use super::dialer::SqlConnection;
use super::sql;
use super::state::Postgres;
use crate::store::contract::{Conclude, Logged, Purge, Reply, Space, TIMEOUTS_PER_STEP, Token};

/// A table, a logged name and an owner.
type TagUnderWay<'a> = (&'a Space, Vec<u8>, Token);

fn tagged<'a>(space: &'a Space, logged: &Logged) -> TagUnderWay<'a> {
    (space, logged.name(), logged.owner)
}

impl Postgres {
    /// Logs the purges that are at their first step, and keeps the others under way.
    pub(super) async fn put_under_way(
        &self,
        client: &SqlConnection,
        purges: &[&Purge],
        deadline: SystemTime,
    ) -> Reply<()> {
        let (firsts, later): (Vec<&Purge>, _) = purges.iter().partition(|it| it.cursor.is_empty());
        if !firsts.is_empty() {
            let tags = Vec::from_iter(firsts.iter().map(|it| tagged(&it.space, &it.logged)));
            let rows = self.rows_of(&tags);
            let arrays = self.with_names(asked(&one_for_each_key(&rows)), &rows, deadline);
            self.query(client, sql::SET, &arrays.parameters()).await?;
        }
        if !later.is_empty() {
            let tags = Vec::from_iter(later.iter().map(|it| tagged(&it.space, &it.logged)));
            let rows = self.rows_of(&tags);
            let arrays = asked(&one_for_each_key(&rows));
            self.query(client, sql::KEEP_UNDER_WAY, &arrays.parameters()).await?;
        }
        Ok(())
    }

    pub(super) async fn conclude(
        &self,
        client: &SqlConnection,
        conclusions: &[&Conclude],
        deadline: SystemTime,
    ) -> Reply<()> {
        let tags = Vec::from_iter(conclusions.iter().map(|it| tagged(&it.space, &it.logged)));
        let rows = self.rows_of(&tags);
        // Of two for one tag, either may be its owner.
        let order = lock_order(&rows);
        let ended = self.with_names(asked_in_order(&rows, &order), &rows, deadline);
        let notices = conclusions.iter().map(|it| &it.notice[..]).collect();
        let notices = self.announcing(notices, deadline);
        self.transact(client, &[(sql::END_UNDER_WAY, &ended), (sql::ANNOUNCE, &notices)]).await?;
        self.has_logged.notify_one();
        Ok(())
    }

    fn rows_of<'a>(&'a self, tags: &'a [TagUnderWay<'_>]) -> Vec<Asked<'a>> {
        let span = Some(self.settings.timeout * TIMEOUTS_PER_STEP);
        let row = |(space, name, owner): &'a TagUnderWay<'_>| Asked {
            token: *owner,
            span,
            ..Asked::at(space, &self.tags_under_way, name)
        };
        tags.iter().map(row).collect()
    }

    /// Adds the other parameters of a statement that logs these rows' names.
    fn with_names<'a>(
        &'a self,
        arrays: Arrays<'a>,
        rows: &'a [Asked<'_>],
        deadline: SystemTime,
    ) -> Arrays<'a> {
        arrays
            .and(Type::TIMESTAMPTZ, deadline)
            .column(Type::BYTEA_ARRAY, rows, |row| row.full_key)
            .and(Type::TEXT, &self.tag_log)
    }
}
