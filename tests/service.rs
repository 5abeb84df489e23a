//! Two copies of the example service, driven over HTTP.

#[path = "support"]
mod servers {
    pub mod cargo;
    pub mod postgres;
    pub mod process;
}

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use servers::process::{Process, output, wait_for};
use servers::{cargo, postgres};
use ureq::http::Request;

fn example(name: &str) -> PathBuf {
    let messages = cargo::build_example(name);
    messages.iter().find_map(|message| message["executable"].as_str().map(PathBuf::from)).unwrap()
}

struct Service {
    process: Process,
    log: PathBuf,
}

fn start(database: &str, store: &str, settings: &[&str]) -> Service {
    let (mut command, mut log) = (Command::new(example("service")), PathBuf::new());
    let process = Process::start("KILL", |folder, port| {
        log = folder.join("log");
        let address = format!("127.0.0.1:{port}");
        command
            .args(["--database", database, "--store", store, "--listen", &address])
            .args(settings);
        command
    });
    Service { process, log }
}

/// `line` is a method and a path.
fn send(copy: &Service, line: &str, token: &str, body: &str) -> ureq::http::Response<ureq::Body> {
    let (method, path) = line.split_once(' ').unwrap();
    let request = Request::builder()
        .method(method)
        .uri(format!("http://127.0.0.1:{}{path}", copy.process.port));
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

fn text(copy: &Service, line: &str) -> String {
    send(copy, line, "", "").body_mut().read_to_string().unwrap()
}

fn get(copy: &Service, path: &str) -> Value {
    serde_json::from_str(&text(copy, &format!("GET {path}"))).unwrap_or_default()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_copies_stay_coherent_and_ride_out_a_database_outage() {
    let mut database = postgres::server(&[], &[]);
    let url = postgres::url(&database);
    let [a, b] =
        [(); 2].map(|()| start(&url, &url, &["--login-idle", "2", "--rate-limit", "100000"]));
    wait_until_ready([&a, &b]);

    assert_eq!(
        get(&a, "/users?ids=2,999,1"),
        json!([{"id": 2, "name": "user 2"}, {"id": 1, "name": "user 1"}])
    );
    assert_eq!(get(&b, "/users/1")["name"], "user 1");
    assert_eq!([&a, &b].map(|copy| get(copy, "/stats")["users"]["loads"].clone()), [3, 1]);
    let refused = ["GET /users/999", "GET /users?ids=x", "PUT /users/1", "GET /me"];
    assert_eq!(refused.map(|line| status(&a, line, "")), [404, 400, 400, 401]);

    let events = BufReader::new(send(&b, "GET /events", "", "").into_body().into_reader());
    let name = "'; DROP TABLE users; --";
    assert_eq!(send(&a, "PUT /users/1", "", name).status(), 204);
    assert_eq!(get(&a, "/users/1")["name"], name);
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
        assert_eq!(status(&b, "GET /me", &used), 200);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert_eq!([&used, &unused].map(|token| status(&a, "GET /me", token)), [200, 401]);
    assert_eq!(status(&a, "DELETE /me", &used), 204);
    wait_for("the logout", || status(&b, "GET /me", &used) == 401);

    database.stop();
    wait_for("a stale answer", || {
        get(&b, "/users/1") == json!({"id": 1, "name": name, "stale": true})
    });
    assert_eq!(
        [status(&b, "GET /users/50", ""), send(&b, "PUT /users/1", "", "lost").status().as_u16()],
        [503; 2]
    );
    let metrics = text(&b, "GET /metrics");
    for series in [
        "hits_total",
        "loads_total",
        "stale_served_total",
        "invalidations_heard_total",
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

    let shown = output(Command::new(example("two_processes")).arg(&url));
    assert!(shown.contains("reads Some(4)") && shown.ends_with("reads Some(5)"), "{shown}");
    let shown = output(Command::new(example("linked")).arg(&url));
    assert!(shown.contains("low tide") && shown.ends_with(r#"Some("high tide")"#), "{shown}");
}

fn status(copy: &Service, line: &str, token: &str) -> u16 {
    send(copy, line, token, "").status().as_u16()
}

fn wait_until_ready(copies: [&Service; 2]) {
    wait_for("readiness", || copies.iter().all(|copy| status(copy, "GET /ready", "") == 200));
}

#[tokio::test(flavor = "multi_thread")]
async fn two_copies_start_without_their_store_survive_its_restart_and_stop_cleanly() {
    let [database, mut store] = [(); 2].map(|()| postgres::server(&[], &[]));
    let (database_url, store_url) = (postgres::url(&database), postgres::url(&store));
    store.stop();
    let settings = ["--login-idle", "4", "--rate-limit", "100000"];
    let [a, b] = [(); 2].map(|()| start(&database_url, &store_url, &settings));
    let lines = ["GET /ready", "GET /users/1", "POST /users/1/login"];
    assert_eq!(lines.map(|line| status(&a, line, "")), [503, 200, 503]);
    store.restart();
    wait_until_ready([&a, &b]);

    // Every page that lists a renamed user is loaded again, and no other.
    let names =
        || [1, 5, 11].map(|first| get(&b, &format!("/directory/{first}"))[0]["name"].clone());
    assert_eq!(names(), ["user 1", "user 5", "user 11"]);
    assert_eq!(send(&a, "PUT /users/5", "", "renamed").status(), 204);
    wait_for("the tag", || names()[1] == "renamed");
    wait_for("the other page", || get(&b, "/directory/1")[4]["name"] == "renamed");
    assert_eq!(get(&b, "/stats")["directory"]["loads"], 5);

    // Another program's write is heard too.
    assert_eq!((get(&b, "/directory/101"), status(&b, "GET /users/105", "")), (json!([]), 404));
    let insert = "INSERT INTO users VALUES (105, 'new')";
    postgres::client(&database).await.batch_execute(insert).await.unwrap();
    wait_for("the new user", || get(&b, "/directory/101")[0]["name"] == "new");
    wait_for("the miss to go", || status(&b, "GET /users/105", "") == 200);

    let tokens = [1, 2].map(|user| text(&a, &format!("POST /users/{user}/login")));
    assert_eq!(tokens.each_ref().map(|token| status(&b, "GET /me", token)), [200; 2]);
    assert_eq!(status(&b, "DELETE /me", &tokens[0]), 204);

    // The last login expires around the restart, and is still recorded once.
    store.stop();
    wait_for("the outage", || status(&b, "GET /ready", "") == 503);
    assert_eq!(get(&b, "/users/3")["name"], "user 3");
    store.restart();
    wait_until_ready([&a, &b]);
    wait_for("a sign-out", || get(&a, "/users/2/sign-outs") == 1);

    // A write that is under way at SIGTERM ends, and reaches the other copy.
    assert_eq!(get(&b, "/users/4")["name"], "user 4");
    let (blocker, observer) =
        (postgres::client(&database).await, postgres::client(&database).await);
    blocker.batch_execute("BEGIN; SELECT FROM users WHERE id = 4 FOR UPDATE").await.unwrap();
    let run = |sql| futures::executor::block_on(observer.query(sql, &[])).unwrap();
    let _open_stream = send(&a, "GET /events", "", "");
    std::thread::scope(|scope| {
        let write = scope.spawn(|| send(&a, "PUT /users/4", "", "late").status());
        wait_for("the write", || !run("SELECT FROM pg_locks WHERE NOT granted").is_empty());
        a.process.signal("TERM");
        wait_for("the stop", || TcpStream::connect(("127.0.0.1", a.process.port)).is_err());
        futures::executor::block_on(blocker.batch_execute("COMMIT")).unwrap();
        assert_eq!(write.join().unwrap(), 204);
    });
    let log = |copy: &Service| std::fs::read_to_string(&copy.log).unwrap();
    wait_for("the store to close", || log(&a).contains("the store is closed"));
    assert!(!log(&a).contains("still under way"), "{}", log(&a));
    wait_for("the new name", || get(&b, "/users/4")["name"] == "late");

    text(&b, "POST /users/2/login");
    wait_for("the other copy's listener", || get(&b, "/users/2/sign-outs") == 2);
    assert_eq!(get(&b, "/users/1/sign-outs"), 0, "that login was ended, and did not expire");

    // Only `close` waits for a failed delete, and fails when it gives up.
    let token = text(&b, "POST /users/3/login");
    store.stop();
    assert_eq!(status(&b, "DELETE /me", &token), 503);
    b.process.signal("TERM");
    wait_for("the close to fail", || log(&b).contains("closed with invalidations undelivered"));
    assert!(!log(&b).contains("the store is closed"), "{}", log(&b));
}

#[test]
fn two_copies_share_one_rate_limit() {
    let database = postgres::server(&[], &[]);
    let url = postgres::url(&database);
    let [a, b] = [(); 2].map(|()| start(&url, &url, &["--rate-limit", "3"]));
    wait_until_ready([&a, &b]);
    let statuses = [&a, &b, &a, &b, &a].map(|copy| status(copy, "GET /users/1", ""));
    assert_eq!(statuses, [200, 200, 200, 429, 429]);
    assert!(send(&b, "GET /users/1", "", "").headers().contains_key("retry-after"));
}
