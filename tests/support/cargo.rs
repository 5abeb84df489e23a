//! Asks Cargo for what it has built.

use std::process::Command;

use serde_json::Value;

use super::process::output;

/// Builds an example, and gives Cargo's message about it and about each library that it needs.
pub fn build_example(name: &str) -> Vec<Value> {
    let mut cargo = Command::new(env!("CARGO"));
    // `cargo test` sets these, and `ring` is built again whenever they change.
    for (variable, _) in std::env::vars() {
        if variable.starts_with("CARGO_PKG_") || variable.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(variable);
        }
    }
    cargo.args(["build", "--all-features", "--message-format=json", "--example", name]);
    output(&mut cargo).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
