//! Reads bytes and raw JSON as `serde_json` does, and leaves what is rare to the library.

use rmp::Marker::{
    self, Array16, Array32, Bin8, Bin16, Bin32, F64, FixArray, FixMap, FixNeg, FixPos, FixStr, I8,
    I16, I32, I64, Map16, Map32, Str8, Str16, Str32, U8, U16, U32, U64,
};
use rmp::decode::{read_array_len, read_bin_len, read_f64, read_int, read_map_len, read_str_len};
use rmp_serde::decode::Error;
use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

/// `serde_json::value::RawValue` writes a struct of this name, and asks for a newtype of it.
const RAW_JSON: &str = "$serde_json::private::RawValue";

pub(in crate::store::codec) fn read<T: DeserializeOwned>(packed: &[u8]) -> Result<T, Error> {
    T::deserialize(&mut Unpacker(packed))
}

struct Unpacker<'a>(&'a [u8]);

/// The rest of a list or a map.
struct Items<'r, 'a> {
    reader: &'r mut Unpacker<'a>,
    left: u32,
}

impl<'a> Unpacker<'a> {
    fn marker(&self) -> Option<Marker> {
        self.0.first().copied().map(Marker::from_u8)
    }

    fn take(&mut self, bytes: u32) -> Result<&'a [u8], Error> {
        self.0.split_off(..bytes as usize).ok_or(Error::LengthMismatch(bytes))
    }

    fn items<T>(
        &mut self,
        count: u32,
        visit: impl FnOnce(&mut Items<'_, 'a>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut items = Items { reader: self, left: count };
        let value = visit(&mut items)?;
        if items.left == 0 { Ok(value) } else { Err(Error::LengthMismatch(count - items.left)) }
    }
}

/// Leaves a value with no parts to the library.
macro_rules! scalar {
    ($reader:ident.$method:ident($($argument:ident),+)) => {
        rmp_serde::Deserializer::new(&mut $reader.0).$method($($argument),+)
    };
    ($($method:ident),+) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
            scalar!(self.$method(visitor))
        }
    )+};
}

impl<'a> Deserializer<'a> for &mut Unpacker<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.marker() {
            Some(FixArray(_) | Array16 | Array32) => {
                let count = read_array_len(&mut self.0)?;
                self.items(count, |items| visitor.visit_seq(items))
            }
            Some(FixMap(_) | Map16 | Map32) => {
                let count = read_map_len(&mut self.0)?;
                self.items(count, |items| visitor.visit_map(items))
            }
            // As a list, or an `untagged` enum's text variant would take them.
            Some(Bin8 | Bin16 | Bin32) => {
                let count = read_bin_len(&mut self.0)?;
                SeqDeserializer::new(self.take(count)?.iter().copied()).deserialize_any(visitor)
            }
            // The library would make a buffer for each of these, which are most of a value.
            Some(FixPos(_) | U8 | U16 | U32 | U64) => visitor.visit_u64(read_int(&mut self.0)?),
            Some(FixNeg(_) | I8 | I16 | I32 | I64) => visitor.visit_i64(read_int(&mut self.0)?),
            Some(F64) => visitor.visit_f64(read_f64(&mut self.0)?),
            Some(FixStr(_) | Str8 | Str16 | Str32) => {
                let count = read_str_len(&mut self.0)?;
                visitor.visit_borrowed_str(str::from_utf8(self.take(count)?)?)
            }
            _ => scalar!(self.deserialize_any(visitor)),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.marker() {
            Some(Marker::Null) => scalar!(self.deserialize_option(visitor)),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            RAW_JSON => self.deserialize_any(visitor),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if !matches!(self.marker(), Some(FixMap(_))) {
            return scalar!(self.deserialize_enum(name, variants, visitor));
        }
        let count = read_map_len(&mut self.0)?;
        self.items(count, |items| visitor.visit_enum(MapAccessDeserializer::new(items)))
    }

    scalar!(deserialize_i128, deserialize_u128, deserialize_bytes, deserialize_byte_buf);

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string unit unit_struct
        seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'a> SeqAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        self.next_value_seed(seed).map(Some)
    }
}

impl<'a> MapAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(&mut *self.reader)
    }
}
