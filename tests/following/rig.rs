//! A server with a table of three users, and a node that follows it.

use ebbcache::{Database, Outdated, Rows, Table};
use tokio::time::sleep;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::servers::postgres;
use crate::servers::process::Process;
pub use crate::waiting::{eventually, ms};

pub const USERS: &str = "CREATE TABLE users (id int PRIMARY KEY, name text, team text);
    INSERT INTO users VALUES (1, 'a', 'red'), (2, 'b', 'red'), (3, 'c', 'blue')";

pub const PARTITIONED: &str = "CREATE TABLE users (id int, name text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (3);
    CREATE TABLE high PARTITION OF users FOR VALUES FROM (3) TO (10);
    INSERT INTO users VALUES (1, 'a'), (2, 'b'), (3, 'c')";

pub const ALL: [i64; 3] = [1, 2, 3];
pub const NONE: [i64; 0] = [];

pub type Users = Table<i64, ()>;

pub struct Sql(pub Client);

impl Sql {
    pub async fn open(url: &str) -> Self {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        tokio::spawn(connection);
        Self(client)
    }

    /// Gives the first column of each row.
    pub async fn column(&self, statements: &str) -> Vec<String> {
        let answer = self.0.simple_query(statements).await;
        let first = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or("NULL").to_string()),
            _ => None,
        };
        let messages = answer.unwrap_or_else(|error| panic!("{statements}: {error:?}"));
        messages.into_iter().filter_map(first).collect()
    }

    pub async fn run(&self, statements: &str) {
        self.column(statements).await;
    }

    /// `rows` is what follows `FROM`.
    pub async fn count(&self, rows: &str) -> u64 {
        self.column(&format!("SELECT count(*) FROM {rows}")).await[0].parse().unwrap()
    }
}

pub struct Rig {
    pub db: Database,
    pub sql: Sql,
    pub url: String,
    pub server: Process,
}

impl Rig {
    pub async fn new(tables: &str) -> Self {
        Self::with_settings(tables, &[]).await
    }

    pub async fn with_settings(tables: &str, settings: &[&str]) -> Self {
        let server = postgres::server(settings, &[]);
        let url = postgres::url(&server);
        let sql = Sql::open(&url).await;
        sql.run(tables).await;
        Self { db: Database::connect(&url).await.unwrap(), sql, url, server }
    }

    pub fn url_of(&self, role: &str) -> String {
        self.url.replace("postgres@", &format!("{role}@"))
    }

    pub async fn session(&self) -> Sql {
        Sql::open(&self.url).await
    }

    pub async fn users(&self) -> Users {
        users_on(&self.db).await
    }

    /// The entries that a full table keeps once `statements` have run in `session`.
    pub async fn left_by(&self, session: &Sql, users: &Users, statements: &str) -> Vec<i64> {
        left_on(&self.db, session, users, statements).await
    }

    pub async fn left_after(&self, users: &Users, statements: &str) -> Vec<i64> {
        self.left_by(&self.sql, users, statements).await
    }

    pub async fn trigger(&self) -> String {
        let query = "SELECT tgname FROM pg_trigger WHERE tgname LIKE 'ebbcache%'";
        self.sql.column(query).await.remove(0)
    }
}

pub fn by_id(rows: &Rows) -> Users {
    Table::builder().follow(rows, |row| Ok(Outdated::Key(row.parse("id")?))).build()
}

/// A full table.
pub async fn users_on(db: &Database) -> Users {
    let users = by_id(&db.rows("users", &["id"]).await.unwrap());
    fill(&users);
    users
}

pub async fn left_on(db: &Database, session: &Sql, users: &Users, statements: &str) -> Vec<i64> {
    db.catch_up().await.unwrap();
    fill(users);
    session.run(statements).await;
    db.catch_up().await.unwrap();
    held(users)
}

pub fn fill(users: &Users) {
    ALL.into_iter().for_each(|id| _ = users.sync().set(id, ()));
}

pub fn held(users: &Users) -> Vec<i64> {
    ALL.into_iter().filter(|id| users.contains(id)).collect()
}

pub fn rename(id: i64) -> String {
    format!("UPDATE users SET name = name || '+' WHERE id = {id}")
}

/// With no proof, nothing is kept for over a second.
pub async fn assert_unproved(users: &Users) {
    fill(users);
    sleep(ms(1_050)).await;
    assert_eq!(held(users), NONE);
}
