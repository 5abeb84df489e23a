//! What this thread sends to `tracing`.

use std::sync::Arc;

use tempfile::NamedTempFile;
use tracing::subscriber::{DefaultGuard, set_default};
use tracing::{Dispatch, Level};

pub struct Log {
    file: NamedTempFile,
    _subscribers: (Dispatch, DefaultGuard),
}

impl Log {
    pub fn start(level: Level) -> Self {
        let file = NamedTempFile::new().unwrap();
        let logger = tracing_subscriber::fmt().with_max_level(level).with_ansi(false);
        let logger = logger.with_writer(Arc::new(file.reopen().unwrap())).finish();
        // With only one subscriber, tracing lets whichever thread comes first disable a call site.
        let second = Dispatch::new(tracing_subscriber::registry());
        Self { file, _subscribers: (second, set_default(logger)) }
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(&self.file).unwrap()
    }
}
