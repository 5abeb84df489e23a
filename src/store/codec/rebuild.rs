//! Makes an owned key from a borrowed one, which offers nothing but `Hash` and `Eq`.
//!
//! A key and its borrowed form hash alike, and a derived `Hash` writes the fields in the order in
//! which a derived `Deserialize` reads them. So what a hasher was given can be read back as a key.
//! Rust does not promise the shape of that, so the result is only a guess until `Eq` confirms it.

use std::hash::Hasher;

use serde::de::value::Error;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer,
    MapAccess, SeqAccess, VariantAccess, Visitor,
};

/// It ends a hashed `str`. No UTF-8 text has this byte.
const END_OF_TEXT: u8 = 0xFF;

pub(crate) fn rebuild_key<K: DeserializeOwned>(
    hash: &dyn Fn(&mut dyn Hasher),
    is_right: &dyn Fn(&K) -> bool,
) -> Option<K> {
    let mut writes = HashWrites::default();
    hash(&mut writes);
    [false, true].into_iter().find_map(|takes_other_reading| {
        K::deserialize(&mut Replay { writes: &writes, at: 0, takes_other_reading })
            .ok()
            .filter(is_right)
    })
}

#[derive(Default)]
struct HashWrites {
    bytes: Vec<u8>,
    /// Where each write ended.
    ends: Vec<usize>,
    /// Where each `usize` began. Lengths and enums' variants are written so.
    sizes: Vec<usize>,
}

impl Hasher for HashWrites {
    fn write(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.ends.push(self.bytes.len());
    }

    fn write_usize(&mut self, size: usize) {
        self.sizes.push(self.bytes.len());
        self.write(&size.to_ne_bytes());
    }

    fn finish(&self) -> u64 {
        0
    }
}

struct Replay<'a> {
    writes: &'a HashWrites,
    at: usize,
    /// A hash does not show whether a path has a root, or whether a number is an array's length.
    takes_other_reading: bool,
}

fn unreadable() -> Error {
    Error::custom("the key does not hash as it is serialized")
}

impl<'a> Replay<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.writes.bytes[self.at..]
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        let bytes = self.rest().get(..length).ok_or_else(unreadable)?;
        self.at += length;
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.take(N)?.try_into().map_err(|_| unreadable())
    }

    fn peek_size(&self) -> Option<usize> {
        self.writes.sizes.binary_search(&self.at).ok()?;
        self.rest().first_chunk().copied().map(usize::from_ne_bytes)
    }

    fn size(&mut self) -> Option<usize> {
        self.peek_size().inspect(|_| self.at += size_of::<usize>())
    }

    /// Each item takes a byte at least, which bounds the work on a wrong guess.
    fn length(&mut self) -> Result<usize, Error> {
        self.size().filter(|length| *length <= self.rest().len()).ok_or_else(unreadable)
    }

    /// A `str` is one write and `END_OF_TEXT`. A path is a write for each part, and a `usize`.
    fn text(&mut self) -> Result<String, Error> {
        let HashWrites { bytes, ends, sizes } = self.writes;
        let next_size = sizes.get(sizes.partition_point(|size| *size < self.at));
        let before_size = &bytes[self.at..next_size.copied().unwrap_or(bytes.len())];
        let mut text = Vec::new();
        if let Some(length) = before_size.iter().position(|byte| *byte == END_OF_TEXT) {
            text.extend(&self.take(length + 1)?[..length]);
        } else {
            let mut ends = ends[ends.partition_point(|end| *end <= self.at)..].iter();
            text.extend(self.takes_other_reading.then_some(b'/'));
            while self.size().is_none() {
                text.extend(self.take(ends.next().ok_or_else(unreadable)? - self.at)?);
                text.extend(self.peek_size().is_none().then_some(b'/'));
            }
        }
        String::from_utf8(text).map_err(|_| unreadable())
    }

    fn items<'b>(&'b mut self, left: usize) -> HashedItems<'b, 'a> {
        HashedItems { replay: self, left }
    }
}

macro_rules! integers {
    ($($method:ident $visit:ident $integer:ty,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(<$integer>::from_ne_bytes(self.array()?))
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Replay<'_> {
    type Error = Error;

    integers! {
        deserialize_u8 visit_u8 u8,
        deserialize_u16 visit_u16 u16,
        deserialize_u32 visit_u32 u32,
        deserialize_u128 visit_u128 u128,
        deserialize_i8 visit_i8 i8,
        deserialize_i16 visit_i16 i16,
        deserialize_i32 visit_i32 i32,
        deserialize_i128 visit_i128 i128,
    }

    serde::forward_to_deserialize_any!(f32 f64 identifier ignored_any);

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(unreadable())
    }

    /// Serde asks for a `usize` in this way too, whatever its width.
    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.size() {
            Some(size) => visitor.visit_u64(size as u64),
            None => visitor.visit_u64(u64::from_ne_bytes(self.array()?)),
        }
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.size() {
            Some(size) => visitor.visit_i64(size.cast_signed() as i64),
            None => visitor.visit_i64(i64::from_ne_bytes(self.array()?)),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.array()? != [0])
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let code = u32::from_ne_bytes(self.array()?);
        visitor.visit_char(char::from_u32(code).ok_or_else(unreadable)?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.text()?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.length()?;
        visitor.visit_bytes(self.take(length)?)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.size().ok_or_else(unreadable)? {
            0 => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.length()?;
        visitor.visit_seq(self.items(length))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.length()?;
        visitor.visit_map(self.items(length))
    }

    /// Serde takes an array for a tuple, but an array hashes its length.
    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if self.peek_size() == Some(length) && !self.takes_other_reading {
            self.size();
        }
        visitor.visit_seq(self.items(length))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(self.items(length))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(self.items(fields.len()))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // An only variant is not hashed.
        let number = if variants.len() > 1 { self.size().ok_or_else(unreadable)? } else { 0 };
        visitor.visit_enum(Variant { replay: self, number })
    }
}

struct HashedItems<'a, 'b> {
    replay: &'a mut Replay<'b>,
    left: usize,
}

impl<'de> SeqAccess<'de> for HashedItems<'_, '_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.replay).map(Some)
    }
}

impl<'de> MapAccess<'de> for HashedItems<'_, '_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(&mut *self.replay)
    }
}

struct Variant<'a, 'b> {
    replay: &'a mut Replay<'b>,
    number: usize,
}

impl<'de> EnumAccess<'de> for Variant<'_, '_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(self.number.into_deserializer())?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, '_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.replay)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.replay.items(length))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(self.replay.items(fields.len()))
    }
}
