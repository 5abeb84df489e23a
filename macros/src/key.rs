//! The arguments that make up the key.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{Error, Ident, Result, Type};

use crate::types::{bare, checked, find_word, inside, is_reference, made_static, pointing_at};

/// The library compares and hashes tuples of up to this many.
const MAX_PARTS: usize = 12;

/// The key, or one argument's part of it.
pub(crate) struct KeyForm {
    /// Its type in the function's own table.
    pub(crate) owned: TokenStream,
    /// An expression that finds it without cloning.
    pub(crate) borrowed: TokenStream,
}

impl KeyForm {
    pub(crate) fn of(arguments: &[(Ident, Type)]) -> Result<Self> {
        if let Some((name, _)) = arguments.get(MAX_PARTS) {
            let advice = format!("a key has at most {MAX_PARTS} arguments; put some in a struct");
            return Err(Error::new(name.span(), advice));
        }
        let parts = arguments.iter().map(|(name, ty)| Self::of_part(name, ty));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let owned = parts.iter().map(|part| &part.owned);
        let borrowed = parts.iter().map(|part| &part.borrowed);
        Ok(Self { owned: quote!((#(#owned),*)), borrowed: quote!((#(#borrowed),*)) })
    }

    fn of_part(name: &Ident, ty: &Type) -> Result<Self> {
        let fail = |span, problem: &str| Err(Error::new(span, format!("{problem} `skip({name})`")));
        if let Some(span) = find_word("impl", ty) {
            return fail(span, "a key has one type; name it, or write");
        }
        if let Some(inner) = inside("Option", ty).filter(|inner| is_reference(inner)) {
            let Self { owned, .. } = Self::of_part(name, inner)?;
            return Ok(Self {
                owned: quote!(::core::option::Option<#owned>),
                borrowed: quote!(#name),
            });
        }
        let (target, borrowed) = match (bare(ty), inside("Cow", ty)) {
            (Type::Reference(reference), _) => {
                if let Some(token) = reference.mutability {
                    return fail(token.span, "a hit would not change it; take `&`, or write");
                }
                (&*reference.elem, quote!(#name))
            }
            (_, Some(target)) => (target, quote_spanned!(pointing_at(name)=> &*#name)),
            _ => (ty, quote_spanned!(pointing_at(name)=> &#name)),
        };
        if let (_, Some(span)) = made_static(target) {
            return fail(span, "a key cannot hold this borrow; take an owned type here, or write");
        }
        let advice = format!(
            "`{name}` is part of the key, so it must be `Hash + Eq + Clone + Send + Sync`; derive \
             those, or write `#[memoize(skip({name}))]`"
        );
        let checked = checked(target, quote!(__Probed::IS_KEY_PART), &advice, quote!(true));
        Ok(Self {
            owned: quote!(<#target as ::ebbcache::__memo::KeyPart<#checked>>::Owned),
            borrowed,
        })
    }
}
