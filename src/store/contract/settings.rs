//! How to reach a server, as `StoreBuilder` gathers it.

use std::time::Duration;

use super::credentials::CredentialSource;

#[derive(Clone)]
pub(crate) struct StoreSettings {
    pub(crate) url: String,
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
    pub(crate) pool_size: usize,
    pub(crate) root_certificate: Option<Vec<u8>>,
    pub(crate) client_certificate: Option<ClientCertificate>,
    pub(crate) credentials: Option<CredentialSource>,
    pub(crate) schema: Option<String>,
}

/// PEM text.
#[derive(Clone)]
pub(crate) struct ClientCertificate {
    pub(crate) chain: Vec<u8>,
    pub(crate) key: Vec<u8>,
}

impl StoreSettings {
    pub(crate) const DEFAULT_PREFIX: &str = "ebbcache";

    pub(crate) fn new(url: &str) -> Self {
        Self {
            url: url.into(),
            prefix: Self::DEFAULT_PREFIX.into(),
            timeout: Duration::from_secs(1),
            pool_size: 4,
            root_certificate: None,
            client_certificate: None,
            credentials: None,
            schema: None,
        }
    }
}
