//! Sizing a hash table, and going through one, with its safe methods alone.

use hashbrown::raw::RawTable;

use crate::hash::KeyHash;

/// A table with fewer buckets is one group of them, and so has no tombstones.
const LEAST_BUCKETS: usize = 16;
/// A table of no more bytes is not worth shrinking, since one key could then make it allocate.
const SMALL_BYTES: usize = 1_024;

/// The hash of each item. The safe ways through a table are to clone its items or to move them, and
/// this runs no user code.
pub(crate) fn hashes_of<T>(table: &mut RawTable<T>, hash_of: fn(&T) -> KeyHash) -> Vec<KeyHash> {
    let mut hashes = Vec::with_capacity(table.len());
    rebuild(table, capacity_of(table.buckets()), |item| {
        hashes.push(hash_of(item));
        hash_of(item)
    });
    hashes
}

/// Keeps a table between a third and three quarters full. Left alone it would never shrink, and
/// would double when tombstones fill it, at a moment that has nothing to do with its length.
#[inline]
pub(crate) fn fit<T>(table: &mut RawTable<T>, hash_of: fn(&T) -> KeyHash) {
    let (len, buckets) = (table.len(), table.buckets());
    let wanted = if len * 3 < buckets && buckets * size_of::<T>() > SMALL_BYTES {
        if len == 0 { 0 } else { (len * 4).div_ceil(3).next_power_of_two().max(4) }
    } else if buckets < LEAST_BUCKETS {
        return;
    } else if len * 4 > buckets * 3 {
        buckets * 2
    } else {
        buckets
    };
    if wanted != buckets || len == table.capacity() && len > 0 {
        rebuild(table, capacity_of(wanted), hash_of);
    }
}

/// How many items hashbrown puts in this many buckets.
fn capacity_of(buckets: usize) -> usize {
    if buckets < LEAST_BUCKETS { buckets.saturating_sub(1) } else { buckets / 8 * 7 }
}

#[cold]
fn rebuild<T>(table: &mut RawTable<T>, capacity: usize, mut hash_of: impl FnMut(&T) -> KeyHash) {
    for item in std::mem::replace(table, RawTable::with_capacity(capacity)) {
        table.insert(hash_of(&item).wide(), item, |_| unreachable!("it has room for all"));
    }
}

/// The bytes that a table has allocated and its items do not take.
pub(crate) fn spare_bytes<T>(table: &RawTable<T>) -> usize {
    table.allocation_info().1.size() - table.len() * size_of::<T>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fitted_table_is_never_far_from_its_length_as_keys_come_and_go() {
        let (mut table, mut oldest, mut newest) = (RawTable::<[u64; 8]>::new(), 0, 0);
        let hash_of = |item: &[u64; 8]| KeyHash::fold(item[0]);
        for wanted in [3_000, 700, 1_500, 20, 0] {
            for _ in 0..20_000 {
                if table.len() < wanted {
                    let item = [newest; 8];
                    table.insert(hash_of(&item).wide(), item, |item| hash_of(item).wide());
                    newest += 1;
                } else if oldest < newest {
                    let hash = KeyHash::fold(oldest).wide();
                    assert!(table.remove_entry(hash, |item| item[0] == oldest).is_some());
                    oldest += 1;
                }
                fit(&mut table, hash_of);
                let (len, buckets) = (table.len(), table.buckets());
                assert!(buckets <= 16 || (buckets / 3..=buckets * 3 / 4).contains(&len));
            }
        }
    }
}
