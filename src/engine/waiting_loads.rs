//! What the callers that wait for a flight may ask of the queue in which its load waits.

use crate::sync::AtomicU64;

/// A table's load queue, without the type of its loads, which belongs to the layer above.
///
/// Each `place` is a flight's `queued_at`.
pub(crate) trait WaitingLoads: Send + Sync {
    /// Whether loads that wait together make one batch.
    fn merges(&self) -> bool;

    /// Starts a load with no turn, now or when it enters, since one that has a turn waits for it.
    fn hurry(&self, place: &AtomicU64);

    /// Lets a load that a nested one has joined go without a long wait for company. It still needs
    /// a turn.
    fn end_window_of(&self, place: &AtomicU64);

    /// For a caller that has joined a load, which may be a refresh.
    fn note_awaited(&self, place: &AtomicU64);

    /// For the last caller to leave a flight. A load that nobody waits for need not run.
    fn drop_if_deserted(&self, place: &AtomicU64);
}
