//! Tells whether two values are alike, for types that need not have `PartialEq`.
//!
//! It hashes all that a value shows to serde. The order of a sequence or a map is left out, since
//! a hash set comes back in another. `Some` is left out too, as the stored formats leave it out.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use rmp_serde::encode::Error;
use serde::ser::{self, Serialize, Serializer};

type Print = Result<u64, Error>;

/// That of `None` and of `()`, which are stored alike.
const NIL: u64 = 0;

#[derive(Default)]
pub(super) struct Fingerprint {
    pub(super) hash: u64,
    /// It has a struct or a map.
    pub(super) has_fields: bool,
    /// How many of its parts are a `Some` around what is stored as `None` is.
    pub(super) empty_somes: usize,
    /// The names of the fields that `skip_serializing_if` has left out.
    pub(super) skipped: BTreeSet<&'static str>,
}

pub(super) fn fingerprint(value: &impl Serialize) -> Result<Fingerprint, Error> {
    let mut print = Fingerprint::default();
    print.hash = value.serialize(Printer(&mut print))?;
    Ok(print)
}

pub(super) fn mix(parts: impl Hash) -> u64 {
    FixedState::default().hash_one(parts)
}

/// It gives a part's hash, and notes the rest.
struct Printer<'a>(&'a mut Fingerprint);

/// A compound's hash so far.
struct Parts<'a> {
    notes: &'a mut Fingerprint,
    sum: u64,
    /// What the next part is mixed with: its place in a tuple, or its key.
    label: u64,
}

impl<'a> Printer<'a> {
    fn parts(self, kind: impl Hash) -> Result<Parts<'a>, Error> {
        Ok(Parts { notes: self.0, sum: mix(kind), label: 0 })
    }

    fn fields(self, kind: impl Hash) -> Result<Parts<'a>, Error> {
        self.0.has_fields = true;
        self.parts(kind)
    }
}

impl Parts<'_> {
    fn add(&mut self, label: u64, part: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        self.sum = self.sum.wrapping_add(mix((label, part.serialize(Printer(self.notes))?)));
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

impl<'a> Serializer for Printer<'a> {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Parts<'a>;
    type SerializeTuple = Parts<'a>;
    type SerializeTupleStruct = Parts<'a>;
    type SerializeTupleVariant = Parts<'a>;
    type SerializeMap = Parts<'a>;
    type SerializeStruct = Parts<'a>;
    type SerializeStructVariant = Parts<'a>;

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
        Ok(NIL)
    }

    fn serialize_none(self) -> Print {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Print {
        let hash = value.serialize(Printer(self.0))?;
        self.0.empty_somes += usize::from(hash == NIL);
        Ok(hash)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Print {
        value.serialize(self)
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
        Ok(mix((name, variant, value.serialize(self)?)))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts<'a>, Error> {
        self.parts("seq")
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts<'a>, Error> {
        self.fields("map")
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts<'a>, Error> {
        self.parts("tuple")
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Result<Parts<'a>, Error> {
        self.parts(name)
    }

    fn serialize_struct(self, name: &str, _: usize) -> Result<Parts<'a>, Error> {
        self.fields(name)
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        variant: u32,
        _: &str,
        _: usize,
    ) -> Result<Parts<'a>, Error> {
        self.parts((name, variant))
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        variant: u32,
        _: &str,
        _: usize,
    ) -> Result<Parts<'a>, Error> {
        self.fields((name, variant))
    }
}

/// Each part moves the label on by `$step`, so with 0 the parts have no order.
macro_rules! compounds {
    ($($trait:ident::$method:ident($($name:ty)?) + $step:literal),+) => {$(
        impl ser::$trait for Parts<'_> {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? part: &T) -> Result<(), Error> {
                self.label += $step;
                self.add(self.label, part)
            }

            $(fn skip_field(&mut self, name: $name) -> Result<(), Error> {
                self.notes.skipped.insert(name);
                Ok(())
            })?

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

impl ser::SerializeMap for Parts<'_> {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.label = key.serialize(Printer(self.notes))?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.add(self.label, value)
    }

    fn end(self) -> Print {
        Ok(self.sum)
    }
}
