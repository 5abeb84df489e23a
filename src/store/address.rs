//! A store's URL. No error quotes more than its scheme, since it may hold a password.

use crate::Error;

const SCHEMES: [&str; 9] = [
    "redis",
    "rediss",
    "redis+cluster",
    "rediss+cluster",
    "redis+sentinel",
    "rediss+sentinel",
    "redis+unix",
    "postgres",
    "postgresql",
];

/// The whole URL, with one of `SCHEMES`.
pub(crate) fn normalize(url: &str) -> Result<String, Error> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase().replace("valkey", "redis");
    if !SCHEMES.contains(&scheme.as_str()) {
        let schemes = SCHEMES.join("://, ");
        let is_word = !scheme.is_empty() && scheme.chars().all(|c| c.is_alphabetic() || c == '+');
        let problem = match url.trim() {
            "" => "is empty".into(),
            _ if is_word => format!("starts with {scheme}://"),
            _ => "has no scheme".into(),
        };
        let cause = format!(
            "the store's URL {problem}: it must start with {schemes}://, valkey:// or valkeys://"
        );
        return Err(Error::config(cause));
    }
    Ok(format!("{scheme}://{rest}"))
}

/// The Cargo feature that serves a normalized URL.
pub(super) fn feature(url: &str) -> &'static str {
    if url.starts_with("redis") { "redis" } else { "postgres" }
}

#[test]
fn a_wrong_scheme_is_named_and_a_password_is_not() {
    for (url, problem) in [
        (" ", "is empty"),
        ("Rediz://host", "starts with rediz://"),
        ("host:6379", "has no scheme"),
        ("app:hunter2@host/?next=redis://host", "has no scheme"),
    ] {
        let error = normalize(url).unwrap_err().to_string();
        assert!(error.contains(problem) && !error.contains("hunter2"), "{error}");
    }
}

#[cfg(all(test, feature = "redis", feature = "postgres"))]
mod tests {
    use super::super::{contract::StoreSettings, postgres::Postgres, redis::Redis};
    use super::*;
    use crate::{ErrorKind, Store};

    /// It builds the clients, and connects to nothing.
    #[test]
    fn arbitrary_urls_parse_or_fail_without_quoting_the_password() {
        let pieces = [
            ":",
            "/",
            "@",
            ",",
            "?",
            "&",
            "=",
            "#",
            "%",
            "%FF",
            "[",
            "]",
            "::1",
            "host",
            "1",
            "99999",
            "é",
            " ",
            "sslmode=disable",
        ];
        let (mut rng, mut parsed) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..3_000 {
            let mut noise = || -> String {
                let piece = |rng: &mut fastrand::Rng| match rng.u8(..8) {
                    0 => rng.char(..).to_string(),
                    _ => pieces[rng.usize(..pieces.len())].into(),
                };
                (0..rng.usize(..4)).map(|_| piece(&mut rng)).collect()
            };
            let start = format!("user:{}hunter2{}@host{}", noise(), noise(), noise());
            let (end, scheme) = (noise(), rng.choice(SCHEMES).unwrap());
            let option = if scheme.starts_with("redis") { "protocol=2" } else { "sslmode=disable" };
            let url = format!("{}://{start}?{option}{end}", scheme.to_uppercase());
            let settings = StoreSettings::new(&normalize(&url).unwrap());
            let error = match feature(&settings.url) {
                "redis" => Redis::new(&settings).err(),
                _ => Postgres::new(&settings).err(),
            };
            parsed += usize::from(error.is_none());
            assert!(error.iter().all(|error| error.kind() == ErrorKind::Config), "{url}");
            let shown = format!("{error:?} {:?}", Store::builder(&url));
            assert!(!shown.contains("hunter2"), "{url}: {error:?}");
        }
        assert!((100..2_900).contains(&parsed), "{parsed}");
    }
}
