//! A fixed window of requests for each address, counted across all copies of the service.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{StatusCode, header::RETRY_AFTER};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ebbcache::{Error, SharedTable, Store, Table};
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Limiter {
    pub table: SharedTable<IpAddr, i64>,
    limit: i64,
}

impl Limiter {
    pub async fn open(store: &Store, limit: u32) -> Result<Self, Error> {
        let table = Table::builder().name("requests").build_shared(store).await?;
        Ok(Self { table, limit: limit.into() })
    }
}

/// Behind a proxy, take the address from the header that your proxy sets.
pub async fn admit(
    State(limiter): State<Limiter>,
    ConnectInfo(client): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    // A store in trouble lets everyone in, or it would take the whole service down with it.
    let count = limiter.table.increment(client.ip(), 1, WINDOW).await.ok();
    let Some(end) = count.and_then(|count| count.deadline.filter(|_| count.value > limiter.limit))
    else {
        return next.run(request).await;
    };
    let wait = (end - Instant::now()).as_secs() + 1;
    (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, wait.to_string())]).into_response()
}
