//! Certificates as users give them.

use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::CertifiedKey;

use super::contract::ClientCertificate;
use crate::{Error, ErrorKind};

pub(crate) fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

pub(crate) fn root_certificates(pem: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(pem));
    if roots.is_empty() {
        return Err(Error::config("the root certificate holds no PEM certificate"));
    }
    Ok(roots)
}

pub(crate) fn identity(pem: &ClientCertificate) -> Result<CertifiedKey, Error> {
    let chain = certificates(&pem.chain);
    if chain.is_empty() {
        return Err(Error::config("the client certificate holds no PEM certificate"));
    }
    // The parser's own error may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&pem.key)
        .map_err(|_| Error::config("the client certificate's key is no unencrypted PEM key"))?;
    CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).map_err(|cause| {
        let what = "the client certificate must be X.509 version 3, and match its key";
        Error::caused(ErrorKind::Config, what, cause)
    })
}
