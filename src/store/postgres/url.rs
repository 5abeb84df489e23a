//! PostgreSQL URLs, with the parameters that providers and other drivers put in them.

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;

use crate::Error;

/// Spare connections lie idle between bursts, and NAT gateways forget those within minutes. The
/// driver would wait two hours. It comes first, so that the URL's own setting replaces it.
const KEEPALIVE: &str = "keepalives_idle=60";
/// A connection needs a name to tell whether it is direct: see `sql::GREET`.
const APPLICATION_NAME: &str = "application_name=ebbcache";

/// These tune another driver, or tell it what a store finds out by itself.
const IGNORED: [&str; 12] = [
    "client_encoding",
    "connection_limit",
    "fallback_application_name",
    "pgbouncer",
    "pool_max_conns",
    "pool_timeout",
    "preparethreshold",
    "sslcompression",
    "statement-cache-capacity",
    "statement_cache_size",
    "supa",
    "uselibpqcompat",
];

/// What the driver does not take from a URL itself.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) schema: Option<String>,
    pub(super) ssl_mode: Option<String>,
    /// By its parameter `ssl`.
    pub(super) asks_for_tls: bool,
    pub(super) root_file: Option<String>,
    pub(super) certificate_file: Option<String>,
    pub(super) key_file: Option<String>,
}

pub(super) fn bad_url(cause: &str) -> Error {
    Error::config(format!("bad PostgreSQL URL: {cause}"))
}

pub(super) fn parse(url: &str) -> Result<(Config, Extras), Error> {
    // The rest of such a password would be read as a host or a parameter, and be quoted.
    if url.matches('@').count() > 1 {
        return Err(bad_url("write each @ but the one before the host as %40"));
    }
    // The driver reads all before the first `@` as credentials, whatever characters they have.
    let (head, rest) = url.split_at(url.find('@').unwrap_or(0));
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let mut extras = Extras::default();
    let mut implied_mode = None;
    let mut others = vec![KEEPALIVE, APPLICATION_NAME];
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        let value = percent_decode_str(value).decode_utf8_lossy().into_owned();
        let (name, word) = (name.to_ascii_lowercase(), value.to_ascii_lowercase());
        match (name.as_str(), word.as_str()) {
            ("schema" | "currentschema", _) => extras.schema = Some(value),
            ("sslmode", _) => extras.ssl_mode = Some(word),
            ("sslrootcert", _) => extras.root_file = Some(value),
            ("sslcert", _) => extras.certificate_file = Some(value),
            ("sslkey", _) => extras.key_file = Some(value),
            ("ssl", "" | "true" | "1") => implied_mode = Some("require".into()),
            ("ssl", "false" | "0") => implied_mode = Some("disable".into()),
            ("ssl", _) => implied_mode = Some(word),
            ("gssencmode", "disable" | "prefer") => {}
            ("gssencmode", _) => return Err(bad_url("gssencmode must be disable or prefer")),
            ("target_session_attrs", "primary") => others.push("target_session_attrs=read-write"),
            (name, _) if IGNORED.contains(&name) => {}
            _ => others.push(parameter),
        }
    }
    let is_optional = |mode: &str| ["disable", "allow", "prefer"].contains(&mode);
    extras.asks_for_tls = implied_mode.as_deref().is_some_and(|mode| !is_optional(mode));
    extras.ssl_mode = extras.ssl_mode.or(implied_mode);
    let config = format!("{head}{location}?{}", others.join("&")).parse();
    Ok((config.map_err(|cause| bad_url(&super::fault::describe(&cause)))?, extras))
}

#[test]
fn idle_connections_are_probed_each_minute_unless_the_url_says_otherwise() {
    let seconds = |url| parse(url).unwrap().0.get_keepalives_idle().as_secs();
    assert_eq!(seconds("postgres://user@host/database"), 60);
    assert_eq!(seconds("postgres://host?sslmode=disable&keepalives_idle=7"), 7);
}
