use ebbcache::{Table, memoize};

struct Pool;

#[memoize]
fn argument_that_is_no_key(_pool: &Pool) {}

#[memoize]
fn value_that_is_not_clone() -> Result<Pool, ()> {
    Ok(Pool)
}

#[memoize(ttl = 60)]
fn unknown_setting() {}

#[memoize(table = pool, skip(pool))]
async fn no_table(pool: &Pool) {}

#[memoize(table = table, skip(table))]
fn other_key(table: &Table<u8, u8>, _word: &str) -> u8 {
    0
}

#[memoize(table = table, skip(table))]
fn other_value(table: &Table<u8, u8>, _id: u8) -> bool {
    true
}

fn main() {}
