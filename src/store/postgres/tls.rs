//! `sslmode` and the certificate files as libpq knows them. The driver knows three of the modes,
//! and checks no certificate itself.

use futures::future::BoxFuture;
use tokio_postgres::Socket;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::url::{Extras, bad_url};
use crate::store::contract::{ClientCertificate, StoreSettings};
use crate::store::tls::{Checks, client_config, provider};
use crate::{BoxError, Error, ErrorKind};

pub(super) type TlsStream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
type RustlsHandshake = <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect;

/// With no rustls provider it holds that error, and gives it if the server offers TLS.
#[derive(Clone)]
pub(super) struct Tls(Result<MakeRustlsConnect, Error>);

pub(super) struct Handshake(Result<RustlsHandshake, Error>);

impl MakeTlsConnect<Socket> for Tls {
    type Stream = TlsStream;
    type TlsConnect = Handshake;
    type Error = BoxError;

    fn make_tls_connect(&mut self, host: &str) -> Result<Handshake, BoxError> {
        Ok(Handshake(match &mut self.0 {
            Ok(rustls) => Ok(MakeTlsConnect::<Socket>::make_tls_connect(rustls, host)?),
            Err(error) => Err(error.clone()),
        }))
    }
}

impl TlsConnect<Socket> for Handshake {
    type Stream = TlsStream;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<TlsStream, BoxError>>;

    fn connect(self, socket: Socket) -> Self::Future {
        Box::pin(async { Ok(self.0?.connect(socket).await?) })
    }
}

/// The builder's certificates stand in for the URL's files.
pub(super) fn configure(url: &Extras, settings: &StoreSettings) -> Result<(SslMode, Tls), Error> {
    let uses_system = url.root_file.as_deref() == Some("system");
    let mode =
        url.ssl_mode.as_deref().unwrap_or(if uses_system { "verify-full" } else { "prefer" });
    let read = |name: &str, file: Option<&String>| {
        let what = format!("cannot read {name}");
        let contents = file.filter(|_| mode != "disable").map(std::fs::read).transpose();
        contents.map_err(|cause| Error::caused(ErrorKind::Config, &what, cause))
    };
    let root = match settings.root_certificate.clone() {
        None => read("sslrootcert", url.root_file.as_ref().filter(|_| !uses_system))?,
        given => given,
    };
    let own = match settings.client_certificate.clone() {
        // One file may hold both.
        None => read("sslcert", url.certificate_file.as_ref())?
            .zip(read("sslkey", url.key_file.as_ref().or(url.certificate_file.as_ref()))?)
            .map(|(chain, key)| ClientCertificate { chain, key }),
        given => given,
    };
    let has_authority = root.is_some() || uses_system;
    let asks_for_tls = has_authority || own.is_some() || url.asks_for_tls;
    let drivers_mode = match mode {
        // As in libpq, this mode ignores the URL's own files.
        "disable" if url.asks_for_tls || root.is_some() || own.is_some() => {
            return Err(bad_url("`ssl` or a certificate asks for TLS, and sslmode disables it"));
        }
        "disable" => SslMode::Disable,
        "allow" | "prefer" if !asks_for_tls => SslMode::Prefer,
        "verify-ca" if !has_authority => {
            return Err(bad_url(
                "sslmode=verify-ca would pass any public certificate; give the server's \
                 authority as sslrootcert or `root_certificate`, or use verify-full",
            ));
        }
        "allow" | "prefer" | "require" | "no-verify" | "verify-ca" | "verify-full" => {
            SslMode::Require
        }
        _ => {
            let modes = "disable, allow, prefer, require, verify-ca or verify-full";
            return Err(bad_url(&format!("sslmode must be {modes}")));
        }
    };
    if drivers_mode != SslMode::Require
        && let Err(lacking) = provider()
    {
        return Ok((drivers_mode, Tls(Err(lacking))));
    }
    let name = mode == "verify-full" || uses_system;
    let checks = Checks { authority: has_authority || name, name };
    let mut config = client_config(checks, root.as_deref(), own.as_ref())?;
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok((drivers_mode, Tls(Ok(MakeRustlsConnect::new(config)))))
}
