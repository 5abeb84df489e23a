//! Makes one version's change to a value that another version of its type wrote.
//!
//! It compares three forms: what is *stored*, what this version has *seen* of that, and what it has
//! *made* of it. The result is the last, with what the first has and the second lacks.

use std::collections::HashMap;

use rmpv::ValueRef;

use super::fields::{FieldPath, PathSet, each_field, hash, path_to};

/// A list has lost an item with unknown fields and gained another, which may be the same item.
pub(super) struct Ambiguous;

pub(super) struct Merge<'a> {
    /// The fields to carry over.
    pub(super) unknown: &'a PathSet,
    /// The fields that only one of the stored and the seen form has.
    pub(super) unshared: &'a PathSet,
}

type Fields<'p, 'v> = HashMap<FieldPath, &'p ValueRef<'v>>;

fn by_path<'p, 'v>(fields: &'p [(ValueRef<'v>, ValueRef<'v>)], path: FieldPath) -> Fields<'p, 'v> {
    fields.iter().map(|(key, field)| (path_to(path, key), field)).collect()
}

impl Merge<'_> {
    pub(super) fn apply<'v>(
        &self,
        made: &mut ValueRef<'v>,
        (stored, seen): (&ValueRef<'v>, &ValueRef<'v>),
        path: FieldPath,
    ) -> Result<(), Ambiguous> {
        match (stored, seen, made) {
            (ValueRef::Map(stored), ValueRef::Map(seen), ValueRef::Map(made)) => {
                let (stored_fields, seen_fields) = (by_path(stored, path), by_path(seen, path));
                let mut written = PathSet::default();
                for (key, field) in made.iter_mut() {
                    let path = path_to(path, key);
                    written.insert(path);
                    if let (Some(stored), Some(seen)) =
                        (stored_fields.get(&path), seen_fields.get(&path))
                    {
                        self.apply(field, (stored, seen), path)?;
                    }
                }
                let is_carried = |path| self.unknown.contains(&path) && !written.contains(&path);
                made.extend(
                    stored.iter().filter(|(key, _)| is_carried(path_to(path, key))).cloned(),
                );
            }
            (ValueRef::Array(stored), ValueRef::Array(seen), ValueRef::Array(made)) => {
                self.apply_to_list(made, (stored, seen), path)?;
            }
            // A variant that this version reads as its `#[serde(other)]`, and has left alone.
            (ValueRef::String(stored), ValueRef::String(seen), ValueRef::String(made))
                if made == seen =>
            {
                *made = *stored;
            }
            _ => {}
        }
        Ok(())
    }

    fn apply_to_list<'v>(
        &self,
        made: &mut [ValueRef<'v>],
        (stored, seen): (&[ValueRef<'v>], &[ValueRef<'v>]),
        path: FieldPath,
    ) -> Result<(), Ambiguous> {
        let hashes = |items: &[ValueRef<'v>]| {
            Vec::from_iter(items.iter().map(|item| hash(item, path, self.unshared)))
        };
        let seen_hashes = hashes(seen);
        let (sources, targets) =
            (partners(&seen_hashes, &hashes(stored)), partners(&seen_hashes, &hashes(made)));
        let has_new_items = targets.iter().flatten().count() < made.len();
        let mut is_placed = vec![false; stored.len()];
        for ((seen, source), target) in seen.iter().zip(sources).zip(targets) {
            if let (Some(source), Some(target)) = (source, target) {
                self.apply(&mut made[target], (&stored[source], seen), path)?;
                is_placed[source] = true;
            }
        }

        let mut drops_fields = false;
        for (item, _) in stored.iter().zip(is_placed).filter(|(_, is_placed)| !is_placed) {
            each_field(item, path, &mut |path, _| drops_fields |= self.unknown.contains(&path));
        }
        if drops_fields && has_new_items { Err(Ambiguous) } else { Ok(()) }
    }
}

/// For each item of a list, its place in another. An equal item in the same place comes first, and
/// then one elsewhere. If the rest are in the same places in both, they have been changed there.
fn partners(before: &[u64], after: &[u64]) -> Vec<Option<usize>> {
    let stays = |at: &usize| before.get(*at).is_some() && before.get(*at) == after.get(*at);
    let mut free = HashMap::<u64, Vec<usize>>::new();
    for at in (0..after.len()).rev().filter(|at| !stays(at)) {
        free.entry(after[at]).or_default().push(at);
    }
    let find = |at| if stays(&at) { Some(at) } else { free.get_mut(&before[at])?.pop() };
    let mut partners = Vec::from_iter((0..before.len()).map(find));

    let mut changed = Vec::from_iter(free.into_values().flatten());
    changed.sort_unstable();
    if (0..before.len()).filter(|at| partners[*at].is_none()).eq(changed.iter().copied()) {
        for at in changed {
            partners[at] = Some(at);
        }
    }
    partners
}
