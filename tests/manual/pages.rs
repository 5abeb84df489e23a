//! Reads the project's files, by their paths from its root.

use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

pub struct Page {
    pub path: PathBuf,
    pub text: String,
}

impl Page {
    pub fn read(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref().to_path_buf();
        let text = std::fs::read_to_string(&path);
        Self { text: text.unwrap_or_else(|why| panic!("{}: {why}", path.display())), path }
    }

    /// The text of each element that ends with a tag which `is_wanted`, and the tag that began it.
    pub fn elements(&self, is_wanted: fn(TagEnd) -> bool) -> Vec<(Tag<'_>, String)> {
        let (mut found, mut open) = (Vec::new(), None);
        for event in Parser::new_ext(&self.text, Options::ENABLE_TABLES) {
            match (event, &mut open) {
                (Event::Start(tag), None) if is_wanted(tag.to_end()) => {
                    open = Some((tag, String::new()));
                }
                (Event::Text(more) | Event::Code(more), Some((_, text))) => text.push_str(&more),
                (Event::End(end), _) if is_wanted(end) => found.extend(open.take()),
                _ => {}
            }
        }
        found
    }
}

/// The files in `folder` that have this extension.
pub fn files_in(folder: &str, extension: &str) -> Vec<Page> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|it| it == extension))
        .map(Page::read)
        .collect()
}

/// The pages that are also in rustdoc.
pub fn guide() -> Vec<Page> {
    files_in("docs", "md")
}

pub fn manual() -> Vec<Page> {
    let mut pages = vec![Page::read("README.md")];
    pages.extend(guide());
    pages.extend(files_in("docs/contributing", "md"));
    pages
}
