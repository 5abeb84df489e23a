//! Has `cargo test` compile and run the manual's examples.

#![doc = include_str!("../docs/capacity.md")]
#![doc = include_str!("../docs/events.md")]
#![doc = include_str!("../docs/expiry.md")]
#![doc = include_str!("../docs/inits.md")]
#![doc = include_str!("../docs/loading.md")]
#![doc = include_str!("../docs/moving.md")]
#![doc = include_str!("../docs/testing.md")]
#![cfg_attr(feature = "shared", doc = include_str!("../docs/sharing.md"))]
#![cfg_attr(feature = "shared", doc = include_str!("../docs/providers.md"))]
#![cfg_attr(feature = "shared", doc = include_str!("../docs/tags.md"))]
#![cfg_attr(feature = "shared", doc = include_str!("../docs/counters.md"))]
#![cfg_attr(feature = "shared", doc = include_str!("../docs/expirations.md"))]
