//! The entries that expire in the store.
//!
//! A *report* is a second copy of an entry that has a deadline, named by its key and stamp. The
//! change that stores a value writes its report, and the change that ends a live value removes it.
//! So a report whose value is not live is for an entry that expired.
//!
//! A listener *checks out* due reports for 5 s, and renews the one that it is working on. It takes
//! as many as it can get through in 100 ms, and gives back the rest. A checkout looks at the entry
//! in the same atomic step. If the value still lives, its report only gets a later time.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::{Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::coop;

use super::SharedTable;
use super::checkouts::Checkouts;
use crate::stats::Counter;
use crate::store::codec::{decode_reported_key, decode_value};
use crate::store::contract::Report;
use crate::{Error, ErrorKind, Key, Value};

type Decode<K, V> = Box<dyn Fn(&Report) -> Option<(K, V)> + Send + Sync>;

/// A listener for the entries that expire in a store. Each goes to one listener in the fleet.
///
/// An entry counts as taken when its listener asks for the next, or calls [`ack`](Self::ack). If the
/// listener is dropped first, as when its task panics, another gets the entry at once. If its
/// process dies or is cut off, that takes about 5 s. An entry that a listener cannot decode is left
/// for another.
///
/// Each listener gets entries roughly in the order of their deadlines, and a slow one holds up only
/// the entry that it is working on. An entry whose limit was zero counts as deleted, and is not
/// reported.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), ebbcache::Error> {
/// use std::time::Duration;
/// let store = ebbcache::Store::memory();
/// let builder = ebbcache::Table::<u32, String>::builder().name("logins");
/// let logins = builder.report_expirations(Duration::from_secs(3_600)).build_shared(&store).await?;
/// logins.set_with(7, "dover".into(), Duration::from_secs(60)).await?;
/// let mut ended = logins.expirations()?;
/// assert_eq!(ended.recv().await, Some((7, "dover".into())));
/// # Ok(()) }
/// ```
pub struct Expirations<K, V> {
    checkouts: Checkouts,
    table: Arc<str>,
    decode: Decode<K, V>,
}

impl<K, V> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    /// A new listener for this table's expired entries, including those that expired while nobody
    /// listened. Listeners share the work, on one node as on many.
    ///
    /// It fails with `Config` unless the table was built with
    /// [`report_expirations`](crate::Builder::report_expirations), and with `NoRuntime` outside
    /// Tokio.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use std::time::Duration;
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("logins");
    /// let builder = builder.report_expirations(Duration::from_secs(3_600));
    /// let logins = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// logins.set_with(1, 7, Duration::from_millis(10)).await?;
    /// let mut ended = logins.expirations()?;
    /// assert_eq!(ended.recv().await, Some((1, 7)));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn expirations(&self) -> Result<Expirations<K, V>, Error> {
        let node = self.node.clone();
        if node.space.keep_for.is_none() {
            return Err(node.lacks("expirations", "report_expirations"));
        }
        let no_runtime = || Error::new(ErrorKind::NoRuntime, "expirations need a Tokio runtime");
        let runtime = self.copies.table.engine.tasks.runtime().ok_or_else(no_runtime)?;
        let checkouts = Checkouts::new(&node.store, &node.space, &runtime);
        let decode = move |report: &Report| {
            let entry = decode_reported_key(&report.key).zip(decode_value(&report.bytes));
            node.count(Counter::DecodeErrors, entry.is_none().into());
            entry
        };
        Ok(Expirations { checkouts, table: self.node.name.clone(), decode: Box::new(decode) })
    }
}

impl<K, V> Expirations<K, V> {
    /// The next expired key and its last value, or `None` once the store is closed. It waits
    /// through an outage, and cancelling it loses nothing.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use std::time::Duration;
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("logins");
    /// let builder = builder.report_expirations(Duration::from_secs(3_600));
    /// let logins = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// logins.set_with(1, 7, Duration::from_millis(10)).await?;
    /// let mut ended = logins.expirations()?;
    /// assert_eq!(ended.recv().await, Some((1, 7)));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn recv(&mut self) -> Option<(K, V)> {
        self.next().await
    }

    /// Takes the entry that [`recv`](Self::recv) gave last, so that no other listener gets it. A
    /// loop needs this only where it stops, since the next `recv` does the same.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use std::time::Duration;
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("logins");
    /// let builder = builder.report_expirations(Duration::from_secs(3_600));
    /// let logins = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// logins.set_with(1, 7, Duration::from_millis(10)).await?;
    /// let mut ended = logins.expirations()?;
    /// assert_eq!(ended.recv().await, Some((1, 7)));
    /// ended.ack();
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn ack(&mut self) {
        self.checkouts.take_current();
    }
}

impl<K, V> Stream for Expirations<K, V> {
    type Item = (K, V);

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<(K, V)>> {
        loop {
            let budget = ready!(coop::poll_proceed(cx));
            let Some(report) = ready!(self.checkouts.poll_next(cx)) else {
                return Poll::Ready(None);
            };
            budget.made_progress();
            if let Some(entry) = (self.decode)(&report) {
                return Poll::Ready(Some(entry));
            }
            // It comes round until another listener takes it, so this is said once.
            if self.checkouts.pass_current() {
                let (table, expected) = (&*self.table, std::any::type_name::<(K, V)>());
                tracing::warn!(
                    table,
                    expected,
                    "a report does not decode, and is left for another"
                );
            }
        }
    }
}

impl<K, V> fmt::Debug for Expirations<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Expirations").finish_non_exhaustive()
    }
}
