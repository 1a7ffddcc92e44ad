//! The requests that only a partition of a table takes.

use bytes::Bytes;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::protocol::data::{Outcome, Push, RowVerb};
use gradmill_common::table::ID_BYTES;

use super::{Asked, Slice, Surroundings};
use crate::store::Job;

/// One worker's requests for rows.
#[derive(Debug, Clone, Default)]
pub(super) struct RowRequests {
    /// Records for its next push.
    staged: Vec<Bytes>,
    /// The ticket of its latest such request, and how far that has come.
    latest: Option<(u64, Progress)>,
}

#[derive(Debug, Clone)]
enum Progress {
    /// In `stale` mode, a pull may have to wait for other workers.
    Waiting(Job),
    Running,
    /// A resend gets this, and changes nothing again. A pull is simply done again.
    Written(Outcome),
}

impl RowRequests {
    pub(super) fn is_for(&self, ticket: u64) -> bool {
        self.latest.as_ref().is_some_and(|(latest, _)| *latest == ticket)
    }

    /// Puts the staged records before those of the push.
    pub(super) fn complete(&mut self, push: &mut Push) {
        let mut pieces = std::mem::take(&mut self.staged);
        if let Some(last) = push.gradient.take_if(|_| !pieces.is_empty()) {
            pieces.push(last);
            push.gradient = Some(pieces.concat().into());
        }
    }
}

impl Slice {
    /// Takes a request, which may be a resend. `Err` says why it changes nothing.
    pub(crate) fn request_rows(
        &mut self,
        rank: u32,
        asked: Asked,
        verb: RowVerb,
        payload: Bytes,
        around: &mut Surroundings,
    ) -> Result<(), String> {
        let (ticket, is_pull) = (asked.ticket, verb == RowVerb::Pull);
        self.check_records(&payload, if is_pull { 0 } else { self.spec.layout.bytes() })?;
        let seat = &mut self.seats[rank as usize];
        if ticket < seat.latest_ticket {
            return Ok(());
        }
        let rows = seat.rows.get_or_insert_default();
        if !rows.is_for(ticket) {
            let progress = match verb {
                RowVerb::Pull => Progress::Waiting(Job::ReadRows { rank, ticket, ids: payload }),
                RowVerb::Set => {
                    Progress::Waiting(Job::WriteRows { rank, ticket, records: payload })
                }
                RowVerb::Stage => {
                    rows.staged.push(payload);
                    Progress::Written(Outcome::Done)
                }
            };
            rows.latest = Some((ticket, progress));
        }
        self.request(rank, Asked { wants_value: is_pull, ..asked }, None, around)
    }

    /// `row_bytes` is 0 for ids alone.
    pub(super) fn check_records(&self, payload: &[u8], row_bytes: usize) -> Result<(), String> {
        let (record, whole_record) = (ID_BYTES + row_bytes, ID_BYTES + self.spec.layout.bytes());
        if !self.store.is_table() {
            Err("the key is no table".into())
        } else if !payload.len().is_multiple_of(record)
            || payload.len() / record > SLICE_BYTES / whole_record
        {
            Err(format!("{} bytes are no fit number of records of {record}", payload.len()))
        } else {
            Ok(())
        }
    }

    /// Moves on a request that nothing holds up any more.
    pub(super) fn serve_rows(&mut self, rank: u32, around: &mut Surroundings) {
        let seat = &mut self.seats[rank as usize];
        let Some((_, progress)) = seat.rows.as_mut().and_then(|rows| rows.latest.as_mut()) else {
            return;
        };
        match std::mem::replace(progress, Progress::Running) {
            Progress::Waiting(job) => self.compute(job, around),
            Progress::Running => {}
            Progress::Written(outcome) => {
                *progress = Progress::Written(outcome.clone());
                if let Some(asked) = seat.asked.take() {
                    around.reply(rank, self.id, asked, outcome, None);
                }
            }
        }
    }

    pub(super) fn rows_served(
        &mut self,
        rank: u32,
        ticket: u64,
        result: Result<Bytes, String>,
        around: &mut Surroundings,
    ) {
        let seat = &mut self.seats[rank as usize];
        let (Some(rows), Some(asked)) =
            (&mut seat.rows, seat.asked.take_if(|asked| asked.ticket == ticket))
        else {
            return;
        };
        let outcome = result.clone().map_or_else(Outcome::Skipped, |_| Outcome::Done);
        rows.latest = (!asked.wants_value).then(|| (ticket, Progress::Written(outcome.clone())));
        around.reply(rank, self.id, asked, outcome, result.ok().filter(|_| asked.wants_value));
    }
}
