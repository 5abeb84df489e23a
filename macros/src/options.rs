//! What stands between the attribute's parentheses.

use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, Result, Token, ext::IdentExt, parenthesized, token};

const FORMS: &str =
    "write `setting = value`, `setting = (a, b)`, `skip(argument)` or `table = expression`";

#[derive(Default)]
pub(crate) struct Options {
    pub(crate) table: Option<Expr>,
    pub(crate) skipped: Vec<Ident>,
    pub(crate) settings: Vec<Setting>,
}

/// A call of one of the builder's methods.
pub(crate) struct Setting {
    pub(crate) method: Ident,
    pub(crate) arguments: Vec<Expr>,
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut options = Self::default();
        while !input.is_empty() {
            options.parse_one(input)?;
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        if let (Some(_), Some(Setting { method, .. })) = (&options.table, options.settings.first())
        {
            let advice =
                format!("`table` is built already; call `{method}` on its builder instead");
            return Err(Error::new(method.span(), advice));
        }
        Ok(options)
    }
}

impl Options {
    fn parse_one(&mut self, input: ParseStream<'_>) -> Result<()> {
        let name: Ident = input.parse().map_err(|error| Error::new(error.span(), FORMS))?;
        let fail = |advice: &str| Err(Error::new(name.span(), advice));
        if name == "skip" {
            if !input.peek(token::Paren) {
                return fail("write `skip(argument, another)`");
            }
            let names;
            parenthesized!(names in input);
            let names =
                Punctuated::<_, Token![,]>::parse_terminated_with(&names, Ident::parse_any)?;
            // It is never part of the key.
            self.skipped.extend(names.into_iter().filter(|name| name != "self"));
            return Ok(());
        }
        if input.parse::<Option<Token![=]>>()?.is_none() {
            return fail(FORMS);
        }
        let value: Expr = input.parse()?;
        match name.to_string().as_str() {
            "table" if self.table.is_some() => return fail("a function has one table; remove one"),
            "table" => self.table = Some(value),
            "loader" | "loader_fn" | "batch_loader" => {
                return fail("the function's body is what loads; remove this setting");
            }
            _ => {
                let arguments = match value {
                    Expr::Tuple(tuple) => tuple.elems.into_iter().collect(),
                    value => vec![value],
                };
                self.settings.push(Setting { method: name, arguments });
            }
        }
        Ok(())
    }
}
