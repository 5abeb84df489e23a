//! Readiness, events, statistics and metrics.

use std::convert::Infallible;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::routing::get;
use axum::{Json, Router};
use ebbcache::{BoxError, Cache, Database, Event, LoadingTable, Store, TableInfo};
use futures::StreamExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Map, Value, json};
use tokio_util::sync::CancellationToken;

use crate::unavailable;
use crate::users::User;

pub fn routes(
    cache: Cache,
    store: Store,
    commits: Database,
    users: LoadingTable<i64, User>,
    stop: CancellationToken,
) -> Result<Router, BoxError> {
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let metrics = async move || {
        ebbcache::report_metrics();
        prometheus.render()
    };
    let ready =
        async move || store.health().and(commits.health()).map(|()| "ready\n").map_err(unavailable);
    // The streams end on a stop, or they would hold it up.
    let events = async move || {
        let events = users.subscribe().map(describe).take_until(stop.cancelled_owned());
        Sse::new(events).keep_alive(KeepAlive::default())
    };
    let stats =
        async move || Json(cache.tables().into_iter().map(summarize).collect::<Map<_, _>>());
    Ok(Router::new()
        .route("/ready", get(ready))
        .route("/events", get(events))
        .route("/stats", get(stats))
        .route("/metrics", get(metrics)))
}

fn describe(event: Event<i64, User>) -> Result<sse::Event, Infallible> {
    Ok(sse::Event::default().event(event.name()).data(json!({ "id": event.key() }).to_string()))
}

fn summarize(TableInfo { name, len, stats, .. }: TableInfo) -> (String, Value) {
    let summary = json!({
        "entries": len,
        "hit_ratio": stats.hit_ratio(),
        "loads": stats.loads,
        "stale_served": stats.stale_served,
        "expired": stats.expired,
        "evicted": stats.evicted,
    });
    (name, summary)
}
