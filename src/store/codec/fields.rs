//! Where the fields of some MessagePack are, whatever type wrote it.

use std::collections::{HashMap, HashSet};

use foldhash::fast::RandomState;
use rmpv::ValueRef;
use rmpv::decode::read_value_ref;

use super::fingerprint::mix;

/// Stands for the keys that lead to a part of a value. All the items of a list have one path.
pub(super) type FieldPath = u64;
pub(super) type PathSet = HashSet<FieldPath, RandomState>;

pub(super) const ROOT: FieldPath = 0;

pub(super) fn path_to(parent: FieldPath, key: &ValueRef<'_>) -> FieldPath {
    match key {
        // The order counts in a key: `(1, 2)` and `(2, 1)` are two.
        ValueRef::Array(parts) => parts.iter().fold(mix((parent, parts.len())), path_to),
        ValueRef::Map(parts) => {
            parts.iter().fold(mix(parent), |path, (name, part)| path_to(path_to(path, name), part))
        }
        _ => mix((parent, hash(key, ROOT, &PathSet::default()))),
    }
}

/// A hash of the part at `path`, without the fields in `ignored`. It leaves out the order of lists
/// and maps, since a hash set comes back in another.
pub(super) fn hash(part: &ValueRef<'_>, path: FieldPath, ignored: &PathSet) -> u64 {
    match part {
        ValueRef::Map(fields) => {
            let fields = fields.iter().map(|(key, field)| (path_to(path, key), field));
            let known = fields.filter(|(path, _)| !ignored.contains(path));
            known.map(|(path, it)| mix((path, hash(it, path, ignored)))).fold(1, u64::wrapping_add)
        }
        ValueRef::Array(items) => {
            items.iter().map(|item| mix(hash(item, path, ignored))).fold(2, u64::wrapping_add)
        }
        ValueRef::Nil => 0,
        ValueRef::Boolean(it) => mix(("bool", it)),
        ValueRef::Integer(it) => mix((it.as_i64(), it.as_u64())),
        ValueRef::F32(it) => mix(("f32", it.to_bits())),
        ValueRef::F64(it) => mix(("f64", it.to_bits())),
        ValueRef::String(it) => mix(("str", it.as_bytes())),
        ValueRef::Binary(it) => mix(("bytes", it)),
        ValueRef::Ext(kind, it) => mix((kind, it)),
    }
}

/// Shows `visit` each field in the part at `path`, at any depth, with its key.
pub(super) fn each_field<'a>(
    part: &ValueRef<'a>,
    path: FieldPath,
    visit: &mut impl FnMut(FieldPath, &ValueRef<'a>),
) {
    match part {
        ValueRef::Map(fields) => {
            for (key, field) in fields {
                let path = path_to(path, key);
                visit(path, key);
                each_field(field, path, visit);
            }
        }
        ValueRef::Array(items) => items.iter().for_each(|item| each_field(item, path, visit)),
        _ => {}
    }
}

/// How many fields a value has at each path.
pub(super) struct Paths(HashMap<FieldPath, usize, RandomState>);

impl Paths {
    pub(super) fn of(value: &ValueRef<'_>) -> Self {
        let mut counts = HashMap::default();
        each_field(value, ROOT, &mut |path, _| *counts.entry(path).or_default() += 1);
        Self(counts)
    }

    pub(super) fn in_packed(mut packed: &[u8]) -> Option<Self> {
        read_value_ref(&mut packed).ok().map(|value| Self::of(&value))
    }

    /// Whether this has a field that the other lacks.
    pub(super) fn exceeds(&self, other: &Self) -> bool {
        self.0.iter().any(|(path, count)| other.0.get(path) < Some(count))
    }

    /// The paths that the other has nowhere.
    pub(super) fn without(&self, other: &Self) -> PathSet {
        self.0.keys().filter(|path| !other.0.contains_key(path)).copied().collect()
    }
}
