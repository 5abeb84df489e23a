//! Logins that end when they go unused. A real service would check a password first.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use axum::routing::{get, post};
use axum::{Json, Router};
use ebbcache::{Error, Expiry, SharedTable, Store, Table};
use rand::distr::{Alphanumeric, SampleString};

use crate::users::{Answer, Users};
use crate::{Reply, unavailable};

const LONGEST: Duration = Duration::from_secs(12 * 3_600);
/// How long an expired login waits for some copy of the service to record it.
const KEEP_REPORTS: Duration = Duration::from_secs(24 * 3_600);
const TOKEN_LENGTH: usize = 32;
const NOT_LOGGED_IN: (StatusCode, &str) = (StatusCode::UNAUTHORIZED, "not logged in\n");

#[derive(Clone)]
pub struct Logins {
    pub table: SharedTable<String, i64>,
    users: Users,
}

impl Logins {
    pub async fn open(users: &Users, store: &Store, idle: Duration) -> Result<Self, Error> {
        let builder = Table::builder()
            .name("logins")
            .max_entries(100_000)
            .expiry(Expiry::ttl(LONGEST).and_idle(idle))
            .report_expirations(KEEP_REPORTS);
        Ok(Self { table: builder.build_shared(store).await?, users: users.clone() })
    }

    pub fn routes(self) -> Router {
        Router::new()
            .route("/users/{id}/login", post(log_in))
            .route("/me", get(me).delete(log_out))
            .with_state(self)
    }
}

fn token(headers: &HeaderMap) -> Reply<&str> {
    let token = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = token.filter(|(scheme, token)| {
        scheme.eq_ignore_ascii_case("bearer") && token.len() == TOKEN_LENGTH
    });
    token.map(|(_, token)| token).ok_or(NOT_LOGGED_IN)
}

async fn log_in(State(logins): State<Logins>, Path(id): Path<i64>) -> Reply<String> {
    _ = logins.users.find(id).await?;
    let token = Alphanumeric.sample_string(&mut rand::rng(), TOKEN_LENGTH);
    logins.table.set(token.clone(), id).await.map_err(unavailable)?;
    Ok(token)
}

async fn me(State(logins): State<Logins>, headers: HeaderMap) -> Reply<Json<Answer>> {
    let id = logins.table.get(token(&headers)?).await.map_err(unavailable)?;
    logins.users.find(id.ok_or(NOT_LOGGED_IN)?).await
}

async fn log_out(State(logins): State<Logins>, headers: HeaderMap) -> Reply<StatusCode> {
    logins.table.delete(token(&headers)?).await.map_err(unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}
