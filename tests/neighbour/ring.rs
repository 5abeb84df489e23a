//! The stores leave a program's choice of rustls provider to it, and never fall back to plain text.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use ebbcache::{ErrorKind, Store};
use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, RootCertStore};

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

/// A server that offers TLS, as PostgreSQL does or from the start. It gives the first byte that
/// each client sends after that, if there is one, and hangs up.
fn server(is_postgres: bool) -> (u16, Receiver<Option<u8>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let (sender, first_bytes) = channel();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            if is_postgres {
                client.read_exact(&mut [0; 8]).unwrap();
                client.write_all(b"S").unwrap();
            }
            let mut byte = [0];
            _ = sender.send(client.read_exact(&mut byte).ok().map(|()| byte[0]));
        }
    });
    (port, first_bytes)
}

/// One test, since the provider is the whole process's.
#[tokio::test]
async fn tls_waits_for_the_programs_own_provider_and_then_uses_it() {
    let ((redis, from_redis), (postgres, from_postgres)) = (server(false), server(true));
    let redis = format!("rediss://127.0.0.1:{redis}");
    let preferred = format!("postgres://app@127.0.0.1:{postgres}/shop");
    let required = format!("{preferred}?sslmode=require");
    let next = |bytes: &Receiver<_>| bytes.recv_timeout(Duration::from_secs(30)).unwrap();

    for url in [&redis, &required, &preferred] {
        let error = Store::connect(url).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert!(error.to_string().contains("`tls-ring` or `tls-aws-lc`"), "{error}");
    }
    assert_eq!(next(&from_postgres), None, "nothing followed the server's offer");
    assert!(CryptoProvider::get_default().is_none());

    // This panics if a second provider is compiled in.
    #[expect(deprecated, reason = "this is the call that panics in programs with two providers")]
    ClientConfig::builder().with_root_certificates(RootCertStore::empty()).with_no_client_auth();

    for (url, bytes) in [(&redis, &from_redis), (&preferred, &from_postgres)] {
        assert_eq!(Store::connect(url).await.unwrap_err().kind(), ErrorKind::Store);
        assert_eq!(next(bytes), Some(HANDSHAKE));
    }
}
