//! A fixed window of requests for each address. Each copy of the service counts its own.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{StatusCode, header::RETRY_AFTER};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ebbcache::{Cache, Error, Table};
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Limiter {
    counts: Table<IpAddr, u32>,
    limit: u32,
}

impl Limiter {
    pub fn open(cache: &Cache, limit: u32) -> Result<Self, Error> {
        Ok(Self {
            counts: cache
                .table_with("requests", |builder| builder.max_entries(1_000_000).build())?,
            limit,
        })
    }
}

pub async fn admit(
    State(limiter): State<Limiter>,
    ConnectInfo(client): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let count =
        limiter.counts.upsert(client.ip(), WINDOW, |n| n.map_or(1, |n| n.saturating_add(1))).await;
    let Some(end) = count.expires_at.filter(|_| count.value > limiter.limit) else {
        return next.run(request).await;
    };
    let wait = (end - Instant::now()).as_secs() + 1;
    (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, wait.to_string())]).into_response()
}
