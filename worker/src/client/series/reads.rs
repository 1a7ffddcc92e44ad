//! Reads of a step's sums, norms and optimizer state. A read goes to every shard, and is over once
//! each has sent all pieces of its answer.

use std::collections::BTreeMap;
use std::ops::Range;

use gradmill_proto::data::{BucketId, KeyId};
use gradmill_proto::step::{KeySet, Piece, Read, StepRequest, Subject};

use super::{Effects, FollowUp, Series};
use crate::client::{CallId, StepOutput};

/// A `Read` call in progress.
#[derive(Debug)]
pub(super) struct Reading {
    call: CallId,
    /// The request. Its ticket is filled in each time that it is sent.
    pub(super) read: Read,
    /// What each shard has answered so far.
    answers: Vec<Answer>,
}

/// One shard's answer to a read.
#[derive(Debug, Clone, Default)]
pub(super) struct Answer {
    ticket: u64,
    /// How many pieces the whole answer has, and which keys have a gradient. `None` until the shard
    /// has said.
    pub(super) listing: Option<(u64, KeySet)>,
    pub(super) pieces: BTreeMap<BucketId, Piece>,
}

impl Series {
    pub(in crate::client) fn read(
        &mut self,
        call: CallId,
        subject: Subject,
        keys: Vec<Range<KeyId>>,
        is_current: bool,
        effects: &mut Effects<'_>,
    ) {
        let read = Read { ticket: 0, subject, keys, is_current };
        let answers = vec![Answer::default(); self.contributions.len()];
        // An earlier read can only still be waiting if its caller was interrupted.
        if let Some(abandoned) = self.reading.replace(Reading { call, read, answers }) {
            effects.follow_ups.push(FollowUp::Finish(abandoned.call, StepOutput::default()));
        }
        for shard in self.shards() {
            self.send_read(shard, effects);
        }
        self.resolve_for_read(effects);
    }

    /// Applies `change` to a shard's answer unless `ticket` is stale, and finishes the read once
    /// all answers are whole.
    pub(super) fn answered(
        &mut self,
        shard: u32,
        ticket: u64,
        effects: &mut Effects<'_>,
        change: impl FnOnce(&mut Answer),
    ) {
        let answer = self.reading.as_mut().map(|reading| &mut reading.answers[shard as usize]);
        if let Some(answer) = answer.filter(|answer| answer.ticket == ticket) {
            change(answer);
        }
        let Some(Reading { call, read, answers }) =
            self.reading.take_if(|reading| reading.answers.iter().all(Answer::is_whole))
        else {
            return;
        };
        let mut all = Vec::new();
        let mut touched = KeySet::default();
        for Answer { listing, pieces, .. } in answers {
            if let Some((_, keys)) = &listing {
                touched.merge(keys);
            }
            all.extend(pieces.into_values());
        }
        let touched = (read.is_current && !self.is_repeat()).then_some(touched);
        effects.follow_ups.push(FollowUp::Finish(
            call,
            StepOutput { pieces: all, touched, ..StepOutput::default() },
        ));
    }

    /// Sends the pending read to `shard` under a new ticket, and discards what the shard has
    /// answered so far. A read of the open step waits for the next attempt if this one is closing.
    pub(super) fn send_read(&mut self, shard: u32, effects: &mut Effects<'_>) {
        let is_repeat = self.is_repeat();
        let is_closing = self.is_closing();
        let Some(Reading { read, answers, .. }) = &mut self.reading else { return };
        *effects.ticket += 1;
        answers[shard as usize] = Answer { ticket: *effects.ticket, ..Answer::default() };
        let read = Read {
            ticket: *effects.ticket,
            is_current: read.is_current && !is_repeat,
            ..read.clone()
        };
        if !(read.is_current && is_closing) {
            self.send(shard, StepRequest::Read(read), effects);
        }
    }
}

impl Reading {
    /// Returns the call with each shard whose answer is not whole yet.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        let lacking = (0..).zip(&self.answers).filter(|(_, answer)| !answer.is_whole());
        lacking.map(|(shard, _)| (self.call, shard))
    }
}

impl Answer {
    fn is_whole(&self) -> bool {
        self.listing.as_ref().is_some_and(|(pieces, _)| self.pieces.len() as u64 >= *pieces)
    }
}
