//! An axum service over PostgreSQL, any number of whose processes stay in step. Users and their
//! lists follow the database, and logins and the rate limit are in shared tables. It checks no
//! password, so keep it on loopback.
//!
//! `examples/service/run` starts one with a throwaway database, and prints that database's URL. To
//! start a second, run this example with all features, and with `--database URL --store URL
//! --listen 127.0.0.1:3001`.
//!
//! - `GET /users/1` and `GET /users?ids=1,2,3` use a batch loader, and give stale answers while the
//!   database is down.
//! - `GET /directory/1` gives the users with the ten ids from that one on, with a tag for each.
//! - `PUT /users/1`, with a name as its body, writes with no `delete`. The user leaves every
//!   process, with every page that lists them. A write from `psql` does the same.
//! - `POST /users/1/login` gives a bearer token with an idle limit, for `GET` and `DELETE /me`.
//! - `GET /users/1/sign-outs` says how many of that user's logins have expired.
//! - More than 600 of those requests in a minute meet one rate limit for all processes.
//! - `GET /ready`, `/events`, `/stats` and `/metrics` show health, events and counts.
//!
//! It starts while the store is down. Until the store is up, users are served, no rate is limited,
//! and logins and `/ready` answer 503. On SIGTERM or Ctrl-C it stops taking requests, and gives
//! those under way 10 s. It finishes the sign-out that it is recording, and then closes the store.

mod database;
mod directory;
mod limits;
mod logins;
mod observe;
mod sign_outs;
mod users;

use std::net::SocketAddr;
use std::time::Duration;

use axum::http::StatusCode;
use axum::{Router, middleware};
use clap::Parser;
use ebbcache::{BoxError, Cache, Database, Store};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// How long the requests under way may hold up a stop.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Settings {
    /// The PostgreSQL URL of the database with the users
    #[arg(long)]
    database: String,
    /// A Redis or PostgreSQL URL, for the logins and the rate limit [default: none]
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
    /// How many requests an address may make in a minute, to all copies together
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
    let (settings, cache, stop) = (Settings::parse(), Cache::new(), CancellationToken::new());
    tracing_subscriber::fmt::init();
    let store = match &settings.store {
        // It connects in the background, so the service starts even while the store is down.
        Some(url) => Store::builder(url).connect_lazy()?,
        None => Store::memory(),
    };
    let database = database::open(&settings.database).await?;
    let commits = Database::connect(&settings.database).await?;
    let [user_ttl, login_idle] = [settings.user_ttl, settings.login_idle].map(Duration::from_secs);
    let users = users::Users::open(database.clone(), commits.clone(), user_ttl).await?;
    let logins = logins::Logins::open(&users, &store, login_idle).await?;
    let limiter = limits::Limiter::open(&store, settings.rate_limit).await?;
    cache.add(&users.table)?;
    cache.add(&users.directory)?;
    cache.add(&logins.table)?;
    cache.add(&limiter.table)?;
    let recorder = tokio::spawn(sign_outs::record(
        logins.table.expirations()?,
        database.clone(),
        stop.clone(),
    ));

    let app = Router::new()
        .merge(users.clone().routes())
        .merge(directory::routes(users.directory.clone()))
        .merge(logins.routes())
        .merge(sign_outs::routes(database))
        .layer(middleware::from_fn_with_state(limiter, limits::admit))
        .merge(observe::routes(cache, store.clone(), commits, users.table.clone(), stop.clone())?);
    let told_to_stop = stop_signal()?;
    let listener = TcpListener::bind(settings.listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let server = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>());
    let server =
        tokio::spawn(server.with_graceful_shutdown(stop.clone().cancelled_owned()).into_future());

    told_to_stop.await;
    stop.cancel();
    if tokio::time::timeout(GRACE, futures::future::join(server, recorder)).await.is_err() {
        tracing::warn!("stopping with work still under way");
    }
    // Last, since the requests that were under way needed it.
    store.close().await?;
    println!("the store is closed");
    Ok(())
}

/// It listens from this call on, so that no signal is missed before it is awaited.
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
