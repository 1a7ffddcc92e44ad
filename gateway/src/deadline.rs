//! Ends a call at its client's deadline, with the standard code.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tonic::{Request, Status};

/// How much earlier than the deadline our timer fires. It must beat tonic's own, which would end
/// the call as `CANCELLED` and not as `DEADLINE_EXCEEDED`.
const LEAD: Duration = Duration::from_millis(5);

/// When a call must end, or `None` if its client has set no timeout.
#[derive(Clone, Copy, Default)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    /// Stores a request's deadline in its extensions. This runs as an interceptor, since the clock
    /// starts before the message is read.
    pub(crate) fn stamp(mut request: Request<()>) -> Result<Request<()>, Status> {
        let timeout =
            request.metadata().get("grpc-timeout").and_then(|text| parse(text.to_str().ok()?));
        let deadline =
            timeout.and_then(|timeout| Instant::now().checked_add(timeout.saturating_sub(LEAD)));
        request.extensions_mut().insert(Self(deadline));
        Ok(request)
    }

    /// Returns the deadline that `stamp` has stored in `request`.
    pub(crate) fn of<T>(request: &Request<T>) -> Self {
        request.extensions().get().copied().unwrap_or_default()
    }

    /// Awaits `future`, or fails with `DEADLINE_EXCEEDED` once the deadline has passed.
    pub(crate) async fn limit<F: Future>(self, future: F) -> Result<F::Output, Status> {
        let Some(deadline) = self.0 else { return Ok(future.await) };
        let late = |_| Status::deadline_exceeded("the deadline has passed, but the call may go on");
        timeout_at(deadline, future).await.map_err(late)
    }
}

/// Parses a `grpc-timeout` header, which is a count followed by one letter for the unit.
fn parse(timeout: &str) -> Option<Duration> {
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
