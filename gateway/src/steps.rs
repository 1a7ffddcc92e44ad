//! The calls on steps, each of which a client may repeat.

use gradmill_common::Result;
use gradmill_proto::v1 as pb;
use parking_lot::Mutex;

use crate::verbs::{Answer, Verbs};

/// The number of the step that was committed last, and how that went. It is locked during a commit, so a
/// repeat waits for the first call.
pub(crate) type LastCommit = Mutex<Option<(u64, Result<()>)>>;

impl Verbs {
    pub(crate) fn begin_step(&self, _: pb::BeginStepRequest) -> Answer<pb::BeginStepResponse> {
        let (_no_commit_meanwhile, worker) = (self.last_commit.lock(), self.worker());
        let open = worker
            .open_step()
            .map_or_else(|| worker.begin_step(u64::MAX), |open| Ok(Some(open)))?;
        Ok(pb::BeginStepResponse { number: open.unwrap_or(u64::MAX) })
    }

    pub(crate) fn commit_step(
        &self,
        request: pb::CommitStepRequest,
    ) -> Answer<pb::CommitStepResponse> {
        let (pb::CommitStepRequest { number, scale, skip }, worker) = (request, self.worker());
        let mut last = self.last_commit.lock();
        let was_open = worker.open_step() == Some(number);
        let result = match &*last {
            Some((committed, result)) if *committed == number && !was_open => result.clone(),
            _ => worker.end_step(number, Some(scale.unwrap_or(1.0)).filter(|_| !skip)),
        };
        if was_open && worker.open_step().is_none() {
            *last = Some((number, result.clone()));
        }
        Ok(result.map(|()| pb::CommitStepResponse {})?)
    }

    pub(crate) fn discard_step(
        &self,
        _: pb::DiscardStepRequest,
    ) -> Answer<pb::DiscardStepResponse> {
        self.worker().discard_step();
        Ok(pb::DiscardStepResponse {})
    }
}
