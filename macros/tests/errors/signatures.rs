use ebbcache::memoize;

struct Shop;

impl Shop {
    #[memoize]
    async fn method(&self, _item: &str) {}

    #[memoize]
    fn associated() -> Self {
        Shop
    }
}

#[memoize]
const fn constant() {}

#[memoize]
fn mutable_argument(_text: &mut String) {}

#[memoize]
fn borrow_inside_an_argument(_words: &[&str]) {}

#[memoize]
fn argument_of_any_type(_text: impl AsRef<str>) {}

#[memoize]
fn borrowed_value(text: &str) -> Result<&str, ()> {
    Ok(text)
}

#[memoize]
fn value_of_any_type() -> impl Future<Output = ()> {
    async {}
}

#[memoize]
fn generic_key<T>(_item: T) {}

#[memoize]
fn generic_outside_the_key<T: std::str::FromStr>(text: &str) -> bool {
    text.parse::<T>().is_ok()
}

#[memoize]
fn generic_in_a_bound<T>()
where
    String: From<T>,
{
}

#[memoize(table = TABLE)]
fn generic_in_the_error<T: std::str::FromStr>(text: &str) -> Result<bool, T::Err> {
    text.parse::<T>().map(|_| true)
}

#[memoize(skip(_pool))]
fn half_a_pattern((_pool, _id): (u8, u8)) {}

fn main() {}
