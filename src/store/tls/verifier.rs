//! Checks a server's certificate as libpq does, which takes some that the web's rules refuse.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::{Certificate, TbsCertificate, Version};

#[derive(Debug)]
pub(super) struct Verifier {
    /// With none, any certificate passes, as under `sslmode=require` and `#insecure`.
    pub(super) roots: Option<RootCertStore>,
    /// The roots that the user gave. A self-signed server shows one of these as its own.
    pub(super) given: Vec<CertificateDer<'static>>,
    pub(super) checks_name: bool,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

fn fields(certificate: &CertificateDer<'_>) -> Option<TbsCertificate> {
    Certificate::from_der(certificate).ok().map(|parsed| parsed.tbs_certificate)
}

fn check_dates(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), Error> {
    let validity = fields(certificate).ok_or(CertificateError::BadEncoding)?.validity;
    match [validity.not_before, validity.not_after].map(|it| it.to_unix_duration().as_secs()) {
        [first, _] if now.as_secs() < first => Err(CertificateError::NotValidYet.into()),
        [_, last] if now.as_secs() > last => Err(CertificateError::Expired.into()),
        _ => Ok(()),
    }
}

/// The common name counts only in a certificate with no list of names.
fn has_common_name(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let wanted = format!("CN={}", name.to_str());
    fields(certificate).is_some_and(|fields| {
        matches!(fields.get::<SubjectAltName>(), Ok(None))
            && fields.subject.0.iter().any(|part| part.to_string().eq_ignore_ascii_case(&wanted))
    })
}

impl Verifier {
    /// `None` unless it is X.509 version 1, which rustls does not parse.
    fn verify_old_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Option<Result<HandshakeSignatureValid, Error>> {
        let fields = fields(certificate).filter(|fields| fields.version == Version::V1)?;
        let key = fields.subject_public_key_info.subject_public_key.raw_bytes();
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let is_valid = schemes
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| algorithm.verify_signature(key, message, signed.signature()).is_ok());
        let verdict = is_valid.then(HandshakeSignatureValid::assertion);
        Some(verdict.ok_or(CertificateError::BadSignature.into()))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let (parsed, all) = (ParsedCertificate::try_from(certificate), self.algorithms.all);
        if self.given.contains(certificate) {
            check_dates(certificate, now)?;
        } else {
            let parsed = parsed.as_ref().map_err(Error::clone)?;
            verify_server_cert_signed_by_trust_anchor(parsed, roots, intermediates, now, all)?;
        }
        if self.checks_name && (self.given.is_empty() || !has_common_name(certificate, name)) {
            verify_server_name(&parsed?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_old_signature(message, certificate, signed).unwrap_or_else(|| {
            verify_tls12_signature(message, certificate, signed, &self.algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_old_signature(message, certificate, signed).unwrap_or_else(|| {
            verify_tls13_signature(message, certificate, signed, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
