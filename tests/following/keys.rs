//! A column's text, whoever wrote the row.

use std::sync::{Arc, Mutex};

use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use ebbcache::{Outdated, Table};
use uuid::Uuid;

use crate::rig::*;

const ODD_SESSION: &str = "SET DateStyle = 'German, DMY'; SET TimeZone = 'Asia/Kathmandu';
    SET bytea_output = escape; SET extra_float_digits = -10; SET IntervalStyle = iso_8601;
    SET standard_conforming_strings = off";

#[tokio::test(flavor = "multi_thread")]
async fn the_text_does_not_depend_on_the_writers_settings() {
    let columns = [
        ("int8", "'-9000000000'", Some("-9000000000")),
        ("text", "$$a \"b\", {c} 'é' \\ NULL\n$$", Some("a \"b\", {c} 'é' \\ NULL\n")),
        ("text", "''", Some("")),
        ("text", "'t'", Some("t")),
        ("text", "NULL", None),
        ("bool", "true", Some("true")),
        ("flag", "false", Some("false")),
        ("date", "'2026-01-31'", Some("2026-01-31")),
        ("timestamp", "'2026-01-31 09:30'", Some("2026-01-31T09:30:00")),
        ("timestamptz", "'2026-01-31 09:30:00.5+01'", Some("2026-01-31T08:30:00.5Z")),
        ("bytea", "decode('00ff', 'hex')", Some("\\x00ff")),
        ("float8", "0.123456789012", Some("0.123456789012")),
        ("interval", "'26 hours'", Some("26:00:00")),
        ("int[]", "'{1,2}'", Some("{1,2}")),
        ("pair", "ROW(NULL, NULL)", Some("(,)")),
    ];
    let names = Vec::from_iter((0..columns.len()).map(|place| format!("c{place}")));
    let types =
        Vec::from_iter(names.iter().zip(columns).map(|(name, it)| format!("{name} {}", it.0)));
    let rig = Rig::new(&format!(
        "CREATE DOMAIN flag AS bool; CREATE TYPE pair AS (a int, b int); CREATE TABLE things ({})",
        types.join(", ")
    ))
    .await;
    let rows = rig.db.rows("things", &Vec::from_iter(names.iter().map(String::as_str))).await;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let texts = seen.clone();
    let builder = Users::builder().follow(&rows.unwrap(), move |row| {
        texts.lock().unwrap().extend(names.iter().map(|name| row.text(name).map(String::from)));
        Ok(Outdated::Nothing)
    });
    let insert = format!("INSERT INTO things VALUES ({})", columns.map(|it| it.1).join(", "));
    rig.sql.run(ODD_SESSION).await;
    assert_eq!(rig.left_after(&builder.build(), &insert).await, ALL);
    assert_eq!(*seen.lock().unwrap(), columns.map(|it| it.2.map(String::from)));
    assert_eq!(rig.sql.column("SHOW TimeZone").await, ["Asia/Kathmandu"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_of_several_columns_parses_into_rusts_usual_types() {
    let table = "CREATE TABLE visits (who uuid, day date, at timestamptz, local timestamp)";
    let rig = Rig::new(table).await;
    let rows = rig.db.rows("visits", &["who", "day", "at", "local"]).await.unwrap();
    let visits = Table::<(Uuid, NaiveDate, DateTime<Utc>, NaiveDateTime), ()>::builder()
        .follow(&rows, |row| {
            let (at, local) = (row.parse("at")?, row.parse("local")?);
            Ok(Outdated::Key((row.parse("who")?, row.parse("day")?, at, local)))
        })
        .build();
    let at = DateTime::from_timestamp(86_400, 0).unwrap();
    let keys = [7, 8].map(|who| (Uuid::from_u128(who), at.date_naive(), at, at.naive_utc()));
    keys.iter().for_each(|key| _ = visits.sync().set(*key, ()));

    let values = format!("'{}', '1970-01-02', to_timestamp(86400), '1970-01-02'", keys[0].0);
    rig.sql.run(&format!("{ODD_SESSION}; INSERT INTO visits VALUES ({values})")).await;
    rig.db.catch_up().await.unwrap();
    assert_eq!(keys.map(|key| visits.contains(&key)), [false, true]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_huge_named_column_stays_out_of_the_log_and_empties_the_table() {
    let rig = Rig::new(USERS).await;
    let users = by_id(&rig.db.rows("users", &["id", "name"]).await.unwrap());
    let insert = |id, bytes| format!("INSERT INTO users VALUES ({id}, repeat('x', {bytes}))");
    assert_eq!(rig.left_after(&users, &insert(4, 60_000)).await, ALL);
    assert_eq!(rig.left_after(&users, &insert(5, 70_000)).await, NONE);
    assert_eq!(rig.sql.count("ebbcache_log WHERE texts IS NULL").await, 1);

    let many = "INSERT INTO users SELECT generate_series(10, 700), repeat('x', 60000)";
    assert_eq!(rig.left_after(&users, many).await, NONE, "a poll holds 32 MiB");
}
