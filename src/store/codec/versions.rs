//! Values that another version of their type wrote, as during a deploy.
//!
//! A node finds out what another version wrote by encoding what it has decoded, and comparing the
//! two. A field that only its own encoding has was missing. One that only the stored bytes have is
//! unknown to it, and an atomic change copies that into its new value.

use std::collections::{BTreeSet, HashMap, HashSet};

use rmpv::ValueRef;
use rmpv::decode::read_value_ref;
use rmpv::encode::write_value_ref;

use super::fields::{PathSet, Paths, ROOT, each_field, hash, path_to};
use super::fingerprint::fingerprint;
use super::merge::Merge;
use super::packing::{Form, pack, too_large, unserializable};
use super::readable;
use super::value::{Encoded, FORMAT_1, FORMAT_2, MAX_VALUE_BYTES, Serde, unwrap, write};
use crate::{Error, ErrorKind};

/// The most names of unknown fields that are tried one by one.
const MOST_NAMES: usize = 64;

/// Whether `value`, which was decoded from `stored`, has a field that its writer did not have.
pub(crate) fn lacks_fields<V: Serde>(stored: &[u8], value: &V) -> bool {
    let (Some((_, stored)), Ok(print)) = (unwrap(stored), fingerprint(value)) else { return true };
    if !print.has_fields {
        return false;
    }
    let Ok(own) = write(value, &FORMAT_2) else { return true };
    let own = &own[FORMAT_2.len()..];
    let is_alike = stored.starts_with(own);
    if is_alike && print.skipped.is_empty() {
        return false;
    }

    let mut trailer = stored;
    let Ok(stored) = read_value_ref(&mut trailer) else { return true };
    if !is_alike && Paths::in_packed(own).is_none_or(|own| own.exceeds(&Paths::of(&stored))) {
        return true;
    }
    // A field that this version would leave out must be one that the writer had too.
    let skipped_there: HashSet<&str> = rmp_serde::from_slice(trailer).unwrap_or_default();
    let mut unseen = print.skipped;
    unseen.retain(|name| !skipped_there.contains(name));
    if !unseen.is_empty() {
        each_field(&stored, ROOT, &mut |_, key| {
            if let ValueRef::String(key) = key {
                unseen.remove(key.as_str().unwrap_or_default());
            }
        });
    }
    !unseen.is_empty()
}

/// `new`, with the fields of `stored` that decoding it as `old` has dropped.
pub(crate) fn keep_unknown_fields<V: Serde>(
    stored: &[u8],
    old: &V,
    new: Encoded<V>,
) -> Result<Encoded<V>, Error> {
    let (Some((format, mut stored_trailer)), Some((_, packed))) =
        (unwrap(stored), unwrap(&new.bytes))
    else {
        return Ok(new);
    };
    let seen = write(old, &FORMAT_2)?;
    let seen = &seen[FORMAT_2.len()..];
    if stored_trailer == seen {
        return Ok(new);
    }
    let header = &new.bytes[..new.bytes.len() - packed.len()];
    let (stored, seen) = (parse(&mut stored_trailer)?, parse(&mut &seen[..])?);
    let (stored_paths, seen_paths) = (Paths::of(&stored), Paths::of(&seen));
    let mut dropped = stored_paths.without(&seen_paths);
    let is_whole = if *format == FORMAT_1 {
        // Some types have other fields in that form, as an address has.
        let binary = pack(old, Form::Binary, &[], 2 * MAX_VALUE_BYTES)?.unwrap_or_default();
        dropped = stored_paths.without(&Paths::of(&parse(&mut &binary[..])?));
        dropped.is_empty()
    } else {
        // A hash map differs only in its order.
        dropped.is_empty() && hash(&stored, ROOT, &dropped) == hash(&seen, ROOT, &dropped)
    };
    let skipped_there: BTreeSet<&str> = rmp_serde::from_slice(stored_trailer).unwrap_or_default();
    if is_whole && skipped_there.is_empty() {
        return Ok(new);
    }

    let made = parse(&mut &packed[..])?;
    let unshared = dropped.iter().copied().chain(seen_paths.without(&stored_paths)).collect();
    let expected = fingerprint(&new.read_back).map_err(unserializable)?;
    // `None` if this version would read the result as another value than the one that it made.
    let carrying = |unknown: &PathSet| {
        let mut merged = made.clone();
        let merge = Merge { unknown, unshared: &unshared };
        merge.apply(&mut merged, (&stored, &seen), ROOT).map_err(|_| cannot_keep())?;
        let mut bytes = header.to_vec();
        write_value_ref(&mut bytes, &merged).map_err(unserializable)?;
        let read = readable::read::<V>(&bytes[header.len()..]).ok();
        let print = read.and_then(|read| fingerprint(&read).ok());
        Ok::<_, Error>(print.is_some_and(|it| it.hash == expected.hash).then_some(bytes))
    };
    let mut bytes = match carrying(&dropped)? {
        Some(bytes) => bytes,
        None if dropped.is_empty() => return Ok(new),
        // This version reads some of those fields after all, as it does one under an `alias`.
        None => {
            let mut unknown = PathSet::default();
            for paths in by_name(&stored, &dropped)? {
                if carrying(&paths)?.is_some() {
                    unknown.extend(paths);
                }
            }
            carrying(&unknown)?.ok_or_else(cannot_keep)?
        }
    };
    if bytes.len() - header.len() + FORMAT_2.len() > MAX_VALUE_BYTES {
        return Err(too_large("value", "32 MiB"));
    }

    let mut skipped = skipped_there;
    skipped.extend(expected.skipped);
    if !skipped.is_empty() {
        rmp_serde::encode::write(&mut bytes, &skipped).map_err(unserializable)?;
    }
    Ok(Encoded { bytes, read_back: new.read_back })
}

/// Takes a value off the front of `packed`.
fn parse<'a>(packed: &mut &'a [u8]) -> Result<ValueRef<'a>, Error> {
    read_value_ref(packed).map_err(unserializable)
}

/// Groups these paths of a value by their last keys.
fn by_name(value: &ValueRef<'_>, paths: &PathSet) -> Result<Vec<PathSet>, Error> {
    let mut groups = HashMap::<_, PathSet>::new();
    each_field(value, ROOT, &mut |path, key| {
        if paths.contains(&path) {
            groups.entry(path_to(ROOT, key)).or_default().insert(path);
        }
    });
    if groups.len() > MOST_NAMES {
        return Err(cannot_keep());
    }
    Ok(groups.into_values().collect())
}

fn cannot_keep() -> Error {
    let cause = "the stored value has fields that this version of its type lacks, and the change \
                 leaves no way to tell where they now belong";
    Error::new(ErrorKind::Codec, cause)
}
