//! The `memoize` attribute of `ebbcache`. Use it through that crate's `macros` feature, where it is
//! documented. This crate only rewrites a function: what then runs is in `ebbcache`.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod expand;
mod function;
mod key;
mod options;
mod types;

use proc_macro::TokenStream;

/// Caches what a function returns, by its arguments.
#[proc_macro_attribute]
pub fn memoize(options: TokenStream, item: TokenStream) -> TokenStream {
    match expand::expand(options.into(), item.clone().into()) {
        Ok(expanded) => expanded.into(),
        // The item stays, so that its callers give no errors of their own.
        Err(error) => [error.into_compile_error().into(), item].into_iter().collect(),
    }
}
