//! The shape of `src`: no circles of imports, layers that point down, and one type for each name.

#[path = "support/sources.rs"]
mod sources;

use std::collections::{BTreeMap, BTreeSet};

use sources::{Imports, Sources};

/// The top-level modules, from the top down. Each may import only from the rows below its own.
const LAYERS: &[&[&str]] = &[
    &["database", "guide", "link", "shared"],
    &["store"],
    &["remote"],
    &["cache", "memo"],
    &["builder", "table_handle"],
    &["monitoring"],
    &["table"],
    &["load"],
    &["engine"],
    &["events", "eviction", "tags"],
    &["expiry"],
    &["entry", "pace", "stalls", "stats", "tasks", "hash_tables"],
    &["backoff", "bounds", "catch_panic", "clock", "error", "hash", "sync"],
];

/// Files under the first path import nothing under the second. Paths start inside `src`.
const NEVER_IMPORTS: &[(&str, &str)] = &[
    // A shared table knows no server.
    ("shared", "store/client"),
    ("shared", "store/memory"),
    ("shared", "store/postgres"),
    ("shared", "store/redis"),
    // Nor does the client, which is written once for all of them.
    ("store/client", "store/postgres"),
    ("store/client", "store/redis"),
];

/// Files under the first path import only from there, and from under the others.
const ONLY_IMPORTS: &[(&str, &[&str])] = &[
    ("store/contract", &["error.rs"]),
    ("store/codec", &["store/contract", "error.rs"]),
    ("store/postgres", BACK_ENDS_IMPORT),
    ("store/redis", BACK_ENDS_IMPORT),
];
const BACK_ENDS_IMPORT: &[&str] =
    &["store/contract", "store/codec", "store/tls", "backoff.rs", "error.rs"];

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = circles(&Sources::of_this_crate().imports());
    assert!(circles.is_empty(), "files import each other:\n{}", circles.join("\n"));
}

#[test]
fn imports_point_down() {
    let mut faults = BTreeSet::new();
    for (file, imported) in Sources::of_this_crate().imports() {
        if file != "lib.rs" && layer_of(&file).is_none() {
            faults.insert(format!("`{}` is not in LAYERS", top_module(&file)));
            continue;
        }
        for other in imported {
            if let Some(rule) = broken_rule(&file, &other) {
                faults.insert(format!("{file} imports {other}, against {rule}"));
            }
        }
    }
    assert!(faults.is_empty(), "\n{}", Vec::from_iter(faults).join("\n"));
}

#[test]
fn no_type_name_is_defined_twice() {
    let mut faults = Vec::new();
    for (name, files) in Sources::of_this_crate().types {
        if files.len() > 1 {
            faults.push(format!("`{name}` is defined in {files:?}"));
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn a_circle_is_found_through_re_exports() {
    let circles_with = |last_file: &str| {
        let files = BTreeMap::from([
            ("lib.rs", "mod a; mod b; mod c; pub use a::A;"),
            ("a.rs", "use crate::b::B; pub struct A(B);"),
            ("b/mod.rs", "mod inner; pub(crate) use inner::*;"),
            ("b/inner.rs", "pub struct B; fn call() { assert!(super::super::c::check()); }"),
            ("c.rs", last_file),
        ]);
        let read = |file: &str| files.get(file).map(|text| text.to_string());
        circles(&Sources::read(&read).imports())
    };
    let circle = ["a.rs -> b/inner.rs -> c.rs -> a.rs"];
    assert_eq!(circles_with("pub fn check(_: crate::A) {}"), circle);
    assert_eq!(circles_with("#[cfg(not(test))] use crate::A; pub fn check() {}"), circle);
    assert_eq!(circles_with("pub use crate::A; pub fn check(_: A) {}"), circle);

    assert!(circles_with("pub use crate::A; pub fn check() {}").is_empty());
    assert!(circles_with("#[cfg(test)] use crate::A; pub fn check() {}").is_empty());
    assert!(circles_with("/** See [`crate::A`]. */ pub fn check() {}").is_empty());
}

fn top_module(file: &str) -> &str {
    file.split(['/', '.']).next().unwrap()
}

fn layer_of(file: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&top_module(file)))
}

/// Whether `file` is in the folder at `path`, or is the file there, with or without its `.rs`.
fn is_under(file: &str, path: &str) -> bool {
    let rest = file.strip_prefix(path.trim_end_matches('/'));
    rest.is_some_and(|rest| rest.is_empty() || rest == ".rs" || rest.starts_with('/'))
}

/// The list that forbids `file` to import `other`, if any does.
fn broken_rule(file: &str, other: &str) -> Option<&'static str> {
    // The crate root has no layer, and `None` sorts above them all.
    if top_module(file) != top_module(other) && layer_of(other) <= layer_of(file) {
        return Some("LAYERS");
    }
    for (path, forbidden) in NEVER_IMPORTS {
        if is_under(file, path) && is_under(other, forbidden) {
            return Some("NEVER_IMPORTS");
        }
    }
    for (path, allowed) in ONLY_IMPORTS {
        let is_allowed = is_under(other, path) || allowed.iter().any(|path| is_under(other, path));
        if is_under(file, path) && !is_allowed {
            return Some("ONLY_IMPORTS");
        }
    }
    None
}

/// One circle for each import that leads back into the path of a depth-first search.
fn circles(imports: &Imports) -> Vec<String> {
    fn search<'a>(
        file: &'a str,
        imports: &'a Imports,
        path: &mut Vec<&'a str>,
        seen: &mut BTreeSet<&'a str>,
        found: &mut Vec<String>,
    ) {
        if let Some(start) = path.iter().position(|earlier| *earlier == file) {
            found.push(format!("{} -> {file}", path[start..].join(" -> ")));
        } else if seen.insert(file) {
            path.push(file);
            for other in &imports[file] {
                search(other, imports, path, seen, found);
            }
            path.pop();
        }
    }

    let mut seen = BTreeSet::new();
    let mut found = Vec::new();
    for file in imports.keys() {
        search(file, imports, &mut Vec::new(), &mut seen, &mut found);
    }
    found
}
