//! Values on their way to the store and back. What comes back may have been written by another
//! version of the table's types, or of its `tags_by`.

use super::node::Node;
use crate::stats::Counter;
use crate::store::codec::{self, Encoded, Envelope, Serde};
use crate::store::contract::{Digest, Doubted, Lookup, ReadMode, Stored};
use crate::tags::MAX_TAGS;
use crate::{Error, ErrorKind, Key, Value};

/// What this node makes of a stored value.
pub(super) enum Decoded<V> {
    Usable(Usable<V>),
    /// It lacks a tag or a field that this node would have given it.
    Incomplete(Doubted),
    Unreadable,
}

pub(super) struct Usable<V> {
    pub(super) value: V,
    /// Its tags that this node does not know of. A copy would outlast their invalidation.
    pub(super) foreign_tags: Vec<Digest>,
}

fn too_many_tags() -> Error {
    Error::new(ErrorKind::TooLarge, "the entry has over 64 tags, or a tag over 1 KiB")
}

impl<K: Key + Serde, V: Value + Serde> Node<K, V> {
    pub(super) fn encode(&self, key: &K, value: &V, is_loaded: bool) -> Result<Encoded<V>, Error> {
        self.encode_with(key, value, is_loaded, &[])
    }

    /// For an atomic change. It keeps the fields and tags of the old value that this node lacks.
    pub(super) fn encode_over(
        &self,
        key: &K,
        value: &V,
        (stored, old): (&Stored, &Usable<V>),
    ) -> Result<Encoded<V>, Error> {
        let new = self.encode_with(key, value, false, &old.foreign_tags)?;
        codec::keep_unknown_fields(&stored.bytes, &old.value, new)
    }

    fn encode_with(
        &self,
        key: &K,
        value: &V,
        is_loaded: bool,
        foreign_tags: &[Digest],
    ) -> Result<Encoded<V>, Error> {
        let tags = self.tags(key, value)?;
        let mut digests = Vec::from_iter(tags.iter().map(|tag| self.store.digest(tag)));
        let foreign = Vec::from_iter(foreign_tags.iter().filter(|it| !digests.contains(it)));
        digests.extend(foreign);
        if digests.len() > MAX_TAGS {
            return Err(too_many_tags());
        }
        let is_reloadable = is_loaded || self.space.has_loader;
        let encoded = codec::encode_value(value, Envelope { digests: &digests, is_reloadable })?;
        if self.tags(key, &encoded.read_back)? != tags {
            let cause = "`tags_by` gives other tags once the value has been stored and read back";
            return Err(Error::new(ErrorKind::Codec, cause));
        }
        Ok(encoded)
    }

    fn tags(&self, key: &K, value: &V) -> Result<Vec<String>, Error> {
        let engine = self.space.is_tagged.then(|| self.engine.upgrade()).flatten();
        match engine.as_ref().and_then(|engine| engine.tagging.as_ref()) {
            Some(tagging) => (tagging.tags_of)(key, value).ok_or_else(too_many_tags),
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn decode(&self, key: &K, stored: &Stored) -> Decoded<V> {
        let Some(value) = codec::decode_value(&stored.bytes) else {
            self.note_unreadable::<V>("value");
            return Decoded::Unreadable;
        };
        let Envelope { digests, is_reloadable } = Envelope::of(&stored.bytes);
        let is_reloadable = is_reloadable || self.space.has_loader;
        let incomplete = Decoded::Incomplete(Doubted { stamp: stored.stamp, is_reloadable });
        // An invalidation of a tag that the value was stored without would not find it.
        let Ok(tags) = self.tags(key, &value) else { return incomplete };
        let own = Vec::from_iter(tags.iter().map(|tag| self.store.digest(tag)));
        if !own.iter().all(|digest| digests.contains(digest)) {
            return incomplete;
        }
        // A written value has no source to ask, so serde's defaults stand for its missing fields.
        if is_reloadable && codec::lacks_fields(&stored.bytes, &value) {
            return incomplete;
        }
        let foreign_tags = digests.iter().filter(|it| !own.contains(it)).copied().collect();
        Decoded::Usable(Usable { value, foreign_tags })
    }

    /// The key's live entry, with its value if this node can read that.
    pub(super) async fn peek(&self, key: &K) -> Result<Option<(Stored, Option<V>)>, Error> {
        let found = self.read_one(&self.entry(key)?, ReadMode::Peek).await?;
        let Lookup::Value(stored) = found else { return Ok(None) };
        Ok(match self.decode(key, &stored) {
            Decoded::Usable(usable) => Some((stored, Some(usable.value))),
            Decoded::Unreadable => Some((stored, None)),
            Decoded::Incomplete(_) => None,
        })
    }

    pub(super) fn note_unreadable<T>(&self, what: &str) {
        tracing::warn!(
            table = &*self.name,
            expected = std::any::type_name::<T>(),
            "a stored {what} does not decode, and counts as a miss; has its type changed?"
        );
        self.count(Counter::DecodeErrors, 1);
    }
}
