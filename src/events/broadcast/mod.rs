//! The way from a write to those who hear everything.
//!
//! 1. Under its shard's lock, a write stages its event in its thread's stripe.
//! 2. After unlocking, it wakes the subscribers that wait.
//! 3. A subscriber that needs events sends all that is staged, as a batch on the channel. So does
//!    a write that fills its stripe, and bulk work.
//!
//! No timer is involved, so a lone event leaves at once, and batches grow only while subscribers
//! are busy. A write stages and then looks at `AWAITED`. A subscriber sets that and then looks for
//! what is staged. So one of the two sees the other.
//!
//! Lock order: the channel, then stripes or the backlogs, then a subscriber. No key or value
//! is cloned or dropped under any of them.

mod batch;
mod channel;
mod sender;
mod stripes;
mod subscriber;
mod subscription;

pub(super) use sender::Broadcast;
pub(super) use subscription::Subscription;
