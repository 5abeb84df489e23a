//! Links work both as files and in rustdoc.

use pulldown_cmark::{BrokenLink, LinkType, Options, Parser, Tag, TagEnd};

use crate::pages::{Page, guide, manual};

/// The label, if it has one, and the target of each link or image that stays in the project.
fn links(page: &Page) -> Vec<(Option<String>, String)> {
    let mut links = Vec::new();
    for (tag, _) in page.elements(|end| matches!(end, TagEnd::Link | TagEnd::Image)) {
        if let Tag::Link { link_type, dest_url, id, .. }
        | Tag::Image { link_type, dest_url, id, .. } = tag
            && !dest_url.starts_with("https://")
        {
            let label = (link_type == LinkType::Reference).then(|| id.to_string());
            links.push((label, dest_url.to_string()));
        }
    }
    links
}

fn undefined_labels(page: &Page) -> Vec<String> {
    let mut labels = Vec::new();
    let note = |link: BrokenLink| {
        labels.push(link.reference.to_string());
        None
    };
    Parser::new_with_broken_link_callback(&page.text, Options::ENABLE_TABLES, Some(note))
        .for_each(drop);
    labels
}

fn has_anchor(page: &Page, anchor: &str) -> bool {
    page.elements(|end| matches!(end, TagEnd::Heading(_))).iter().any(|(_, heading)| {
        let hyphenated = heading.to_lowercase().replace(' ', "-");
        hyphenated.replace(|letter: char| !letter.is_alphanumeric() && letter != '-', "") == anchor
    })
}

#[test]
fn each_leads_to_a_file_and_a_heading_that_exist() {
    for page in manual().iter().chain([&Page::read("CHANGELOG.md")]) {
        for (_, target) in links(page) {
            let (file, anchor) = target.split_once('#').unwrap_or((&target, ""));
            let path =
                if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let linked = Page::read(path);
            assert!(anchor.is_empty() || has_anchor(&linked, anchor), "{:?}: {target}", page.path);
        }
        assert_eq!(undefined_labels(page), [""; 0], "{:?}", page.path);
    }
}

#[test]
fn rustdoc_has_each_page_of_the_guide_and_each_link_between_them() {
    let (modules, definitions) = (Page::read("src/guide/mod.rs"), Page::read("src/guide/links.md"));
    for page in guide() {
        let name = page.path.file_stem().unwrap().display();
        assert!(modules.text.contains(&format!("page!({name}")), "{name} is no module");
        for (label, target) in links(&page).into_iter().filter(|link| !link.1.starts_with('#')) {
            let label =
                label.unwrap_or_else(|| panic!("{name}: the link to {target} has no label"));
            let definition = format!("[{label}]: crate::guide::{}", target.replace(".md", ""));
            assert!(definitions.text.lines().any(|line| line == definition), "add {definition}");
        }
    }
}
