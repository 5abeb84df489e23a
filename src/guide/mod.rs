//! The manual. This module holds only documentation.
//!
//! | To | Read |
//! |---|---|
//! | begin | [tables], [loading], [guarantees] |
//! | cache in one process | [expiry], [capacity], [events], [tags] |
//! | run several replicas | [following], [linking], [sharing] |
//! | set up and watch servers | [redis], [postgres], [operations] |
//! | look something up | [settings], [cookbook], [performance] |
//! | come from another cache | [moving] |

/// Makes a module of a page in `docs`. Without the features that its programs need, the page is
/// shown, and they are not run.
macro_rules! page {
    ($name:ident $(, needs $($feature:literal),+)?) => {
        // The first definition of a link wins, so these replace the page's links to files.
        #[doc = include_str!("links.md")]
        #[doc = include_str!(concat!("../../docs/", stringify!($name), ".md"))]
        $(#[cfg(any(not(doctest), all($(feature = $feature),+)))])?
        pub mod $name {}
    };
}

page!(tables);
page!(loading, needs "macros", "shared");
page!(guarantees);
page!(expiry);
page!(capacity);
page!(events);
page!(tags);
page!(following, needs "postgres");
page!(linking, needs "shared");
page!(sharing, needs "shared");
page!(redis);
page!(postgres);
page!(operations);
page!(settings);
page!(cookbook);
page!(moving);
page!(performance);

#[cfg(doctest)]
#[cfg(feature = "postgres")]
#[doc = include_str!("../../README.md")]
mod readme {}
