//! Code in the shapes that real programs have.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use ebbcache::{BatchLoader, BoxError, Change, ComputeError, Expiry, Table, Ttl, async_trait};
use futures::future::{join_all, try_join_all};
use rusqlite::types::Value;
use tokio::time::{Instant, sleep};

use crate::support::*;

#[derive(Debug, PartialEq)]
enum DbError {
    NotFound,
    Closed,
}

#[derive(Default)]
struct Connection {
    is_closed: bool,
    queries: u32,
}

impl Connection {
    async fn select_email(&mut self, user: &str) -> Result<String, DbError> {
        self.queries += 1;
        sleep(ms(1)).await;
        match user {
            _ if self.is_closed => Err(DbError::Closed),
            "nobody" => Err(DbError::NotFound),
            _ => Ok(format!("{user}@example.com")),
        }
    }
}

#[async_trait]
trait Directory: Send + Sync {
    async fn email(&self, db: &mut Connection, user: &str) -> Result<String, u16>;
    async fn port(&self, db: &mut Connection, text: &str) -> anyhow::Result<u16>;
}

#[derive(Default)]
struct CachedDirectory {
    emails: Table<String, String>,
    ports: Table<String, u16>,
}

#[async_trait]
impl Directory for CachedDirectory {
    async fn email(&self, db: &mut Connection, user: &str) -> Result<String, u16> {
        let email = self.emails.get_or_try_init(user, || db.select_email(user)).await;
        email.map_err(|error| match *error {
            DbError::NotFound => 404,
            DbError::Closed => 503,
        })
    }

    async fn port(&self, db: &mut Connection, text: &str) -> anyhow::Result<u16> {
        let port = self.ports.get_or_try_init(text, || async {
            db.queries += 1;
            text.parse().context("not a port")
        });
        port.await.map_err(|error| anyhow::anyhow!(error))
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_borrows_a_connection_and_keeps_its_own_error_type() {
    let request = async {
        let (directory, db) = (CachedDirectory::default(), &mut Connection::default());
        assert_eq!(directory.email(db, "harbour").await.unwrap(), "harbour@example.com");
        assert_eq!(directory.email(db, "nobody").await, Err(404));
        db.is_closed = true;
        assert!(directory.email(db, "harbour").await.is_ok());
        assert_eq!((directory.email(db, "pilot").await, db.queries), (Err(503), 3));
        assert_eq!(directory.port(db, "80").await.unwrap(), 80);
        assert_eq!(directory.port(db, "x").await.unwrap_err().to_string(), "not a port");
    };
    tokio::spawn(request).await.unwrap();
}

trait DnsCache {
    fn insert(&self, name: &str, address: Ipv4Addr, until: Instant);
    fn lookup(&self, name: &str) -> Option<(Ipv4Addr, Duration)>;
}

impl DnsCache for Table<String, Ipv4Addr> {
    fn insert(&self, name: &str, address: Ipv4Addr, until: Instant) {
        self.sync().set_with(name.into(), address, Expiry::at(until).and_idle(secs(100)));
    }

    fn lookup(&self, name: &str) -> Option<(Ipv4Addr, Duration)> {
        Some((self.sync().get(name)?, self.peek(name)?.deadline? - Instant::now()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_dns_cache_behind_a_sync_trait_gives_each_record_its_deadline() {
    let (cache, address): (Box<dyn DnsCache>, _) = (Box::new(Table::new()), Ipv4Addr::LOCALHOST);
    cache.insert("brief.example", address, Instant::now() + secs(30));
    cache.insert("long.example", address, Instant::now() + secs(300));
    sleep(secs(29)).await;
    assert_eq!(cache.lookup("brief.example"), Some((address, secs(1))));
    sleep(secs(1)).await;
    assert_eq!(cache.lookup("brief.example"), None);
    assert_eq!(cache.lookup("long.example"), Some((address, secs(270))), "not its idle limit");
}

struct Wallets {
    balances: Table<u64, u32>,
    limit: u32,
}

impl Wallets {
    async fn is_allowed(&self, amount: u32) -> bool {
        sleep(ms(5)).await;
        amount <= self.limit
    }

    async fn withdraw(
        &self,
        wallet: u64,
        amount: u32,
    ) -> Result<Option<u32>, ComputeError<&'static str>> {
        let decide = |balance: Option<u32>| async move {
            let left = balance.and_then(|balance| balance.checked_sub(amount)).ok_or("no funds")?;
            if self.is_allowed(amount).await {
                Ok(Change::Set(left))
            } else {
                Err("over the limit")
            }
        };
        self.balances.compute(wallet, decide).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_a_check_and_a_write_take_turns() {
    let wallets = Arc::new(Wallets { balances: Table::new(), limit: 50 });
    wallets.balances.set(1, 100).await;
    let withdraw = |amount| {
        let wallets = wallets.clone();
        tokio::spawn(async move { wallets.withdraw(1, amount).await })
    };
    let results = try_join_all([40, 60, 40, 40].map(withdraw)).await.unwrap();
    let failed = |why| Err(ComputeError::Failed(why));
    assert_eq!(results, [Ok(Some(60)), failed("over the limit"), Ok(Some(20)), failed("no funds")]);
}

#[tokio::test(start_paused = true)]
async fn a_token_is_cached_until_a_wall_clock_time() {
    #[derive(Clone)]
    struct Token {
        serial: u32,
        expires: SystemTime,
    }
    let until_expiry = |_: &String, token: &Token| Expiry::at_system_time(token.expires - secs(60));
    let (tokens, mut issued) = (Table::builder().expiry_by(until_expiry).build(), 0);
    let mut token = async |life| {
        let log_in = async || {
            issued += 1;
            Token { serial: issued, expires: SystemTime::now() + life }
        };
        tokens.get_or_init("billing", log_in).await.serial
    };
    assert_eq!(token(HOUR).await, 1);
    sleep(secs(3_530)).await;
    assert_eq!(token(HOUR).await, 1);
    sleep(secs(10)).await;
    assert_eq!((token(secs(59)).await, tokens.contains("billing")), (2, false));
    assert_eq!((token(HOUR * 10_000_000).await, tokens.ttl("billing")), (3, Some(Ttl::Never)));
}

struct Authors(Mutex<(rusqlite::Connection, Vec<usize>)>);

#[async_trait]
impl BatchLoader<i64, String> for &'static Authors {
    async fn load_many(&self, ids: &[i64]) -> Result<HashMap<i64, String>, BoxError> {
        let (db, sizes) = &mut *self.0.lock().unwrap();
        sizes.push(ids.len());
        let ids = Rc::new(Vec::from_iter(ids.iter().copied().map(Value::from)));
        let mut select = db.prepare("SELECT id, name FROM authors WHERE id IN rarray(?1)")?;
        let rows = select.query_map([ids], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

#[tokio::test(start_paused = true)]
async fn a_fan_out_of_single_gets_shares_one_in_query() -> Result<(), BoxError> {
    let db = rusqlite::Connection::open_in_memory()?;
    rusqlite::vtab::array::load_module(&db)?;
    db.execute("CREATE TABLE authors (id INTEGER PRIMARY KEY, name TEXT)", ())?;
    for id in 0..99 {
        db.execute("INSERT INTO authors VALUES (?1, 'author ' || ?1)", [id])?;
    }
    let source: &Authors = Box::leak(Box::new(Authors(Mutex::new((db, Vec::new())))));
    let authors = &Table::builder().not_found_ttl(HOUR).batch_loader(source).build();

    let resolve_author = |post: i64| async move { authors.get(&(post % 100)).await.unwrap() };
    let expected = (0..500).map(|post| (post % 100 < 99).then(|| format!("author {}", post % 100)));
    assert_eq!(join_all((0..500).map(resolve_author)).await, Vec::from_iter(expected));
    assert_eq!(source.0.lock().unwrap().1, [1, 99], "the first miss waits for nothing");
    assert_eq!(authors.len(), 99);
    Ok(())
}
