//! The function that the attribute is on, and the checks that it can be memoized.

use std::mem::replace;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident};
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::{
    Block, Error, Expr, FnArg, GenericParam, Ident, ItemFn, Pat, PatIdent, Result, ReturnType,
    Signature, Stmt, Type, TypeParamBound, WherePredicate, parse_quote,
};

use crate::options::Options;
use crate::types::{find_word, first_type, inside, is_reference, made_static};

pub(crate) struct Function {
    pub(crate) item: ItemFn,
    pub(crate) is_async: bool,
    /// What a call gives, once it has been awaited.
    pub(crate) returned: Type,
    /// The arguments that are not skipped.
    pub(crate) key: Vec<(Ident, Type)>,
    skipped: Vec<Type>,
}

impl Function {
    pub(crate) fn new(item: TokenStream, options: &Options) -> Result<Self> {
        let misplaced =
            |_| Error::new(Span::call_site(), "put `memoize` on a function with a body");
        let mut item: ItemFn = syn::parse2(item).map_err(misplaced)?;
        let boxed = output_of_boxed_future(&item.sig).cloned();
        let boxed = boxed.filter(|_| boxed_async_block(&mut item.block).is_some());
        let is_async = item.sig.asyncness.is_some() || boxed.is_some();
        let returned = boxed.unwrap_or_else(|| match &item.sig.output {
            ReturnType::Type(_, ty) => (**ty).clone(),
            ReturnType::Default => parse_quote!(()),
        });
        let mut function = Self { item, is_async, returned, key: Vec::new(), skipped: Vec::new() };
        function.sort_arguments(&options.skipped)?;
        function.check(options.table.is_none())?;
        Ok(function)
    }

    /// The block that the user wrote, which `async_trait` has put in a `Box::pin`.
    pub(crate) fn body(&mut self) -> &mut Block {
        let is_boxed = self.is_async && self.item.sig.asyncness.is_none();
        let block = &mut *self.item.block;
        if is_boxed { boxed_async_block(block).expect("`new` has found it") } else { block }
    }

    /// An argument that is a pattern gets a name, and the body takes it apart.
    fn sort_arguments(&mut self, skipped: &[Ident]) -> Result<()> {
        let (mut names, mut unpacking) = (Vec::new(), Vec::<Stmt>::new());
        for (position, argument) in self.item.sig.inputs.iter_mut().enumerate() {
            let FnArg::Typed(argument) = argument else { continue };
            let bound = bound_names(&argument.pat);
            let is_skipped = bound.iter().any(|name| skipped.contains(name));
            if let Some(other) = bound.iter().find(|name| is_skipped && !skipped.contains(name)) {
                let advice = "an argument is skipped as a whole; skip this name too, or none";
                return Err(Error::new(other.span(), advice));
            }
            names.extend(bound);
            let name = match &*argument.pat {
                Pat::Ident(pat) if pat.by_ref.is_none() && pat.subpat.is_none() => {
                    pat.ident.clone()
                }
                _ => {
                    let name = format_ident!("argument_{position}", span = Span::mixed_site());
                    let pattern = replace(&mut *argument.pat, parse_quote!(#name));
                    unpacking.push(parse_quote!(let #pattern = #name;));
                    name
                }
            };
            match is_skipped {
                true => self.skipped.push((*argument.ty).clone()),
                false => self.key.push((name, (*argument.ty).clone())),
            }
        }
        if let Some(unknown) = skipped.iter().find(|name| !names.contains(name)) {
            let advice = format!("no argument is named `{unknown}`; write the name of one");
            return Err(Error::new(unknown.span(), advice));
        }
        self.body().stmts.splice(..0, unpacking);
        Ok(())
    }

    fn check(&self, has_own_table: bool) -> Result<()> {
        let signature = &self.item.sig;
        let method = signature.receiver().map(|receiver| receiver.self_token.span);
        let faults = [
            (signature.constness.map(|token| token.span), "a table cannot be `const`; remove this"),
            (
                method.filter(|_| has_own_table),
                "instances would read each other's values; keep a `Table` in a field, and write \
                 `#[memoize(table = self.field)]`",
            ),
            (
                find_word("Self", signature).filter(|_| has_own_table),
                "only a free function has a table of its own; write `#[memoize(table = TABLE)]`",
            ),
            (
                find_word("impl", &self.returned),
                "a table's values have one type; name it, and write `async fn` for a future",
            ),
            (borrow_in_value(&self.returned), "a table cannot keep a borrow; return an owned type"),
        ];
        if let Some((Some(span), advice)) = faults.into_iter().find(|(span, _)| span.is_some()) {
            return Err(Error::new(span, advice));
        }
        signature.generics.params.iter().try_for_each(|it| self.check_generic(it, has_own_table))
    }

    fn check_generic(&self, parameter: &GenericParam, has_own_table: bool) -> Result<()> {
        let name = match parameter {
            GenericParam::Lifetime(_) => return Ok(()),
            GenericParam::Type(parameter) => &parameter.ident,
            GenericParam::Const(parameter) => &parameter.ident,
        };
        let is_in = |tokens: &dyn ToTokens| find_word(&name.to_string(), tokens).is_some();
        let value = inside("Result", &self.returned).unwrap_or(&self.returned);
        let is_in_table = is_in(value) || self.key.iter().any(|(_, ty)| is_in(ty));
        let is_skipped = self.skipped.iter().any(|ty| is_in(ty));
        let advice = if has_own_table && (is_in_table || is_in(&self.returned)) {
            "one table cannot hold every type of it; take a `Table` as an argument, and write \
             `#[memoize(table = argument, skip(argument))]`"
        } else if !is_in_table && !is_skipped && !self.bounds_of_others(name).any(|it| is_in(it)) {
            "calls that differ only in this would read each other's values; make it an argument"
        } else {
            return Ok(());
        };
        Err(Error::new(name.span(), advice))
    }

    /// A parameter that stands there, as a closure's future does, follows from that other one.
    fn bounds_of_others(&self, name: &Ident) -> impl Iterator<Item = &TypeParamBound> {
        let generics = &self.item.sig.generics;
        let others = move || generics.type_params().filter(move |other| other.ident != *name);
        let is_other = move |ty: &Type| {
            others().any(|it| matches!(ty, Type::Path(ty) if ty.path.is_ident(&it.ident)))
        };
        let predicates = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
        let of_clause = predicates.filter_map(move |predicate| match predicate {
            WherePredicate::Type(it) if is_other(&it.bounded_ty) => Some(&it.bounds),
            _ => None,
        });
        others().map(|other| &other.bounds).chain(of_clause).flatten()
    }
}

fn bound_names(pattern: &Pat) -> Vec<Ident> {
    struct Names(Vec<Ident>);

    impl Visit<'_> for Names {
        fn visit_pat_ident(&mut self, pattern: &PatIdent) {
            self.0.push(pattern.ident.clone());
        }
    }

    let mut names = Names(Vec::new());
    names.visit_pat(pattern);
    names.0
}

/// An error may borrow, since it is not kept. So may a type whose name says nothing, which could be
/// an alias of a `Result`.
fn borrow_in_value(returned: &Type) -> Option<Span> {
    let value = inside("Result", returned).unwrap_or(returned);
    let value = inside("Option", value).unwrap_or(value);
    let is_borrow = is_reference(value) || inside("Cow", value).is_some();
    made_static(value).1.filter(|_| is_borrow).map(|_| value.span())
}

/// The `T` of `Pin<Box<dyn Future<Output = T>>>`.
fn output_of_boxed_future(signature: &Signature) -> Option<&Type> {
    let ReturnType::Type(_, ty) = &signature.output else { return None };
    let Type::TraitObject(object) = inside("Box", inside("Pin", ty)?)? else { return None };
    let Some(TypeParamBound::Trait(future)) = object.bounds.first() else { return None };
    first_type(&future.path.segments.last().filter(|last| last.ident == "Future")?.arguments)
}

fn boxed_async_block(block: &mut Block) -> Option<&mut Block> {
    let [Stmt::Expr(Expr::Call(call), None)] = &mut block.stmts[..] else { return None };
    match call.args.first_mut()? {
        Expr::Async(future) => Some(&mut future.block),
        _ => None,
    }
}
