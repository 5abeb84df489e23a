//! Writes the memoized function, and its table if it has its own.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Ident, Result, Stmt, parse_quote};

use crate::function::Function;
use crate::key::KeyForm;
use crate::options::{Options, Setting};
use crate::types::{checked, made_static};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let options: Options = syn::parse2(options)?;
    let mut function = Function::new(item, &options)?;
    let key = KeyForm::of(&function.key)?;
    let name = &function.item.sig.ident;
    let (table, own_table) = match &options.table {
        Some(table) => (quote_spanned!(table.span()=> &#table), None),
        None => (quote!(#name::table()), Some(own_table(&function, &key, &options.settings))),
    };
    let body = std::mem::take(&mut function.body().stmts);
    let call = call(&function, &table, &key.borrowed, &body);
    function.body().stmts = parse_quote!(#call);
    let item = function.item;
    Ok(quote!(#item #own_table))
}

/// The lookup ends its borrows before the body takes the arguments.
fn call(function: &Function, table: &TokenStream, key: &TokenStream, body: &[Stmt]) -> TokenStream {
    let returned = &function.returned;
    let [miss, value] = ["miss", "value"].map(|name| Ident::new(name, Span::mixed_site()));
    let look_up = |name| {
        // An expression that is no table gets its error there.
        let name = Ident::new(name, table.span());
        let call = quote_spanned!(table.span()=> ::ebbcache::__memo::#name(#table, #key));
        quote! {
            let #miss = match #call {
                ::core::result::Result::Ok(#value) => return #value.returned::<#returned>(),
                ::core::result::Result::Err(#miss) => #miss,
            };
        }
    };
    if !function.is_async {
        let look_up = look_up("look_up_sync");
        return quote!(#look_up #miss.run_sync(move || -> #returned { #(#body)* }));
    }
    let (look_up, option) = (look_up("look_up"), quote!(::core::option::Option));
    quote! {
        ::ebbcache::__memo::cooperate().await;
        #look_up
        #miss.run(move || async move {
            // An async block has no other way to name the type for its `?` and `return`.
            if let #option::Some(#value) = #option::None::<#returned> {
                return #value;
            }
            #(#body)*
        })
        .await
    }
}

/// It hangs on an empty type with the function's name. A module could not see the types that are
/// declared inside another function.
fn own_table(function: &Function, key: &KeyForm, settings: &[Setting]) -> TokenStream {
    let (visibility, name) = (&function.item.vis, &function.item.sig.ident);
    let (key, (returned, _)) = (&key.owned, made_static(&function.returned));
    let is_result = checked(
        &returned,
        quote!(__Probed::IS_RESULT_OF_VALUE || __Probed::IS_VALUE),
        "the value to keep must be `Clone + Send + Sync`; derive `Clone`, or return it in an `Arc`",
        quote!(__Probed::IS_RESULT_OF_VALUE),
    );
    let calls =
        settings.iter().map(|Setting { method, arguments }| quote!(.#method(#(#arguments),*)));
    let plain_name = name.unraw().to_string();
    let doc = format!("Has the table of the function `{plain_name}`.");
    // The compiler's word on an item that cannot stand here then points at the attribute.
    let mut name = name.clone();
    name.set_span(name.span().located_at(Span::call_site()));
    quote! {
        #[doc = #doc]
        #[allow(non_camel_case_types)]
        #visibility enum #name {}

        const _: () = {
            type __Table =
                ::ebbcache::Table<#key, <#returned as ::ebbcache::__memo::Kept<#is_result>>::Value>;

            impl #name {
                /// The table that holds the function's values.
                #[inline]
                #visibility fn table() -> &'static __Table {
                    static __TABLE: ::std::sync::LazyLock<__Table> = ::std::sync::LazyLock::new(|| {
                        let __name = ::core::concat!(::core::module_path!(), "::", #plain_name);
                        ::ebbcache::__memo::memoizing(__Table::builder(), __name)
                            #(#calls)*
                            .build()
                    });
                    &__TABLE
                }
            }
        };
    }
}
