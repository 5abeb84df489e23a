//! What tables, the client and the back ends agree on. It imports none of them.
//!
//! A table asks for an [`Operation`], and gets that operation's own type of output. A back end gets
//! a [`Batch`], which has a variant for each operation.
#![cfg_attr(
    not(all(feature = "redis", feature = "postgres")),
    allow(dead_code, unused_imports, reason = "each server uses parts that no other store does")
)]

mod admission;
mod backend;
mod batch;
mod credentials;
mod fault;
mod invalidation;
mod liveness;
mod notice;
mod operations;
mod replies;
mod server_clock;
mod settings;
mod space;
mod token;

pub use credentials::Credentials;
pub(crate) use {
    admission::*, backend::*, batch::*, credentials::CredentialSource, fault::*, invalidation::*,
    liveness::*, notice::*, operations::*, replies::*, server_clock::*, settings::*, space::*,
    token::*,
};
