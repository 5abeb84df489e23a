use ebbcache::memoize;

#[memoize(skip(poll))]
fn unknown_argument(_pool: u8) {}

#[memoize(skip = pool)]
fn skip_without_parentheses(_pool: u8) {}

#[memoize(max_entries(10))]
fn setting_without_equals() {}

#[memoize(60)]
fn value_without_a_name() {}

#[memoize(table = A, table = B)]
fn two_tables() {}

#[memoize(table = A, max_entries = 10)]
fn setting_beside_a_table() {}

#[memoize(loader_fn = load)]
fn loader() {}

#[memoize]
struct NotAFunction;

fn main() {}
