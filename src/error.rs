//! The crate's one error type.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// What a loader fails with. `?` turns any error into one.
///
/// ```
/// let error: ebbcache::BoxError = "database is down".into();
/// assert_eq!(error.to_string(), "database is down");
/// ```
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. Clones are cheap, so one failed load can reach all its callers.
///
/// ```
/// # tokio_test::block_on(async {
/// use std::num::ParseIntError;
/// let table = ebbcache::Table::<u8, u32>::new();
/// let error = table.get_or_load(&1, || async { Ok("x".parse()?) }).await.unwrap_err();
/// assert_eq!(error.kind(), ebbcache::ErrorKind::Loader);
/// assert!(error.downcast_ref::<ParseIntError>().is_some());
/// # });
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    cause: Option<BoxError>,
}

/// The kinds of [`Error`].
///
/// ```
/// let cache = ebbcache::Cache::new();
/// cache.table::<u32, u32>("ids").unwrap();
/// let error = cache.table::<u32, String>("ids").unwrap_err();
/// assert_eq!(error.kind(), ebbcache::ErrorKind::TypeMismatch);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The loader returned an error.
    Loader,
    /// The loader panicked, or other user code did while a load or an increment was stored.
    Panicked,
    /// The load outlasted [`load_timeout`](crate::Builder::load_timeout).
    TimedOut,
    /// A loader asked for a key whose load is waiting for that loader.
    Cycle,
    /// There is no Tokio runtime to run on, or it shut down.
    NoRuntime,
    /// The name belongs to a table of other types.
    TypeMismatch,
    /// A setting or a URL is wrong.
    Config,
    /// The shared store or the followed database is unreachable, too slow, or refused the call.
    Store,
    /// A key or a value could not be serialized or would not read back, or an atomic change has
    /// met a stored value that it cannot read.
    Codec,
    /// A key or a value is past the shared store's limit.
    TooLarge,
    /// The shared store answers, but it or one key has more calls than it can take. This one
    /// changed nothing.
    Overloaded,
}

impl Error {
    /// What went wrong.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::<u8, u32>::new();
    /// let error = table.get_or_load(&1, || async { Err("down".into()) }).await.unwrap_err();
    /// assert_eq!(error.kind(), ebbcache::ErrorKind::Loader);
    /// # });
    /// ```
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The loader's own error, if it is an `E`.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use std::io;
    /// let table = ebbcache::Table::<u8, u32>::new();
    /// let load = || async { Err(io::Error::from(io::ErrorKind::TimedOut).into()) };
    /// let error = table.get_or_load(&1, load).await.unwrap_err();
    /// assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::TimedOut);
    /// # });
    /// ```
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.cause.as_ref()?.downcast_ref()
    }

    /// About how much memory it takes. A cause is taken to be as large as its text.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Details>() + 2 * self.0.message.capacity()
    }

    /// All that it can show: its message, its cause's fields, and the errors behind that.
    pub(crate) fn all_words(&self) -> String {
        let sources =
            std::iter::successors(std::error::Error::source(self), |error| error.source());
        let sources = Vec::from_iter(sources.map(ToString::to_string));
        format!("{self} {:?} {sources:?}", self.0.cause)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), cause: None }))
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn caused(kind: ErrorKind, what: &str, cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        let message = format!("{what}: {cause}");
        Self(Arc::new(Details { kind, message, cause: Some(cause) }))
    }

    /// An error of ours, from a nested load, keeps its kind.
    pub(crate) fn from_loader(cause: BoxError) -> Self {
        match cause.downcast::<Self>() {
            Ok(ours) => *ours,
            Err(theirs) => Self::caused(ErrorKind::Loader, "the loader failed", theirs),
        }
    }

    /// Carries an init's own error to the callers that wait for it. No user sees this wrapping.
    pub(crate) fn from_init(error: Arc<dyn Any + Send + Sync>) -> Self {
        let cause = Some(Box::new(InitError(error)) as _);
        Self(Arc::new(Details { kind: ErrorKind::Loader, message: String::new(), cause }))
    }

    pub(crate) fn of_init(&self) -> Option<&Arc<dyn Any + Send + Sync>> {
        self.downcast_ref().map(|InitError(error)| error)
    }

    pub(crate) fn timed_out(limit: Duration) -> Self {
        Self::new(ErrorKind::TimedOut, format!("the load took over {limit:?}"))
    }

    pub(crate) fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::new(ErrorKind::Panicked, format!("the load panicked: {text}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { kind, message, .. } = &*self.0;
        f.debug_struct("Error").field("kind", kind).field("message", message).finish()
    }
}

impl std::error::Error for Error {
    /// What caused a loader's error. That error itself is in the message, and
    /// [`downcast_ref`](Error::downcast_ref) gives it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let cause = self.0.cause.as_deref().filter(|_| self.0.kind == ErrorKind::Loader);
        cause?.source()
    }
}

#[derive(Debug)]
struct InitError(Arc<dyn Any + Send + Sync>);

impl fmt::Display for InitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an init failed")
    }
}

impl std::error::Error for InitError {}
