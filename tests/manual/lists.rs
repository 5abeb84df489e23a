//! The pages that list all of something list all that the code has.

use syn::{ImplItem, Item, ReturnType, Type, Visibility};

use crate::pages::{Page, files_in};

/// Fails unless each of `names` stands in the first column of one of the page's tables.
fn assert_lists(page: &str, names: &[String]) {
    let page = Page::read(page);
    let first_cells =
        page.text.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next());
    let listed = String::from_iter(first_cells);
    let missing = Vec::from_iter(names.iter().filter(|it| !listed.contains(&format!("`{it}`"))));
    assert!(missing.is_empty(), "{:?} lacks {missing:?}", page.path);
}

fn items(file: &Page) -> Vec<Item> {
    syn::parse_file(&file.text).unwrap().items
}

fn is_named(of: &Type, is_wanted: fn(&str) -> bool) -> bool {
    let Type::Path(of) = of else { return false };
    of.path.segments.last().is_some_and(|last| is_wanted(&last.ident.to_string()))
}

#[test]
fn every_setting() {
    let folders = ["src", "src/builder", "src/database", "src/shared", "src/store"];
    let mut settings = Vec::new();
    for item in folders.iter().flat_map(|folder| files_in(folder, "rs")).flat_map(|it| items(&it)) {
        let Item::Impl(block) = item else { continue };
        if !is_named(&block.self_ty, |name| name.ends_with("Builder")) {
            continue;
        }
        for member in block.items {
            if let ImplItem::Fn(method) = member
                && let (Visibility::Public(_), ReturnType::Type(_, output)) =
                    (&method.vis, &method.sig.output)
                && is_named(output, |name| name == "Self" || name == "Builder")
            {
                settings.push(method.sig.ident.to_string());
            }
        }
    }
    assert!(
        ["link", "loader", "poll_interval"].iter().all(|it| settings.contains(&it.to_string()))
    );
    assert_lists("docs/settings.md", &settings);
}

#[test]
fn every_kind_of_error() {
    for (file, name) in [("src/error.rs", "ErrorKind"), ("src/engine/compute.rs", "ComputeError")] {
        let variants = items(&Page::read(file)).into_iter().find_map(|item| match item {
            Item::Enum(it) if it.ident == name => Some(it.variants),
            _ => None,
        });
        let kinds = Vec::from_iter(variants.unwrap().iter().map(|it| it.ident.to_string()));
        assert_lists("docs/settings.md", &kinds);
    }
}

#[test]
fn every_metric_and_the_version_of_their_facade() {
    let source = Page::read("src/monitoring.rs").text;
    let name = |rest: &str| rest.split('"').next().map(String::from);
    let series = Vec::from_iter(source.split("\"ebbcache_").skip(1).filter_map(name));
    let series = Vec::from_iter(series.into_iter().filter(|name| !name.contains('{')));
    assert!(series.contains(&"hits_total".into()));
    assert_lists("docs/operations.md", &series);

    let manifest = Page::read("Cargo.toml").text;
    let version = name(manifest.split_once("\nmetrics = { version = \"").unwrap().1).unwrap();
    let claim = format!("version {version} of `metrics`");
    assert!(Page::read("docs/operations.md").text.contains(&claim));
}
