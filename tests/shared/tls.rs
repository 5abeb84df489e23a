//! Certificates for the servers under test.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

/// PEM text.
pub struct Certificates {
    pub authority: String,
    pub server: String,
    pub key: String,
}

/// The server's certificate names `localhost` and no address.
pub fn certificates() -> Certificates {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::OrganizationName, "ebbcache tests");
    let (authority, key) = (
        CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let server =
        CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &authority).unwrap();
    Certificates { authority: authority.pem(), server: server.pem(), key: key.serialize_pem() }
}
