//! `retain_keys`, which leaves the loads of other keys alone.
//!
//! It first goes through every shard. Meanwhile a load of a rejected key may begin in a shard that
//! it has passed, and read an entry that it has yet to remove. So it then goes through the keys of
//! the loads that began meanwhile, in rounds, until a round rejects none. Traffic could keep that
//! going, so no load is kept that begins during the last round, which is short.

use std::iter::from_fn;

use super::sweeps::LoadLog;
use super::{Engine, LinkScope};
use crate::events::Burst;
use crate::hash::KeyHash;
use crate::pace::finishing;
use crate::{Key, Value};

const ROUNDS: usize = 8;

impl<K: Key, V: Value> Engine<K, V> {
    /// Whether a load that begins now may be kept. The caller holds its shard's lock.
    #[inline]
    pub(crate) fn admits_load(&self, hash: KeyHash) -> bool {
        self.sweeps.log_load(hash)
    }

    /// Gives steps as `clear` does.
    pub(crate) fn retain_keys(
        &self,
        mut keep: impl FnMut(&K) -> bool,
    ) -> impl Iterator<Item = usize> {
        let telling = self.will_tell(LinkScope::WholeTable);
        let log = scopeguard::guard(self.sweeps.open_log(), move |log| {
            self.sweeps.drop_log(&log);
            drop(telling);
        });
        let mut shards = self.shard_numbers();
        finishing(from_fn(move || {
            let shard = shards.next()?;
            let keys = self.write_shard(shard).all_keys();
            self.delete_rejected_keys(&keys, &mut keep, self.burst());
            if shards.is_empty() {
                self.retain_logged(&log, &mut keep);
            }
            Some(keys.len())
        }))
    }

    /// It does not yield, since more loads would begin meanwhile.
    fn retain_logged(&self, log: &LoadLog, keep: &mut impl FnMut(&K) -> bool) {
        for round in 1..=ROUNDS {
            let (mut keys, mut is_any_gone) = (Vec::new(), false);
            for hash in log.take(round == ROUNDS) {
                let before = keys.len();
                self.write(hash).keys_with(hash, &mut keys);
                // It may have been one to reject, and have been read before it left.
                is_any_gone |= keys.len() == before;
            }
            if !self.delete_rejected_keys(&keys, keep, self.burst()) && !is_any_gone {
                return;
            }
        }
    }

    /// Says whether `keep` rejected any.
    fn delete_rejected_keys(
        &self,
        keys: &[(KeyHash, K)],
        keep: &mut impl FnMut(&K) -> bool,
        burst: Burst,
    ) -> bool {
        let mut has_rejected = false;
        for (hash, key) in keys.iter().filter(|(_, key)| !keep(key)) {
            self.write(*hash).in_burst(burst).delete_unseen(*hash, key);
            has_rejected = true;
        }
        has_rejected
    }
}
