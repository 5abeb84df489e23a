//! Runs the programs that the doctests only compile, since they need a database.

#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../support"]
mod servers {
    pub mod cargo;
    pub mod postgres;
    pub mod process;
}

use std::path::Path;
use std::process::Command;

use pulldown_cmark::{CodeBlockKind, Tag, TagEnd};
use servers::process::output;
use servers::{cargo, postgres};

use crate::pages::manual;

const USERS: &str = "DROP TABLE IF EXISTS users;
    CREATE TABLE users (id int8 PRIMARY KEY, name text, team_id int8);
    INSERT INTO users VALUES (7, 'Ada', 1)";

/// The arguments that give `rustc` the libraries which the tests were built with.
fn libraries() -> Vec<String> {
    let mut arguments = Vec::new();
    for message in cargo::build_example("quickstart") {
        if let Some(name @ ("ebbcache" | "sqlx" | "tokio")) = message["target"]["name"].as_str() {
            let file = Path::new(message["filenames"][0].as_str().unwrap());
            arguments.push(format!("--extern={name}={}", file.display()));
            arguments.push(format!("-Ldependency={}", file.parent().unwrap().display()));
        }
    }
    arguments
}

#[tokio::test]
async fn those_that_need_a_database_run_on_one() {
    let (server, folder) = (postgres::server(&[], &[]), tempfile::tempdir().unwrap());
    let (source, program) = (folder.path().join("main.rs"), folder.path().join("main"));
    let (admin, libraries) = (postgres::client(&server).await, libraries());
    let mut printed = Vec::new();
    for page in manual() {
        for (tag, code) in page.elements(|end| end == TagEnd::CodeBlock) {
            let Tag::CodeBlock(CodeBlockKind::Fenced(language)) = tag else { continue };
            match &*language {
                "rust,no_run" => {}
                "rust" | "rust,test_harness" | "sh" | "sql" | "text" => continue,
                other => panic!("{:?}: no test runs a block of `{other}`", page.path),
            }
            std::fs::write(&source, code).unwrap();
            let mut rustc = Command::new("rustc");
            output(
                rustc.arg("--edition=2024").args(&libraries).arg(&source).arg("-o").arg(&program),
            );
            admin.batch_execute(USERS).await.unwrap();
            printed
                .push(output(Command::new(&program).env("DATABASE_URL", postgres::url(&server))));
        }
    }
    // The README's prints, and the others assert.
    assert_eq!(printed[0].trim(), r#"Some("Ada")"#);
    assert!(printed.len() > 1);
}
