//! `sslmode` and the certificate files as libpq knows them. The driver knows three of the modes,
//! and checks no certificate itself.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, RootCertStore};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::url::{Extras, bad_url};
use super::verifier::Verifier;
use crate::store::contract::{ClientCertificate, StoreSettings};
use crate::store::tls::{certificates, identity, root_certificates};
use crate::{Error, ErrorKind};

/// The builder's certificates stand in for the URL's files.
pub(super) fn configure(
    url: &Extras,
    settings: &StoreSettings,
) -> Result<(SslMode, MakeRustlsConnect), Error> {
    let uses_system = url.root_file.as_deref() == Some("system");
    let mode =
        url.ssl_mode.as_deref().unwrap_or(if uses_system { "verify-full" } else { "prefer" });
    let drivers_mode = match mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "no-verify" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            let modes = "disable, allow, prefer, require, verify-ca or verify-full";
            return Err(bad_url(&format!("sslmode must be {modes}")));
        }
    };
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
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = Verifier {
        roots: match &root {
            Some(pem) => Some(root_certificates(pem)?),
            None => (uses_system || mode.starts_with("verify")).then(system_roots),
        },
        given: certificates(&root.unwrap_or_default()),
        checks_name: mode == "verify-full" || uses_system,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::caused(ErrorKind::Config, "cannot set up TLS", cause))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match own.as_ref().map(identity).transpose()? {
        Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok((drivers_mode, MakeRustlsConnect::new(config)))
}

fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}
