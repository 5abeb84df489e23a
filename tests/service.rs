//! Two copies of the example service, driven over HTTP.

#[path = "support"]
mod servers {
    pub mod postgres;
    pub mod process;
}

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use servers::postgres;
use servers::process::{Process, output, wait_for};
use ureq::http::Request;

fn example(name: &str) -> PathBuf {
    let built = output(Command::new(env!("CARGO")).args([
        "build",
        "--all-features",
        "--message-format=json",
        "--example",
        name,
    ]));
    let mut messages = built.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    messages.find_map(|message| message["executable"].as_str().map(PathBuf::from)).unwrap()
}

fn start(database: &str, settings: &[&str]) -> Process {
    let mut command = Command::new(example("service"));
    Process::start("KILL", |_, port| {
        command
            .args([
                "--database",
                database,
                "--store",
                database,
                "--listen",
                &format!("127.0.0.1:{port}"),
            ])
            .args(settings);
        command
    })
}

/// `line` is a method and a path.
fn send(copy: &Process, line: &str, token: &str, body: &str) -> ureq::http::Response<ureq::Body> {
    let (method, path) = line.split_once(' ').unwrap();
    let request =
        Request::builder().method(method).uri(format!("http://127.0.0.1:{}{path}", copy.port));
    let settings = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(Duration::from_secs(30)));
    settings
        .build()
        .new_agent()
        .run(request.header("authorization", format!("Bearer {token}")).body(body).unwrap())
        .unwrap()
}

fn text(copy: &Process, line: &str) -> String {
    send(copy, line, "", "").body_mut().read_to_string().unwrap()
}

fn get(copy: &Process, path: &str) -> Value {
    serde_json::from_str(&text(copy, &format!("GET {path}"))).unwrap_or_default()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_copies_stay_coherent_and_ride_out_a_database_outage() {
    let mut database = postgres::server(&[], &[]);
    let url = postgres::url(&database);
    let [a, b] = [(); 2].map(|()| start(&url, &["--login-idle", "2", "--rate-limit", "100000"]));

    assert_eq!(
        get(&a, "/users?ids=2,999,1"),
        json!([{"id": 2, "name": "user 2"}, {"id": 1, "name": "user 1"}])
    );
    assert_eq!(get(&b, "/users/1")["name"], "user 1");
    assert_eq!([&a, &b].map(|copy| get(copy, "/stats")["users"]["loads"].clone()), [3, 0]);
    let refused = ["GET /users/999", "GET /users?ids=x", "PUT /users/1", "GET /me"];
    assert_eq!(refused.map(|line| send(&a, line, "", "").status()), [404, 400, 400, 401]);

    let events = BufReader::new(send(&b, "GET /events", "", "").into_body().into_reader());
    let name = "'; DROP TABLE users; --";
    assert_eq!(send(&a, "PUT /users/1", "", name).status(), 204);
    assert_eq!(
        Vec::from_iter(events.lines().take(2).map(Result::unwrap)),
        ["event: deleted", r#"data: {"id":1}"#]
    );
    assert_eq!(get(&b, "/users/1"), json!({"id": 1, "name": name, "stale": false}));
    let stored = postgres::client(&database)
        .await
        .query_one("SELECT name FROM users WHERE id = 1", &[])
        .await;
    assert_eq!(stored.unwrap().get::<_, &str>(0), name);

    let [used, unused] = [(); 2].map(|()| text(&a, "POST /users/2/login"));
    for _ in 0..12 {
        assert_eq!(send(&b, "GET /me", &used, "").status(), 200);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert_eq!([&used, &unused].map(|token| send(&a, "GET /me", token, "").status()), [200, 401]);
    assert_eq!(send(&a, "DELETE /me", &used, "").status(), 204);
    wait_for("the logout", || send(&b, "GET /me", &used, "").status() == 401);

    database.stop();
    wait_for("a stale answer", || {
        get(&b, "/users/1") == json!({"id": 1, "name": name, "stale": true})
    });
    assert_eq!(
        [send(&b, "GET /users/50", "", "").status(), send(&b, "PUT /users/1", "", "lost").status()],
        [503; 2]
    );
    let metrics = text(&b, "GET /metrics");
    for series in [
        "hits_total",
        "loads_total",
        "stale_served_total",
        "store_errors_total",
        "expirations_total",
    ] {
        let count = metrics
            .lines()
            .find_map(|line| line.strip_prefix(&format!("ebbcache_{series}{{table=\"users\"}} ")));
        assert!(count.is_some_and(|count| count != "0"), "{series} in {metrics}");
    }

    database.restart();
    wait_for("a write", || send(&a, "PUT /users/1", "", "back").status() == 204);
    wait_for("recovery", || {
        get(&b, "/users/1") == json!({"id": 1, "name": "back", "stale": false})
    });

    let strict = start(&url, &["--rate-limit", "2"]);
    assert_eq!([(); 3].map(|()| send(&strict, "GET /users/1", "", "").status()), [200, 200, 429]);
    let shown = output(Command::new(example("two_processes")).arg(&url));
    assert!(shown.contains("reads Some(4)") && shown.ends_with("reads Some(5)"), "{shown}");
}
