//! A call's arguments as a key, which is made only on a miss.

use std::borrow::Borrow;
use std::hash::Hash;

/// Borrowed arguments, which hash as their key does.
#[diagnostic::on_unimplemented(
    message = "these arguments do not make the table's key, which is `{K}`",
    note = "the key is the arguments that are not in `skip(..)`: one alone, or several as a tuple"
)]
pub trait KeyArguments<K>: Hash + Copy {
    /// Whether they are this key.
    fn are(self, key: &K) -> bool;

    /// Their owned form.
    fn to_key(self) -> K;
}

#[diagnostic::do_not_recommend]
impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized> KeyArguments<K> for &Q {
    #[inline]
    fn are(self, key: &K) -> bool {
        key.borrow() == self
    }

    fn to_key(self) -> K {
        self.to_owned().into()
    }
}

#[diagnostic::do_not_recommend]
impl<K, A: KeyArguments<K>> KeyArguments<Option<K>> for Option<A> {
    #[inline]
    fn are(self, key: &Option<K>) -> bool {
        match (self, key) {
            (Some(argument), Some(key)) => argument.are(key),
            (argument, key) => argument.is_none() && key.is_none(),
        }
    }

    fn to_key(self) -> Option<K> {
        self.map(A::to_key)
    }
}

#[diagnostic::do_not_recommend]
impl KeyArguments<()> for () {
    fn are(self, (): &()) -> bool {
        true
    }

    fn to_key(self) {}
}

/// Takes a tuple's first part, and then each part that makes a longer one.
macro_rules! tuples {
    ([$($n:tt $A:ident $K:ident)+]) => {};
    ([$($n:tt $A:ident $K:ident)+] $next:tt $NextA:ident $NextK:ident $($rest:tt)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($K, $A: KeyArguments<$K>,)+ $NextK, $NextA: KeyArguments<$NextK>>
            KeyArguments<($($K,)+ $NextK)> for ($($A,)+ $NextA)
        {
            #[inline]
            fn are(self, key: &($($K,)+ $NextK)) -> bool {
                $(self.$n.are(&key.$n) &&)+ self.$next.are(&key.$next)
            }

            fn to_key(self) -> ($($K,)+ $NextK) {
                ($(self.$n.to_key(),)+ self.$next.to_key())
            }
        }

        tuples!([$($n $A $K)+ $next $NextA $NextK] $($rest)*);
    };
}

tuples!(
    [0 A0 K0] 1 A1 K1 2 A2 K2 3 A3 K3 4 A4 K4 5 A5 K5 6 A6 K6 7 A7 K7 8 A8 K8 9 A9 K9 10 A10 K10
    11 A11 K11
);
