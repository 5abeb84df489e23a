//! Makes a client's configuration from certificates as users give them.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};

use super::verifier::Verifier;
use crate::store::contract::ClientCertificate;
use crate::{Error, ErrorKind};

/// The providers that this crate's features bring, best first.
const BUILT_IN: &[fn() -> CryptoProvider] = &[
    #[cfg(feature = "tls-aws-lc")]
    rustls::crypto::aws_lc_rs::default_provider,
    #[cfg(feature = "tls-ring")]
    #[allow(deprecated, reason = "it has no post-quantum algorithms, but it is the user's choice")]
    rustls::crypto::ring::default_provider,
];

/// What a server's certificate is checked for.
pub(crate) struct Checks {
    /// With no root certificate, it must come from one of the system's authorities.
    pub(crate) authority: bool,
    pub(crate) name: bool,
}

pub(crate) fn provider() -> Result<Arc<CryptoProvider>, Error> {
    let built_in = || BUILT_IN.first().map(|make| Arc::new(make()));
    CryptoProvider::get_default().cloned().or_else(built_in).ok_or_else(|| {
        Error::config(
            "TLS needs cryptography: turn on ebbcache's `tls-ring` or `tls-aws-lc` feature, \
             or install a rustls provider before connecting",
        )
    })
}

pub(crate) fn client_config(
    checks: Checks,
    root: Option<&[u8]>,
    own: Option<&ClientCertificate>,
) -> Result<ClientConfig, Error> {
    let provider = provider()?;
    let given_roots = root.map(root_certificates).transpose()?;
    let own = own.map(|own| identity(own, &provider)).transpose()?;
    let verifier = Verifier {
        roots: checks.authority.then(|| given_roots.unwrap_or_else(system_roots)),
        given: certificates(root.unwrap_or_default()),
        checks_name: checks.name,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::caused(ErrorKind::Config, "cannot set up TLS", cause))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match own {
        Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
        None => builder.with_no_client_auth(),
    })
}

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

fn root_certificates(pem: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(pem));
    if roots.is_empty() {
        return Err(Error::config("the root certificate holds no PEM certificate"));
    }
    Ok(roots)
}

fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

fn identity(pem: &ClientCertificate, provider: &CryptoProvider) -> Result<CertifiedKey, Error> {
    let chain = certificates(&pem.chain);
    if chain.is_empty() {
        return Err(Error::config("the client certificate holds no PEM certificate"));
    }
    // The parser's own error may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&pem.key)
        .map_err(|_| Error::config("the client certificate's key is no unencrypted PEM key"))?;
    CertifiedKey::from_der(chain, key, provider).map_err(|cause| {
        let what = "the client certificate must be X.509 version 3, and match its key";
        Error::caused(ErrorKind::Config, what, cause)
    })
}
