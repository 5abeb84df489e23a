//! The manual: its size, its links, its lists, and the programs in it that need a server.

mod links;
mod lists;
mod pages;
#[cfg(feature = "postgres")]
mod programs;

#[test]
fn it_is_short_enough_to_read() {
    let pages = pages::manual();
    let words: usize = pages.iter().map(|page| page.text.split_whitespace().count()).sum();
    assert!(pages.len() <= 20 && words <= 19_000, "{} pages, {words} words", pages.len());
}
