//! The embedded store's reports, in the order in which they fall due.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::record::Record;
use crate::Entry;
use crate::store::contract::{
    CHECKOUT, EncodedKey, EntryId, Report, ReportId, ReportPage, Settle, Space, Token,
};

struct Filed {
    record: Record,
    forgotten: Instant,
}

/// One table's reports.
#[derive(Default)]
struct Ledger {
    by_due: BTreeMap<(Instant, ReportId), Filed>,
    dues: BTreeMap<ReportId, Instant>,
    /// Tells listeners that the first report is due sooner.
    sooner: watch::Sender<()>,
}

impl Ledger {
    fn insert(&mut self, id: ReportId, due: Instant, filed: Filed) {
        if self.first_due().is_none_or(|first| due < first) {
            self.sooner.send_replace(());
        }
        self.dues.insert(id.clone(), due);
        self.by_due.insert((due, id), filed);
    }

    fn remove(&mut self, id: ReportId) -> Option<Filed> {
        let due = self.dues.remove(&id)?;
        self.by_due.remove(&(due, id))
    }

    fn first_due(&self) -> Option<Instant> {
        self.by_due.first_key_value().map(|((due, _), _)| *due)
    }

    fn pop_if(&mut self, is_wanted: impl Fn(Instant, &Filed) -> bool) -> Option<(ReportId, Filed)> {
        let first = self.by_due.first_entry().filter(|it| is_wanted(it.key().0, it.get()))?;
        let ((_, id), filed) = first.remove_entry();
        self.dues.remove(&id);
        Some((id, filed))
    }
}

#[derive(Default)]
pub(super) struct Reports(HashMap<Arc<str>, Ledger>);

impl Reports {
    fn ledger(&mut self, space: &Space) -> &mut Ledger {
        self.0.entry(space.path.clone()).or_default()
    }

    /// Gives a live value its report, if its life has an end and its table has reports.
    pub(super) fn file(&mut self, entry: &EntryId, record: Record, life: Option<Duration>) {
        let Some(keep_for) = entry.space.keep_for else { return };
        let ledger = self.ledger(&entry.space);
        let id = (entry.key.clone(), record.stamp);
        let now = Instant::now();
        ledger.remove(id.clone());
        // With no listener, nothing else would drop the reports that are past keeping.
        while ledger.pop_if(|_, filed| filed.forgotten <= now).is_some() {}
        if let Some(life) = life {
            ledger.insert(id, now + life, Filed { record, forgotten: now + life + keep_for });
        }
    }

    pub(super) fn remove(&mut self, path: &str, key: &EncodedKey, stamp: Token) {
        if let Some(ledger) = self.0.get_mut(path) {
            ledger.remove((key.clone(), stamp));
        }
    }

    /// `look` gives a key's live entry.
    pub(super) fn check_out(
        &mut self,
        space: &Space,
        most: usize,
        look: impl Fn(&EncodedKey) -> Option<Entry<Record>>,
    ) -> ReportPage {
        let ledger = self.ledger(space);
        let now = Instant::now();
        let mut reports = Vec::new();
        while reports.len() < most
            && let Some(((key, stamp), filed)) = ledger.pop_if(|due, _| due <= now)
        {
            let due = match look(&key).filter(|live| live.value.stamp == stamp) {
                Some(live) => live.expires_at.filter(|due| now < *due).unwrap_or(now + CHECKOUT),
                None if filed.forgotten <= now => continue,
                None => {
                    let bytes = filed.record.bytes.to_vec();
                    reports.push(Report { key: key.clone(), stamp, bytes });
                    now + CHECKOUT
                }
            };
            ledger.insert((key, stamp), due, filed);
        }
        ReportPage { reports, has_more: false }
    }

    pub(super) fn settle(&mut self, Settle { entry, stamp, hold }: &Settle) {
        let ledger = self.ledger(&entry.space);
        let id = (entry.key.clone(), *stamp);
        if let Some(filed) = ledger.remove(id.clone())
            && let Some(hold) = hold
        {
            ledger.insert(id, Instant::now() + *hold, filed);
        }
    }

    pub(super) fn next_due(&mut self, space: &Space) -> impl Future<Output = ()> + use<> {
        let ledger = self.ledger(space);
        let mut sooner = ledger.sooner.subscribe();
        let due = ledger.first_due();
        async move {
            tokio::select! {
                _ = sooner.changed() => {}
                Some(()) = OptionFuture::from(due.map(sleep_until)) => {}
            }
        }
    }
}
