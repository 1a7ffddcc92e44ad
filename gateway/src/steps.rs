//! The calls on steps, each of which a client may repeat.

use gradmill_common::{Error, Result};
use gradmill_proto::v1 as pb;
use gradmill_worker::{Inheritance, Iteration, Loop, Totals};

use crate::verbs::{Answer, Verbs};

/// What a repeat of a call on steps gets. It is locked during each, so a repeat waits for the first call.
#[derive(Default)]
pub(crate) struct LastCalls {
    begun: Option<pb::BeginStepResponse>,
    /// The number of the step that was committed last, and how that went.
    committed: Option<(u64, Result<()>)>,
}

impl Verbs {
    pub(crate) fn begin_step(
        &self,
        request: pb::BeginStepRequest,
    ) -> Answer<pb::BeginStepResponse> {
        let (mut last, worker) = (self.last_calls.lock(), self.worker());
        if let Some(begun) = last.begun.clone().filter(|_| worker.open_step().is_some()) {
            return Ok(begun);
        }
        let parts = Some(request.parts).filter(|&parts| parts > 0);
        let this = Loop { total: u64::MAX, parts, is_new: last.begun.is_none() };
        let Iteration { number, inheritance } =
            worker.begin_step(this, &mut |_| Ok(request.state.to_vec()))?;
        let state =
            if let Some(Inheritance::State(state)) = inheritance { Some(state) } else { None };
        let begun = pb::BeginStepResponse { number: number.unwrap_or(u64::MAX), state };
        Ok(last.begun.insert(begun).clone())
    }

    pub(crate) fn next_part(&self, request: pb::NextPartRequest) -> Answer<pb::NextPartResponse> {
        let (_one_at_a_time, worker) = (self.last_calls.lock(), self.worker());
        if worker.open_step().is_none() {
            return Err(Error::Invalid("no step is open; call BeginStep first".into()).into());
        }
        let series = worker.series_of_steps()?;
        let mut part = series.running_part();
        if part.is_none() || part == request.finished {
            for (name, &value) in request.figures.iter().filter(|_| part.is_some()) {
                series.add_figure(name, value)?;
            }
            part = series.next_part(worker)?;
        }
        let totals = if part.is_none() { series.totals()?.0 } else { Totals::new() };
        let (totals, num_workers) = (totals.into_iter().collect(), worker.num_workers());
        Ok(pb::NextPartResponse { part, totals, num_workers })
    }

    pub(crate) fn commit_step(
        &self,
        request: pb::CommitStepRequest,
    ) -> Answer<pb::CommitStepResponse> {
        let (pb::CommitStepRequest { number, scale, skip }, worker) = (request, self.worker());
        let last = &mut self.last_calls.lock().committed;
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
