//! What workers and readers ask of a share's primary.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_common::member;
use gradmill_common::protocol::data::{
    Attendance, Outcome, Recipient, Reply, Request, SliceId, SliceOp,
};

use super::{Action, Share};
use crate::slice::{Asked, Slice, Subject};
use crate::store::Store;

impl Share {
    pub(super) fn read(&mut self, reader: u32, request: Request) {
        let Request::Slice { slice, ticket, priority, op } = request else { return };
        let held = self.slices.get(&slice).ok_or_else(|| self.not_held(slice));
        if let Err(reason) = held.and_then(|held| held.read(reader, ticket, op, &mut self.around)) {
            let outcome = Outcome::Rejected(reason);
            self.act(Action::Reply(
                reader,
                Reply::Slice { slice, ticket, priority, outcome, value: None },
            ));
        }
    }

    pub(super) fn request(&mut self, rank: u32, request: Request) {
        match request {
            Request::Slice { slice, ticket, priority, op } => {
                let (subject, wants_value, codec) = match &op {
                    SliceOp::Push(push) => (Subject::Push(push.round), push.pull, push.pull_codec),
                    SliceOp::Pull { codec, before } => {
                        (before.map_or(Subject::Latest, Subject::Before), true, *codec)
                    }
                    SliceOp::Survey { reach } => (Subject::Turn(*reach), false, None),
                    _ => (Subject::Latest, false, None),
                };
                let asked =
                    Asked { ticket, priority, subject, wants_value, codec, since: self.around.now };
                if let Err(reason) = self.slice_request(rank, slice, asked, op) {
                    self.around.reply(rank, slice, asked, Outcome::Rejected(reason), None);
                }
            }
            Request::Release { slice, round, scale } => {
                if let Some(slice) = self.slices.get_mut(&slice) {
                    slice.release(Some(rank), round, scale, &mut self.around);
                }
            }
            Request::Attend { version, attendance } => self.attend(rank, version, attendance),
            Request::Command { sequence, recipient, body } => {
                self.command(rank, sequence, recipient, body)
            }
            Request::Log { .. } => {}
        }
    }

    fn slice_request(
        &mut self,
        rank: u32,
        id: SliceId,
        asked: Asked,
        op: SliceOp,
    ) -> Result<(), String> {
        let (slice, push) = match (self.slices.get_mut(&id), op) {
            (None, SliceOp::Init { spec, value, state_slots }) => {
                let slice = self.create(id, spec, value, state_slots)?;
                (self.slices.entry(id).or_insert(slice), None)
            }
            (slice, SliceOp::Remove) => {
                slice.map_or(Ok(()), |slice| slice.check_unused())?;
                self.remove(id, rank, asked);
                return Ok(());
            }
            (None, _) => return Err(self.not_held(id)),
            (Some(slice), SliceOp::Rows { verb, payload }) => {
                return slice.request_rows(rank, asked, verb, payload, &mut self.around);
            }
            (Some(slice), SliceOp::Push(push)) => (slice, Some(push)),
            (Some(slice), _) => (slice, None),
        };
        slice.request(rank, asked, push, &mut self.around)
    }

    pub(super) fn create(
        &mut self,
        id: SliceId,
        spec: Arc<KeySpec>,
        value: Bytes,
        state_slots: u32,
    ) -> Result<Slice, String> {
        spec.check(self.around.num_workers()).map_err(|error| error.to_string())?;
        let index = id.index as usize;
        if index >= spec.slices() || value.len() != spec.slice_bytes(index).len() {
            return Err(format!("{} has no slice {index} of {} bytes", spec.layout, value.len()));
        }
        let store =
            Store::new(self.device, spec.clone(), index, &self.budget, self.job.is_replicated);
        let store = store.map_err(|error| error.to_string())?;
        Ok(Slice::new(id, spec, store, (value, state_slots), &mut self.around))
    }

    fn attend(&mut self, rank: u32, version: u64, attendance: Attendance) {
        if version > self.workers[rank as usize].version {
            if matches!(attendance, Attendance::Until(_)) {
                self.act(Action::Member(member::Event::Departed(rank)));
            }
            self.workers[rank as usize].version = version;
            self.set_attendance(rank, attendance);
        }
        self.act(Action::Reply(rank, Reply::Attended(version)));
    }

    fn command(&mut self, worker: u32, sequence: u64, recipient: Recipient, body: Bytes) {
        match self.workers[worker as usize].command.clone() {
            Some((latest, Some(result))) if latest == sequence => {
                return self.act(Action::Reply(worker, Reply::Command { sequence, result }));
            }
            Some((latest, result)) if latest >= sequence || result.is_none() => return,
            _ => self.workers[worker as usize].command = Some((sequence, None)),
        }
        self.commands += 1;
        self.act(match recipient {
            Recipient::Controller(id) => Action::Command { worker, sequence, id, body },
            Recipient::Checkpoints => {
                let stores = self.slices.values().filter_map(Slice::for_checkpoints).collect();
                Action::Checkpoint { worker, sequence, body, stores }
            }
        });
    }

    /// It is dropped if the worker has been replaced since.
    pub(super) fn answer_command(
        &mut self,
        worker: u32,
        sequence: u64,
        result: Result<Bytes, String>,
    ) {
        self.commands -= 1;
        let command = &mut self.workers[worker as usize].command;
        if command.as_ref().is_some_and(|(latest, _)| *latest == sequence) {
            *command = Some((sequence, Some(result.clone())));
            self.act(Action::Reply(worker, Reply::Command { sequence, result }));
        }
    }

    fn not_held(&self, slice: SliceId) -> String {
        format!("{} does not hold slice {}", self.node(), slice.index)
    }
}
