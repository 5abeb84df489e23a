//! Has types write their human-readable form, and writes a unit struct as nil. The library would
//! write an empty list, which serde cannot read as one inside an `untagged` enum.

use serde::ser::{self, Serialize, Serializer};

/// Wraps a value, and then the serializers that it meets, so that each of its parts is wrapped too.
pub(in crate::store::codec) struct Readable<T>(pub(in crate::store::codec) T);

type Name = &'static str;

impl<T: Serialize> Serialize for Readable<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Readable(serializer))
    }
}

macro_rules! forward {
    (scalars $($method:ident($($name:ident: $type:ty),*))+) => {$(
        fn $method(self, $($name: $type),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($name),*)
        }
    )+};
    (wrappers $($method:ident($($name:ident: $type:ty),*))+) => {$(
        fn $method<T: Serialize + ?Sized>(self, $($name: $type,)* part: &T) -> Result<S::Ok, S::Error> {
            self.0.$method($($name,)* &Readable(part))
        }
    )+};
    (compounds $($method:ident($($name:ident: $type:ty),*) -> $parts:ident)+) => {$(
        type $parts = Readable<S::$parts>;

        fn $method(self, $($name: $type),*) -> Result<Self::$parts, S::Error> {
            self.0.$method($($name),*).map(Readable)
        }
    )+};
    (parts $($trait:ident: $($method:ident($($name:ident)?)),+;)+) => {$(
        impl<S: ser::$trait> ser::$trait for Readable<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? part: &T) -> Result<(), S::Error> {
                self.0.$method($($name,)? &Readable(part))
            })+

            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )+};
}

impl<S: Serializer> Serializer for Readable<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_unit_struct(self, _: Name) -> Result<S::Ok, S::Error> {
        self.0.serialize_unit()
    }

    /// Only a list that the library gets whole can become a byte string.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<S::Ok, S::Error> {
        self.0.collect_seq(items.into_iter().map(Readable))
    }

    forward! { scalars
        serialize_i8(it: i8) serialize_i16(it: i16) serialize_i32(it: i32) serialize_i64(it: i64)
        serialize_u8(it: u8) serialize_u16(it: u16) serialize_u32(it: u32) serialize_u64(it: u64)
        serialize_i128(it: i128) serialize_u128(it: u128) serialize_f32(it: f32)
        serialize_f64(it: f64) serialize_bool(it: bool) serialize_char(it: char)
        serialize_str(it: &str) serialize_bytes(it: &[u8]) serialize_none() serialize_unit()
        serialize_unit_variant(name: Name, index: u32, variant: Name)
    }

    forward! { wrappers
        serialize_some()
        serialize_newtype_struct(name: Name)
        serialize_newtype_variant(name: Name, index: u32, variant: Name)
    }

    forward! { compounds
        serialize_seq(len: Option<usize>) -> SerializeSeq
        serialize_map(len: Option<usize>) -> SerializeMap
        serialize_tuple(len: usize) -> SerializeTuple
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct
        serialize_struct(name: Name, len: usize) -> SerializeStruct
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant
    }
}

forward! { parts
    SerializeSeq: serialize_element();
    SerializeMap: serialize_key(), serialize_value();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeStruct: serialize_field(name);
    SerializeTupleVariant: serialize_field();
    SerializeStructVariant: serialize_field(name);
}
