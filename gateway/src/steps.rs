//! The calls on steps. A client may safely repeat any of them, for example after a timeout.

use gradmill_common::Error;
use gradmill_proto::v1 as pb;
use gradmill_worker::{InheritedState, Iteration, Loop, Totals};

use crate::verbs::{Answer, Verbs};

impl Verbs {
    pub(crate) fn begin_step(
        &self,
        request: pb::BeginStepRequest,
    ) -> Answer<pb::BeginStepResponse> {
        let mut last = self.last_calls.lock();
        let worker = self.worker();
        if worker.open_step().is_some()
            && let Some(begun) = &last.begun
        {
            return Ok(begun.clone());
        }
        let parts = Some(request.parts).filter(|&parts| parts > 0);
        let step_loop = Loop { total: u64::MAX, parts, is_new: last.begun.is_none() };
        let Iteration { number, inherited_state } =
            worker.begin_step(step_loop, &mut |_| Ok(request.state.to_vec()))?;
        let state = if let Some(InheritedState::State(state)) = inherited_state {
            Some(state)
        } else {
            None
        };
        let begun = pb::BeginStepResponse { number: number.unwrap_or(u64::MAX), state };
        Ok(last.begun.insert(begun).clone())
    }

    pub(crate) fn next_part(&self, request: pb::NextPartRequest) -> Answer<pb::NextPartResponse> {
        let _one_at_a_time = self.last_calls.lock();
        let worker = self.worker();
        if worker.open_step().is_none() {
            return Err(Error::Invalid("no step is open; call BeginStep first".into()).into());
        }
        let series = worker.series_of_steps()?;
        let mut part = series.running_part();
        // Move on only if the client has finished the running part. Otherwise this is a repeat, and
        // gets that part again.
        if part.is_none() || part == request.finished {
            if part.is_some() {
                for (name, &value) in &request.figures {
                    series.add_figure(name, value)?;
                }
            }
            part = series.next_part(worker)?;
        }
        let totals = if part.is_none() { series.totals()?.0 } else { Totals::new() };
        let totals = totals.into_iter().collect();
        let num_workers = worker.num_workers();
        Ok(pb::NextPartResponse { part, totals, num_workers })
    }

    pub(crate) fn commit_step(
        &self,
        request: pb::CommitStepRequest,
    ) -> Answer<pb::CommitStepResponse> {
        let pb::CommitStepRequest { number, scale, skip } = request;
        let scale = if skip { None } else { Some(scale.unwrap_or(1.0)) };
        let worker = self.worker();
        let last = &mut self.last_calls.lock().committed;
        let was_open = worker.open_step() == Some(number);
        let result = match &*last {
            Some((committed, result)) if *committed == number && !was_open => result.clone(),
            _ => worker.end_step(number, scale),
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
