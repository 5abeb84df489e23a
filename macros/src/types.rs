//! What can be told of a type from how it is written.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    GenericArgument, Lifetime, ParenthesizedGenericArguments, PathArguments, Type, TypeBareFn,
    TypeReference,
};

/// Without parentheses, or the unseen ones that `macro_rules` adds.
pub(crate) fn bare(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => bare(&group.elem),
        Type::Paren(paren) => bare(&paren.elem),
        _ => ty,
    }
}

pub(crate) fn is_reference(ty: &Type) -> bool {
    matches!(bare(ty), Type::Reference(_))
}

/// The `T` of `Name<T>`, `Name<T, E>` or `Name<'a, T>`.
pub(crate) fn inside<'a>(name: &str, ty: &'a Type) -> Option<&'a Type> {
    let Type::Path(path) = bare(ty) else { return None };
    let last = path.path.segments.last().filter(|last| last.ident == name)?;
    first_type(&last.arguments)
}

/// The `T` of `<T, ..>` or of `<Output = T>`.
pub(crate) fn first_type(arguments: &PathArguments) -> Option<&Type> {
    let PathArguments::AngleBracketed(arguments) = arguments else { return None };
    arguments.args.iter().find_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        GenericArgument::AssocType(named) => Some(&named.ty),
        _ => None,
    })
}

/// For code of ours whose errors are to point at these tokens, and that lints are to leave alone.
pub(crate) fn pointing_at(tokens: &impl Spanned) -> Span {
    Span::call_site().located_at(tokens.span())
}

/// A constant that is `result`, or else fails with `advice`. `check` and `result` know the
/// type's `Probe` as `__Probed`.
pub(crate) fn checked(
    ty: &Type,
    check: TokenStream,
    advice: &str,
    result: TokenStream,
) -> TokenStream {
    quote_spanned!(pointing_at(ty)=> {
        #[allow(unused_imports)]
        use ::ebbcache::__memo::Otherwise as _;
        type __Probed = ::ebbcache::__memo::Probe<#ty>;
        ::core::assert!(#check, #advice);
        #result
    })
}

/// Where this word first stands.
pub(crate) fn find_word(word: &str, tokens: impl ToTokens) -> Option<Span> {
    fn find(word: &str, tokens: TokenStream) -> Option<Span> {
        tokens.into_iter().find_map(|token| match token {
            TokenTree::Ident(ident) if ident == word => Some(ident.span()),
            TokenTree::Group(group) => find(word, group.stream()),
            _ => None,
        })
    }
    find(word, tokens.into_token_stream())
}

/// The type with `'static` for each lifetime, and where it first had another.
pub(crate) fn made_static(ty: &Type) -> (Type, Option<Span>) {
    let (mut ty, mut borrows) = (ty.clone(), Borrows(None));
    borrows.visit_type_mut(&mut ty);
    (ty, borrows.0)
}

struct Borrows(Option<Span>);

impl VisitMut for Borrows {
    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        if lifetime.ident != "static" {
            self.0.get_or_insert(lifetime.span());
            *lifetime = Lifetime::new("'static", Span::call_site());
        }
    }

    fn visit_type_reference_mut(&mut self, reference: &mut TypeReference) {
        let unnamed = Lifetime::new("'_", reference.and_token.span());
        reference.lifetime.get_or_insert(unnamed);
        visit_mut::visit_type_reference_mut(self, reference);
    }

    // A value does not hold the borrows that its function takes.
    fn visit_type_bare_fn_mut(&mut self, _: &mut TypeBareFn) {}

    fn visit_parenthesized_generic_arguments_mut(&mut self, _: &mut ParenthesizedGenericArguments) {
    }
}
