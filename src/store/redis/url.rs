//! Redis URLs, with the options that providers and other clients put in them.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo};

use super::node_connection::Address;
use crate::Error;

const SENTINEL_PORT: u16 = 26_379;

pub(super) struct Url {
    /// Never empty.
    pub(super) servers: Vec<Server>,
    pub(super) security: Security,
    pub(super) login: RedisConnectionInfo,
    pub(super) layout: Layout,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Server {
    Tcp(Address),
    Socket(PathBuf),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Security {
    Plain,
    /// TLS, with any certificate.
    Unchecked,
    Checked,
}

pub(super) enum Layout {
    Single,
    Cluster,
    Sentinel { service: String, login: RedisConnectionInfo },
}

#[derive(Default)]
struct Options {
    login: RedisConnectionInfo,
    sentinel_login: RedisConnectionInfo,
    database: Option<i64>,
    /// Anything that speaks of certificates asks for TLS too.
    asks_for_tls: bool,
    refuses_tls: bool,
    /// Whether the server's certificate is checked, if the URL says.
    is_checked: Option<bool>,
}

fn bad(cause: &str) -> Error {
    Error::config(format!("bad Redis URL: {cause}"))
}

fn decode(text: &str) -> Result<String, Error> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| bad("write a % that stands for itself as %25"))?.into())
}

fn split(text: &str, at: char) -> (&str, &str) {
    text.split_once(at).unwrap_or((text, ""))
}

/// The URL is normalized.
pub(super) fn parse(url: &str, has_certificates: bool) -> Result<Url, Error> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let (protocol, kind) = split(scheme, '+');
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let is_socket = kind == "unix" && ["", "localhost"].contains(&hosts);
    // Part of such a password would be taken for a host or an option, and be quoted.
    let suspect = match is_socket {
        true if login.is_empty() => "",
        true => split(tail, '?').1,
        false => tail,
    };
    if suspect.contains('@') {
        return Err(bad("in a password, write / as %2F, ? as %3F, # as %23 and @ as %40"));
    }
    let (tail, fragment) = split(tail, '#');
    let (path, query) = split(tail, '?');

    let asks_for_tls = protocol == "rediss" || has_certificates;
    let mut options = Options { asks_for_tls, ..Options::default() };
    let (user, password) = split(login, ':');
    options.set("username", &decode(user)?)?;
    options.set("password", &decode(password)?)?;
    for option in query.split('&').filter(|option| !option.is_empty()) {
        let (name, value) = option.split_once('=').ok_or_else(|| bad("an option has no value"))?;
        options.set(&name.to_ascii_lowercase(), &decode(value)?)?;
    }
    match fragment {
        _ if fragment.eq_ignore_ascii_case("insecure") => options.set("ssl_cert_reqs", "none")?,
        _ if fragment.is_empty() || !options.asks_for_tls => {}
        _ => return Err(bad("only `insecure` may follow a #")),
    }
    let security = options.security()?;

    let (layout, database) = match (kind, path.trim_matches('/')) {
        ("unix", _) if !is_socket || path.is_empty() || security != Security::Plain => {
            return Err(bad("a socket's form is redis+unix:///path, with no TLS"));
        }
        ("unix", _) => (Layout::Single, ""),
        ("cluster", database) => (Layout::Cluster, database),
        ("sentinel", "") => return Err(bad("the form is redis+sentinel://a,b/service")),
        ("sentinel", path) => {
            let ((service, database), login) = (split(path, '/'), options.sentinel_login.clone());
            (Layout::Sentinel { service: decode(service)?, login }, database)
        }
        _ if hosts.contains(',') => {
            return Err(bad("several hosts need redis+cluster:// or redis+sentinel://"));
        }
        (_, database) => (Layout::Single, database),
    };
    options.set("db", database)?;
    let server = |host: &str| match is_socket {
        true => Ok(Server::Socket(decode(path)?.into())),
        false => address(host.trim(), kind == "sentinel").map(Server::Tcp),
    };
    let servers = hosts.split(',').map(server).collect::<Result<_, Error>>()?;
    Ok(Url {
        servers,
        security,
        login: options.login.set_db(options.database.unwrap_or(0)),
        layout,
    })
}

fn address(host: &str, is_sentinel: bool) -> Result<Address, Error> {
    let lacks_port = host.ends_with(']') || !host.contains(':');
    let port = if is_sentinel && lacks_port { format!(":{SENTINEL_PORT}") } else { "".into() };
    match format!("redis://{host}{port}").into_connection_info().as_ref().map(|it| it.addr()) {
        Ok(ConnectionAddr::Tcp(host, port)) => Ok((host.clone(), *port)),
        _ => Err(bad(
            "the form is redis://user:password@host:port/database, and the host is not 0.0.0.0",
        )),
    }
}

impl Options {
    fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let login = self.login.clone();
        let sentinel_login = self.sentinel_login.clone();
        match (name, value.to_ascii_lowercase().as_str()) {
            (_, "") => {}
            ("user" | "username", _) => self.login = login.set_username(value),
            ("pass" | "password", _) => self.login = login.set_password(value),
            ("sentinel_username", _) => self.sentinel_login = sentinel_login.set_username(value),
            ("sentinel_password", _) => self.sentinel_login = sentinel_login.set_password(value),
            ("db" | "database", _) => {
                let number = value.parse().map_err(|_| bad("the database must be a number"))?;
                if *self.database.get_or_insert(number) != number {
                    return Err(bad("its path and its `db` option name different databases"));
                }
            }
            ("protocol", "2" | "resp2") => {}
            ("protocol", "3" | "resp3") => self.login = login.set_protocol(ProtocolVersion::RESP3),
            ("ssl" | "tls", "true" | "1") => self.asks_for_tls = true,
            ("ssl" | "tls", "false" | "0") => self.refuses_tls = true,
            ("ssl_cert_reqs", word @ ("none" | "cert_none" | "required" | "cert_required")) => {
                let is_checked = word.ends_with("required");
                if *self.is_checked.get_or_insert(is_checked) != is_checked {
                    return Err(bad("it both asks for a check of the server and turns that off"));
                }
                self.asks_for_tls = true;
            }
            // A host's IPv4 and IPv6 addresses are both tried.
            ("family", _) => {}
            ("protocol" | "ssl" | "tls" | "ssl_cert_reqs", _) => {
                return Err(bad(&format!("the option `{name}` cannot have that value")));
            }
            _ => return Err(bad(&format!("unknown option `{name}`"))),
        }
        Ok(())
    }

    fn security(&self) -> Result<Security, Error> {
        match (self.asks_for_tls, self.is_checked) {
            (true, _) if self.refuses_tls => {
                Err(bad("the option `ssl` cannot be false where TLS is asked for"))
            }
            (true, Some(false)) => Ok(Security::Unchecked),
            (true, _) => Ok(Security::Checked),
            (false, _) => Ok(Security::Plain),
        }
    }
}

#[test]
fn defaults_and_escapes() {
    let url =
        parse("rediss+sentinel://:p@ss%2F@a, [::1],b:7/my%20cache/3?sentinel_password=x", false);
    let Url { servers, login, layout, .. } = url.unwrap();
    let hosts = [("a", 26_379), ("::1", 26_379), ("b", 7)];
    assert_eq!(servers, hosts.map(|(host, port)| Server::Tcp((host.into(), port))));
    assert_eq!((login.username(), login.password(), login.db()), (None, Some("p@ss/"), 3));
    let Layout::Sentinel { service, login } = layout else { panic!("no Sentinel") };
    assert_eq!((&*service, login.password()), ("my cache", Some("x")));
}
