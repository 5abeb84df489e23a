//! TLS for both stores. It reads the process's rustls provider, and never installs one.

mod config;
mod verifier;

#[cfg(feature = "postgres")]
pub(crate) use config::provider;
pub(crate) use config::{Checks, client_config};
