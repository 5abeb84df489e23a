//! Tells whether two values are alike, for types that need not have `PartialEq`.
//!
//! It hashes all that a value shows to serde. The order of a sequence or a map is left out, since
//! a hash set comes back in another. `Some` is left out too, as both stored formats leave it out.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use rmp_serde::encode::Error;
use serde::ser::{self, Serialize, Serializer};

type Print = Result<u64, Error>;

pub(super) fn fingerprint(value: &(impl Serialize + ?Sized)) -> Print {
    value.serialize(Printer)
}

fn mix(parts: impl Hash) -> u64 {
    FixedState::default().hash_one(parts)
}

struct Printer;

/// A compound's fingerprint so far.
struct Parts {
    sum: u64,
    /// What the next part is mixed with: its place in a tuple, or its key.
    label: u64,
}

impl Parts {
    fn of(kind: impl Hash) -> Result<Self, Error> {
        Ok(Self { sum: mix(kind), label: 0 })
    }

    fn add(&mut self, label: u64, part: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        self.sum = self.sum.wrapping_add(mix((label, fingerprint(part)?)));
        Ok(())
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty)),+) => {$(
        fn $method(self, value: $type) -> Print {
            Ok(mix((stringify!($type), value)))
        }
    )+};
}

impl Serializer for Printer {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Parts;
    type SerializeTuple = Parts;
    type SerializeTupleStruct = Parts;
    type SerializeTupleVariant = Parts;
    type SerializeMap = Parts;
    type SerializeStruct = Parts;
    type SerializeStructVariant = Parts;

    scalars! {
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_i128(i128), serialize_u128(u128), serialize_bool(bool), serialize_char(char),
        serialize_str(&str), serialize_bytes(&[u8]), serialize_unit_struct(&'static str)
    }

    /// An address or a UUID then differs from the text that spells it.
    fn is_human_readable(&self) -> bool {
        false
    }

    fn serialize_f32(self, value: f32) -> Print {
        Ok(mix(("f32", value.to_bits())))
    }

    fn serialize_f64(self, value: f64) -> Print {
        Ok(mix(("f64", value.to_bits())))
    }

    fn serialize_unit(self) -> Print {
        Ok(0)
    }

    fn serialize_none(self) -> Print {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Print {
        fingerprint(value)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Print {
        fingerprint(value)
    }

    fn serialize_unit_variant(self, name: &str, variant: u32, _: &str) -> Print {
        Ok(mix((name, variant)))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &str,
        variant: u32,
        _: &str,
        value: &T,
    ) -> Print {
        Ok(mix((name, variant, fingerprint(value)?)))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts, Error> {
        Parts::of("seq")
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts, Error> {
        Parts::of("map")
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts, Error> {
        Parts::of("tuple")
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Result<Parts, Error> {
        Parts::of(name)
    }

    fn serialize_struct(self, name: &str, _: usize) -> Result<Parts, Error> {
        Parts::of(name)
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        variant: u32,
        _: &str,
        _: usize,
    ) -> Result<Parts, Error> {
        Parts::of((name, variant))
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        variant: u32,
        _: &str,
        _: usize,
    ) -> Result<Parts, Error> {
        Parts::of((name, variant))
    }
}

/// Each part moves the label on by `$step`, so with 0 the parts have no order.
macro_rules! compounds {
    ($($trait:ident::$method:ident($($name:ty)?) + $step:literal),+) => {$(
        impl ser::$trait for Parts {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? part: &T) -> Result<(), Error> {
                self.label += $step;
                self.add(self.label, part)
            }

            fn end(self) -> Print {
                Ok(self.sum)
            }
        }
    )+};
}

compounds! {
    SerializeSeq::serialize_element() + 0,
    SerializeTuple::serialize_element() + 1,
    SerializeTupleStruct::serialize_field() + 1,
    SerializeTupleVariant::serialize_field() + 1,
    SerializeStruct::serialize_field(&'static str) + 1,
    SerializeStructVariant::serialize_field(&'static str) + 1
}

impl ser::SerializeMap for Parts {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        fingerprint(key).map(|key| self.label = key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.add(self.label, value)
    }

    fn end(self) -> Print {
        Ok(self.sum)
    }
}
