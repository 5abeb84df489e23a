//! TLS on both stores.

use ebbcache::{Store, StoreBuilder};

use super::pki::{Authority, Identity, files};
use super::{refused, works};
use crate::fleet::ms;
use crate::servers::process::{Process, free_port};
use crate::servers::{postgres, redis};

fn redis_tls<'a>([certificate, key, authority]: &'a [String; 3], port: &'a str) -> Vec<&'a str> {
    let names = ["--tls-cert-file", "--tls-key-file", "--tls-ca-cert-file", "--tls-port"];
    names.into_iter().zip([certificate, key, authority, port]).flat_map(<[_; 2]>::from).collect()
}

fn showing(builder: StoreBuilder, own: &Identity) -> StoreBuilder {
    builder.client_certificate(own.certificate.clone(), own.key.clone())
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_is_checked_unless_the_url_says_otherwise() {
    let (authority, port) = (Authority::new("ours"), free_port().to_string());
    let (paths, _folder) = files(&authority.issue("localhost"), &authority);
    let server =
        redis::server(&[redis_tls(&paths, &port), vec!["--tls-auth-clients", "no"]].concat());
    let at = |start: &str, end: &str| Store::builder(&format!("{start}:{port}{end}"));
    works(at("rediss://localhost", "").root_certificate(authority.pem())).await;
    works(at("valkeys://127.0.0.1", "/#insecure")).await;
    works(at("redis://127.0.0.1", "?ssl=true&ssl_cert_reqs=CERT_NONE")).await;

    refused(at("rediss://localhost", ""), &["UnknownIssuer", "`root_certificate`"]).await;
    let by_address = at("rediss://127.0.0.1", "").root_certificate(authority.pem());
    refused(by_address, &["not valid for name", "in the URL"]).await;
    refused(at("rediss://localhost", "").root_certificate("no"), &["no PEM certificate"]).await;
    refused(at("redis://localhost", ""), &["use rediss://"]).await;
    let plain_port = Store::builder(&format!("rediss://127.0.0.1:{}", server.port));
    refused(plain_port, &["no TLS, use redis://"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_asks_for_a_client_certificate() {
    let (authority, port) = (Authority::new("ours"), free_port().to_string());
    let (paths, _folder) = files(&authority.issue("localhost"), &authority);
    let _server = redis::server(&redis_tls(&paths, &port));
    let builder =
        || Store::builder(&format!("rediss://localhost:{port}")).root_certificate(authority.pem());
    let (own, foreign) = (authority.issue("app"), Authority::new("theirs").issue("app"));
    works(showing(builder(), &own)).await;

    refused(builder(), &["`client_certificate`"]).await;
    refused(showing(builder(), &foreign), &["`client_certificate`"]).await;
    let with_key = |key: &str| builder().client_certificate(own.certificate.clone(), key);
    refused(with_key(&foreign.key), &["match its key"]).await;
    refused(with_key("-----BEGIN secret\n"), &["no unencrypted PEM key"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_announces_addresses_while_its_certificate_names_the_host() {
    let (authority, ports) = (Authority::new("ours"), [(); 3].map(|()| free_port().to_string()));
    let (paths, _folder) = files(&authority.issue("localhost"), &authority);
    let arguments = |port| [redis_tls(&paths, port), vec!["--tls-cluster", "yes"]].concat();
    let _nodes = redis::cluster_of(&Vec::from_iter(ports.iter().map(|port| arguments(port))));
    let at = |host: &str| {
        let builder = Store::builder(&format!("rediss+cluster://{host}:{}", ports[0]));
        showing(builder.root_certificate(authority.pem()), &authority.issue("app"))
    };
    works(at("localhost")).await;
    assert!(rustls::crypto::CryptoProvider::get_default().is_none(), "none was installed");
    refused(at("127.0.0.1"), &["not valid for name"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sentinel_and_its_primary_both_ask_for_a_client_certificate() {
    let (authority, [primary, sentinel]) =
        (Authority::new("ours"), [(); 2].map(|()| free_port().to_string()));
    let (paths, _folder) = files(&authority.issue("127.0.0.1"), &authority);
    let _primary = redis::server(&redis_tls(&paths, &primary));
    let _sentinel = Process::start("KILL", |folder, port| {
        let settings = format!(
            "bind 127.0.0.1\nport {port}\ntls-replication yes\n\
             sentinel monitor cache 127.0.0.1 {primary} 1\n"
        );
        std::fs::write(folder.join("sentinel.conf"), settings).unwrap();
        let mut command = redis::command(folder);
        command.args(["sentinel.conf", "--sentinel"]).args(redis_tls(&paths, &sentinel));
        command
    });
    let builder = Store::builder(&format!("rediss+sentinel://127.0.0.1:{sentinel}/cache"));
    let own = authority.issue("app");
    refused(showing(builder.clone(), &own), &["cannot ask a Sentinel", "UnknownIssuer"]).await;
    works(showing(builder.root_certificate(authority.pem()), &own)).await;
}

fn postgres_with(own: &Identity, authority: &Authority, method: &str) -> Process {
    let (rules, root) = (format!("hostssl all all 127.0.0.1/32 {method}\n"), authority.pem());
    let files = [
        ("server.crt", &*own.certificate),
        ("server.key", &own.key),
        ("root.crt", &root),
        ("pg_hba.conf", &rules),
    ];
    postgres::server(&["ssl=on", "ssl_ca_file=root.crt", "fsync=off"], &files)
}

fn at(server: &Process, host: &str, mode: &str) -> StoreBuilder {
    Store::builder(&format!("{}?sslmode={mode}", postgres::url(server).replace("127.0.0.1", host)))
}

#[tokio::test(flavor = "multi_thread")]
async fn sslmode_means_what_it_does_in_libpq() {
    let (authority, stranger) = (Authority::new("ours"), Authority::new("theirs"));
    let own = authority.issue("localhost");
    let (server, ([_, _, root], _folder)) =
        (postgres_with(&own, &authority, "trust"), files(&own, &authority));
    for (host, mode, root, refusal) in [
        ("127.0.0.1", "disable", None, Some("pg_hba.conf")),
        ("127.0.0.1", "prefer", None, None),
        ("127.0.0.1", "require", None, None),
        ("127.0.0.1", "require", Some(&stranger), Some("UnknownIssuer")),
        ("127.0.0.1", "verify-ca", None, Some("would pass any public certificate")),
        ("localhost", "verify-full", None, Some("UnknownIssuer")),
        ("127.0.0.1", "verify-ca", Some(&authority), None),
        ("127.0.0.1", "verify-full", Some(&authority), Some("not valid for name")),
        ("localhost", "verify-full", Some(&authority), None),
        ("localhost", &format!("verify-full&sslrootcert={root}"), None, None),
    ] {
        let builder =
            root.iter().fold(at(&server, host, mode), |it, root| it.root_certificate(root.pem()));
        match refusal {
            Some(cause) => refused(builder, &[cause]).await,
            None => _ = works(builder).await,
        }
    }
    let plain = postgres::server(&[], &[]);
    refused(at(&plain, "127.0.0.1", "require"), &["does not support TLS"]).await;
    refused(Store::builder(&format!("{}?ssl=true", postgres::url(&plain))), &["support TLS"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_asks_for_tls_gets_plain_text() {
    let authority = Authority::new("ours");
    let own = authority.issue("app");
    let ([certificate, key, root], _folder) = files(&own, &authority);
    let (plain, plain_redis) = (postgres::server(&[], &[]), redis::server(&[]));
    let with = |rest: &str| Store::builder(&format!("{}{rest}", postgres::url(&plain)));
    for builder in [
        with("").root_certificate(authority.pem()),
        with("?sslmode=prefer").root_certificate(authority.pem()),
        with(&format!("?sslrootcert={root}")),
        with(&format!("?sslcert={certificate}&sslkey={key}")),
        with("?ssl=true&sslmode=allow"),
        showing(with(""), &own),
    ] {
        refused(builder, &["does not support TLS"]).await;
    }
    refused(with("?ssl=true&sslmode=disable"), &["asks for TLS"]).await;
    refused(with("?sslmode=disable").root_certificate(authority.pem()), &["asks for TLS"]).await;

    let with = |rest: &str| {
        Store::builder(&format!("{}{rest}", redis::url(&plain_redis))).timeout(ms(100))
    };
    let certified = with("").root_certificate(authority.pem());
    for builder in [with("?ssl_cert_reqs=required"), with("#insecure"), certified] {
        refused(builder, &["if that port has no TLS"]).await;
    }
    refused(with("?ssl=false&ssl_cert_reqs=none"), &["cannot be false"]).await;
    refused(with("?ssl_cert_reqs=required#insecure"), &["turns that off"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_has_an_old_or_a_self_signed_certificate() {
    let authority = Authority::new("ours");
    let old = postgres_with(&authority.issue_version_1("localhost"), &authority, "trust");
    works(at(&old, "localhost", "prefer")).await;
    works(at(&old, "localhost", "require")).await;
    let checked = at(&old, "localhost", "verify-ca").root_certificate(authority.pem());
    refused(checked, &["reissue it as X.509 version 3"]).await;

    let own = Authority::new("localhost");
    let server = postgres_with(&own.itself(), &own, "trust");
    let trusting =
        |host, root: &Authority| at(&server, host, "verify-full").root_certificate(root.pem());
    works(trusting("localhost", &own)).await;
    refused(trusting("127.0.0.1", &own), &["not valid for name"]).await;
    refused(trusting("localhost", &Authority::new("localhost")), &["invalid peer certificate"])
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_asks_for_a_client_certificate() {
    let authority = Authority::new("ours");
    let (server, own) = (
        postgres_with(&authority.issue("localhost"), &authority, "cert"),
        authority.issue("postgres"),
    );
    let ([certificate, key, _], _folder) = files(&own, &authority);
    works(showing(at(&server, "localhost", "require"), &own)).await;
    works(at(&server, "localhost", &format!("require&sslcert={certificate}&sslkey={key}"))).await;
    refused(at(&server, "localhost", "require"), &["`client_certificate`"]).await;
    refused(at(&server, "localhost", "require&sslcert=/no/such/file"), &["read sslcert"]).await;
}
