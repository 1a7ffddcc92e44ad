//! Remembers the last calls on steps, so that a client which repeats one gets the same result.

use gradmill_common::Result;
use gradmill_proto::v1 as pb;

/// The results that a repeated call on steps gets. `BeginStep`, `NextPart` and `CommitStep` hold
/// the lock on this while they run, so a repeat waits for the original call.
#[derive(Default)]
pub(crate) struct LastCalls {
    /// The response to the last `BeginStep`.
    pub(crate) begun: Option<pb::BeginStepResponse>,
    /// The number of the step that was committed last, and the result of that commit.
    pub(crate) committed: Option<(u64, Result<()>)>,
}
