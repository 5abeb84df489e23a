//! Finds out, as the crate compiles, whether Tokio's clock can be paused.

/// Whether this program's Tokio has `test-util`, without which no clock can be paused. That feature
/// adds `tokio::time::pause`: a function, which has no size, and hides the byte of the same name.
#[allow(unused, non_upper_case_globals, reason = "one of the two names is always left over")]
pub(super) const CAN_PAUSE: bool = {
    const pause: u8 = 0;
    {
        use tokio::time::*;
        size_of_val(&pause) == 0
    }
};
