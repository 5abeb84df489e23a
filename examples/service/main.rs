//! A web service over PostgreSQL rows. `docs/service.md` says how to run it and what it answers.

mod limits;
mod logins;
mod observe;
mod users;

use std::net::SocketAddr;
use std::time::Duration;

use axum::http::StatusCode;
use axum::{Router, middleware};
use clap::Parser;
use ebbcache::{BoxError, Cache, Store};
use tokio::net::TcpListener;

#[derive(Parser)]
struct Settings {
    /// The PostgreSQL URL of the database with the users
    #[arg(long)]
    database: String,
    /// A Redis or PostgreSQL URL, for copies of the service to share [default: none]
    #[arg(long)]
    store: Option<String>,
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// How many seconds a user stays cached
    #[arg(long, default_value_t = 300)]
    user_ttl: u64,
    /// How many seconds a login may go unused
    #[arg(long, default_value_t = 1_800)]
    login_idle: u64,
    /// How many requests an address may make in a minute
    #[arg(long, default_value_t = 600)]
    rate_limit: u32,
}

type Reply<T> = Result<T, (StatusCode, &'static str)>;

fn unavailable(cause: impl Into<BoxError>) -> (StatusCode, &'static str) {
    tracing::error!("{}", cause.into());
    (StatusCode::SERVICE_UNAVAILABLE, "try again later\n")
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (settings, cache) = (Settings::parse(), Cache::new());
    tracing_subscriber::fmt::init();
    let store = match &settings.store {
        Some(url) => Store::connect(url).await?,
        None => Store::memory(),
    };
    let users =
        users::Users::open(&settings.database, &store, Duration::from_secs(settings.user_ttl))
            .await?;
    let logins =
        logins::Logins::open(&users, &store, Duration::from_secs(settings.login_idle)).await?;
    cache.add(&users.table)?;
    cache.add(&logins.table)?;
    let limiter = limits::Limiter::open(&cache, settings.rate_limit)?;

    let app = Router::new()
        .merge(users.clone().routes())
        .merge(logins.routes())
        .layer(middleware::from_fn_with_state(limiter, limits::admit))
        .merge(observe::routes(cache, users.table.local().clone())?);
    let listener = TcpListener::bind(settings.listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
