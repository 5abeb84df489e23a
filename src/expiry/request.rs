//! The expiry that a user asks for.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// When an entry expires: at a fixed deadline, after going unused, or whichever comes first.
///
/// A `Duration` converts to [`Expiry::ttl`]. **Zero means already expired**, not forever. A
/// duration too large to represent, such as `Duration::MAX`, means never.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use ebbcache::{Expiry, Table};
/// use std::time::Duration;
/// let (minute, hour) = (Duration::from_secs(60), Duration::from_secs(3600));
/// let table = Table::builder().expiry(hour).build();
/// table.set_with("kept", 0, Expiry::NEVER).await;
/// table.set_with("usual", 0, Expiry::DEFAULT).await;
/// table.set_with("fixed", 0, Expiry::ttl(minute)).await;
/// table.set_with("unused", 0, Expiry::idle(minute)).await;
/// table.set_with("both", 0, Expiry::ttl(hour).and_idle(minute)).await;
/// table.set_with("dated", 0, Expiry::at(tokio::time::Instant::now() + minute)).await;
///
/// tokio::time::sleep(minute).await;
/// let mut left: Vec<_> = table.iter().map(|(key, _)| key).collect();
/// left.sort();
/// assert_eq!(left, ["kept", "usual"]);
/// # }
/// ```
///
/// A TTL of over 500 years, or an idle limit of over 34, also means never. A store keeps whole
/// milliseconds, rounded up, and takes over 200 years for never.
///
/// An entry's own `Expiry` replaces both of the table's limits. To keep the table's TTL and add an
/// idle limit, use `DEFAULT.and_idle(d)`.
///
/// Fixed deadlines hold to 1 ms, and idle limits to 10 ms. Setting the system's clock does not move
/// them. On Linux they count the time for which the machine is suspended, and on other systems they
/// follow `Instant`, which may not.
///
/// Most entries pack their times into 16 bytes. These take about 50 B more, and their hits are
/// slower:
///
/// - a life of over 70 minutes that is not a whole number of seconds, as `Expiry::at` may give
/// - a TTL and an idle limit together, unless each is a round figure such as 90 s, 30 minutes or 7
///   days; with `jitter` they are not
/// - a deadline from `Expiry::at_system_time`
/// - any entry of a table that is over two years old
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry {
    pub(crate) fixed: Fixed,
    pub(crate) idle: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fixed {
    TablesChoice,
    Never,
    After(Duration),
    At(Instant),
    AtSystemTime(SystemTime),
}

impl Expiry {
    /// No deadline and no idle limit, whatever the table's settings.
    pub const NEVER: Self = Self { fixed: Fixed::Never, idle: None };

    /// Whatever the table would choose.
    pub const DEFAULT: Self = Self { fixed: Fixed::TablesChoice, idle: None };

    /// Expires `d` after this write.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use ebbcache::{Expiry, Table, Ttl};
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = Table::new();
    /// table.set_with("tide", 4, Expiry::ttl(minute)).await;
    /// assert_eq!(table.ttl("tide"), Some(Ttl::In(minute)));
    /// # }
    /// ```
    pub const fn ttl(d: Duration) -> Self {
        Self { fixed: Fixed::After(d), idle: None }
    }

    /// Expires `d` after the last access.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use ebbcache::{Expiry, Table, Ttl};
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = Table::new();
    /// table.set_with("tide", 4, Expiry::idle(2 * minute)).await;
    /// tokio::time::sleep(minute).await;
    /// table.get("tide").await;
    /// assert_eq!(table.ttl("tide"), Some(Ttl::In(2 * minute)));
    /// # }
    /// ```
    pub const fn idle(d: Duration) -> Self {
        Self::NEVER.and_idle(d)
    }

    /// Expires at `deadline`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use ebbcache::{Expiry, Table, Ttl};
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = Table::new();
    /// table.set_with("tide", 4, Expiry::at(tokio::time::Instant::now() + minute)).await;
    /// assert_eq!(table.ttl("tide"), Some(Ttl::In(minute)));
    /// # }
    /// ```
    pub fn at(deadline: Instant) -> Self {
        Self { fixed: Fixed::At(deadline), idle: None }
    }

    /// Expires at a wall-clock time. Each read checks the system's clock, so the entry is absent
    /// from then on, even if that clock has jumped ahead. Setting it back extends no life.
    ///
    /// ```
    /// use ebbcache::{Expiry, Table};
    /// use std::time::{Duration, SystemTime};
    /// let (tokens, hour) = (Table::new(), Duration::from_secs(3600));
    /// tokens.sync().set_with("good", 1, Expiry::at_system_time(SystemTime::now() + hour));
    /// tokens.sync().set_with("spent", 2, Expiry::at_system_time(SystemTime::now() - hour));
    /// assert!(tokens.contains("good") && !tokens.contains("spent"));
    /// ```
    pub fn at_system_time(t: SystemTime) -> Self {
        Self { fixed: Fixed::AtSystemTime(t), idle: None }
    }

    /// Also expires `d` after the last access, if that comes first.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use ebbcache::{Expiry, Table, Ttl};
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = Table::new();
    /// table.set_with("login", 7, Expiry::ttl(720 * minute).and_idle(30 * minute)).await;
    /// assert_eq!(table.ttl("login"), Some(Ttl::In(30 * minute)));
    /// # }
    /// ```
    #[must_use]
    pub const fn and_idle(self, d: Duration) -> Self {
        Self { fixed: self.fixed, idle: Some(d) }
    }

    /// Takes each limit that `later` names. `NEVER` names both.
    pub(crate) fn amended_by(self, later: Self) -> Self {
        match later.fixed {
            Fixed::Never if later.idle.is_none() => later,
            Fixed::Never if self.fixed == Fixed::TablesChoice => later,
            Fixed::Never | Fixed::TablesChoice => Self { idle: later.idle.or(self.idle), ..self },
            fixed => Self { fixed, idle: later.idle.or(self.idle) },
        }
    }

    /// Fills in what this one leaves to the table.
    pub(super) fn or(self, fallback: Self) -> Self {
        match self.fixed {
            Fixed::TablesChoice => {
                Self { fixed: fallback.fixed, idle: self.idle.or(fallback.idle) }
            }
            _ => self,
        }
    }
}

impl Default for Expiry {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl From<Duration> for Expiry {
    fn from(ttl: Duration) -> Self {
        Self::ttl(ttl)
    }
}
