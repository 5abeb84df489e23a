//! Certificates for the servers and clients under test.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SigningKey,
};
use tempfile::TempDir;
use x509_cert::der::asn1::BitString;
use x509_cert::der::pem::LineEnding;
use x509_cert::der::{DecodePem, Encode, EncodePem};

/// PEM text.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn named(name: &str, names: Vec<String>) -> CertificateParams {
    let mut parameters = CertificateParams::new(names).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut parameters = named(name, Vec::new());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// As `openssl req -x509` makes a server's certificate: an authority, with only a common name.
    pub fn itself(&self) -> Identity {
        Identity { certificate: self.pem(), key: self.0.key().serialize_pem() }
    }

    pub fn issue(&self, name: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        let certificate = named(name, vec![name.into()]).signed_by(&key, &self.0).unwrap();
        Identity { certificate: certificate.pem(), key: key.serialize_pem() }
    }

    pub fn issue_version_1(&self, name: &str) -> Identity {
        let Identity { certificate, key } = self.issue(name);
        let mut old = x509_cert::Certificate::from_pem(certificate).unwrap();
        old.tbs_certificate.version = x509_cert::Version::V1;
        old.tbs_certificate.extensions = None;
        let signature = self.0.key().sign(&old.tbs_certificate.to_der().unwrap()).unwrap();
        old.signature = BitString::from_bytes(&signature).unwrap();
        Identity { certificate: old.to_pem(LineEnding::LF).unwrap(), key }
    }
}

/// The paths of a certificate, its key and its authority, which last as long as the folder.
pub fn files(own: &Identity, authority: &Authority) -> ([String; 3], TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let write = |(name, text): (&str, &String)| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    ([("crt", &own.certificate), ("key", &own.key), ("ca", &authority.pem())].map(write), folder)
}
