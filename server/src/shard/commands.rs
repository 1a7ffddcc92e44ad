//! Requests that concern a whole shard: a worker's attendance, and its commands.

use bytes::Bytes;
use gradmill_net::member;
use gradmill_proto::data::{Attendance, Peer, Recipient, Reply, Request};

use super::Shard;
use crate::bucket::Bucket;
use crate::events::Action;

impl Shard {
    /// Takes a worker's statement of which rounds must wait for it, unless the shard has a newer
    /// one.
    pub(super) fn attend(&mut self, rank: u32, version: u64, attendance: Attendance) {
        if version > self.workers[rank as usize].version {
            if matches!(attendance, Attendance::Until(_)) {
                self.act(Action::Member(member::Event::Departed(rank)));
            }
            self.workers[rank as usize].version = version;
            self.set_attendance(rank, attendance);
        }
        self.act(Action::Reply(Peer::Worker(rank), Reply::Attended(version)));
    }

    /// Answers the lingering workers, once every worker is leaving or has left.
    pub(super) fn release_lingering(&mut self) {
        let stays = |attendance: &Attendance| matches!(attendance, Attendance::From { .. });
        if !self.lingering.is_empty() && !self.context.attendance.iter().any(stays) {
            for rank in std::mem::take(&mut self.lingering) {
                self.act(Action::Reply(Peer::Worker(rank), Reply::AllLeaving));
            }
        }
    }

    /// Starts a worker's command, or answers its resend. Each worker has one command under way at a
    /// time.
    pub(super) fn command(
        &mut self,
        worker: u32,
        sequence: u64,
        recipient: Recipient,
        body: Bytes,
    ) {
        match self.workers[worker as usize].command.clone() {
            Some((latest, Some(result))) if latest == sequence => {
                return self
                    .act(Action::Reply(Peer::Worker(worker), Reply::Command { sequence, result }));
            }
            Some((latest, result)) if latest >= sequence || result.is_none() => return,
            _ => {}
        }
        if recipient == Recipient::Checkpoints && !self.split_all() {
            return self
                .postponed
                .push_back((worker, Request::Command { sequence, recipient, body }));
        }
        self.workers[worker as usize].command = Some((sequence, None));
        self.running_commands += 1;
        self.act(match recipient {
            Recipient::Controller(id) => Action::Command { worker, sequence, id, body },
            Recipient::Checkpoints => {
                let stores = self.buckets.iter().filter_map(Bucket::store_to_load).collect();
                Action::LoadOrder { worker, sequence, body, stores }
            }
        });
    }

    /// Sends the result of a command. The result is dropped if the command is no longer the rank's
    /// latest, as when the worker has been replaced.
    pub(super) fn answer_command(
        &mut self,
        worker: u32,
        sequence: u64,
        result: Result<Bytes, String>,
    ) {
        self.running_commands -= 1;
        let command = &mut self.workers[worker as usize].command;
        if command.as_ref().is_some_and(|(latest, _)| *latest == sequence) {
            *command = Some((sequence, Some(result.clone())));
            self.act(Action::Reply(Peer::Worker(worker), Reply::Command { sequence, result }));
        }
    }
}
