//! Reads the crate's source, whatever its features, and finds which file imports from which.
//!
//! It follows names and not types, so a call of a method is no import of the file with its `impl`.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Ident, Item, Meta, Token, UseTree, Visibility};

/// For each file, the other files that define what it uses. Their paths start inside `src`.
pub type Imports = BTreeMap<String, BTreeSet<String>>;

/// The segments of a path. A module goes by its path from the crate root.
type Path = Vec<String>;

/// Gives the text of a file, if there is one.
type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Default)]
pub struct Sources {
    modules: BTreeMap<Path, Module>,
    /// The files that define each top-level struct, enum, trait and type alias.
    pub types: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Default)]
struct Module {
    file: String,
    names: Vec<Name>,
    /// Every path in its code and in its private `use`s.
    mentions: Vec<Path>,
}

/// Something that a module defines or brings into scope. A glob is called `*`.
struct Name {
    name: String,
    is_private: bool,
    /// The path that a `use` takes it from.
    source: Option<Path>,
}

enum Target {
    Module(Path),
    ItemIn(String),
}

impl Sources {
    pub fn of_this_crate() -> Self {
        let src = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        Self::read(&|file| std::fs::read_to_string(src.join(file)).ok())
    }

    /// Follows the `mod` lines from `lib.rs`, which leaves out the files that only tests have.
    pub fn read(read: ReadFile) -> Self {
        let mut sources = Self::default();
        sources.add_file(Path::new(), read);
        sources
    }

    fn add_file(&mut self, path: Path, read: ReadFile) {
        let stem = if path.is_empty() { "lib".to_string() } else { path.join("/") };
        for file in [format!("{stem}.rs"), format!("{stem}/mod.rs")] {
            if let Some(text) = read(&file) {
                let parsed = syn::parse_file(&text).unwrap_or_else(|why| panic!("{file}: {why}"));
                return self.add_module(path, &file, &parsed.items, read);
            }
        }
        panic!("module {stem} has no file");
    }

    fn add_module(&mut self, path: Path, file: &str, items: &[Item], read: ReadFile) {
        let mut module = Module { file: file.to_string(), ..Module::default() };
        for item in items.iter().filter(|item| !is_for_tests(attributes(item))) {
            match item {
                Item::Mod(child) => {
                    let path = joined(&path, &child.ident);
                    match &child.content {
                        Some((_, items)) => self.add_module(path, file, items, read),
                        None => self.add_file(path, read),
                    }
                }
                Item::Use(item) => {
                    let is_private = matches!(item.vis, Visibility::Inherited);
                    for (name, source) in flatten(&item.tree, &[]) {
                        // A re-export counts only if the module's own code mentions its name.
                        if is_private {
                            module.mentions.push(source.clone());
                        }
                        module.names.push(Name { name, is_private, source: Some(source) });
                    }
                }
                _ => module.visit_item(item),
            }
            if let Some((ident, visibility)) = definition(item) {
                let name = ident.to_string();
                if !matches!(item, Item::Const(_) | Item::Fn(_) | Item::Static(_)) {
                    self.types.entry(name.clone()).or_default().insert(file.to_string());
                }
                let is_private = matches!(visibility, Visibility::Inherited);
                module.names.push(Name { name, is_private, source: None });
            }
        }
        self.modules.insert(path, module);
    }

    pub fn imports(&self) -> Imports {
        let mut imports = Imports::new();
        for (path, module) in &self.modules {
            let imported = imports.entry(module.file.clone()).or_default();
            for mention in BTreeSet::from_iter(&module.mentions) {
                if let Some(Target::ItemIn(file)) = self.resolve(path, mention, false, &[])
                    && file != module.file
                {
                    imported.insert(file);
                }
            }
        }
        imports
    }

    /// What `path` means in the module `from`. It is `None` for locals and for other crates.
    ///
    /// A function may share its name with a module, which is meant if more of a path follows. Then
    /// the path `is_prefix`. The `trail` has the `use`s being followed, since globs may form loops.
    fn resolve(
        &self,
        from: &Path,
        path: &[String],
        is_prefix: bool,
        trail: &[&Name],
    ) -> Option<Target> {
        let Some((last, prefix)) = path.split_last() else {
            return Some(Target::Module(from.clone()));
        };
        let module = match self.resolve(from, prefix, true, trail)? {
            Target::Module(module) => module,
            // The rest of the path is a variant or an associated item.
            item => return Some(item),
        };
        match last.as_str() {
            "crate" => Some(Target::Module(Path::new())),
            "self" => Some(Target::Module(module)),
            "super" => Some(Target::Module(module.split_last()?.1.to_vec())),
            name => self.look_up(from, &module, name, is_prefix, trail),
        }
    }

    fn look_up(
        &self,
        from: &Path,
        path: &Path,
        name: &str,
        is_prefix: bool,
        trail: &[&Name],
    ) -> Option<Target> {
        let child = joined(path, name);
        if is_prefix && self.modules.contains_key(&child) {
            return Some(Target::Module(child));
        }
        let module = &self.modules[path];
        let called = |wanted| {
            module.names.iter().filter(move |found| {
                let is_visible = !found.is_private || from.starts_with(path);
                let is_followed = trail.iter().any(|earlier| std::ptr::eq(*earlier, *found));
                found.name == wanted && is_visible && !is_followed
            })
        };
        // A name that is spelled out hides the same name in a glob.
        if let Some(found) = called(name).next() {
            return match &found.source {
                Some(source) => self.resolve(path, source, is_prefix, &[trail, &[found]].concat()),
                None => Some(Target::ItemIn(module.file.clone())),
            };
        }
        if self.modules.contains_key(&child) {
            return Some(Target::Module(child));
        }
        called("*").find_map(|glob| {
            let trail = [trail, &[glob]].concat();
            match self.resolve(path, glob.source.as_ref()?, true, &trail)? {
                Target::Module(source) => self.look_up(path, &source, name, is_prefix, &trail),
                Target::ItemIn(_) => None,
            }
        })
    }
}

impl Module {
    /// A macro's input has no grammar, so this takes any names that `::` joins for a path.
    fn mention_tokens(&mut self, tokens: TokenStream) {
        let mut colons = 0;
        let mut path = Path::new();
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(ident) if colons == 2 => path.push(ident.to_string()),
                TokenTree::Ident(ident) => {
                    self.mentions.push(std::mem::replace(&mut path, vec![ident.to_string()]));
                }
                TokenTree::Group(group) => self.mention_tokens(group.stream()),
                _ => self.mentions.push(std::mem::take(&mut path)),
            }
            colons = 0;
        }
        self.mentions.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|part| part.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.mention_tokens(call.tokens.clone());
    }

    /// A `use` inside a function.
    fn visit_use_tree(&mut self, tree: &UseTree) {
        self.mentions.extend(flatten(tree, &[]).into_iter().map(|(_, source)| source));
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_for_tests(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_local(&mut self, local: &syn::Local) {
        if !is_for_tests(&local.attrs) {
            visit::visit_local(self, local);
        }
    }
}

fn joined(path: &[String], name: impl ToString) -> Path {
    [path, &[name.to_string()]].concat()
}

/// Each name that a `use` brings into scope, with its path.
fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<(String, Path)> {
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &joined(prefix, &path.ident)),
        UseTree::Group(group) => group.items.iter().flat_map(|it| flatten(it, prefix)).collect(),
        UseTree::Glob(_) => vec![("*".to_string(), prefix.to_vec())],
        UseTree::Rename(leaf) => vec![(leaf.rename.to_string(), joined(prefix, &leaf.ident))],
        UseTree::Name(leaf) if leaf.ident == "self" => {
            vec![(prefix[prefix.len() - 1].clone(), joined(prefix, "self"))]
        }
        UseTree::Name(leaf) => vec![(leaf.ident.to_string(), joined(prefix, &leaf.ident))],
    }
}

fn definition(item: &Item) -> Option<(&Ident, &Visibility)> {
    match item {
        Item::Const(item) => Some((&item.ident, &item.vis)),
        Item::Enum(item) => Some((&item.ident, &item.vis)),
        Item::Fn(item) => Some((&item.sig.ident, &item.vis)),
        Item::Static(item) => Some((&item.ident, &item.vis)),
        Item::Struct(item) => Some((&item.ident, &item.vis)),
        Item::Trait(item) => Some((&item.ident, &item.vis)),
        Item::Type(item) => Some((&item.ident, &item.vis)),
        _ => None,
    }
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

/// Whether a `cfg` keeps the item out of every build but those of tests and docs.
fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| needs_tests(&attribute.meta))
}

fn needs_tests(meta: &Meta) -> bool {
    match meta {
        Meta::Path(path) => ["test", "doctest", "doc"].iter().any(|name| path.is_ident(name)),
        Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => {
            let conditions = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
            conditions.unwrap().iter().any(needs_tests)
        }
        _ => false,
    }
}
