//! Requests for rows: of a partition of a table, or of a slice of an ordinary key.

use bytes::Bytes;
use gradmill_common::key::SLICE_BYTES;
use gradmill_common::protocol::data::{Outcome, Push, RowVerb};
use gradmill_common::runs::{self, Content};
use gradmill_common::table::{ID_BYTES, partition_of, records};

use super::{Asked, Slice, Surroundings, Value};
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

    pub(super) fn take_staged(&mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.staged)
    }
}

/// Puts staged records before those of their push.
pub(super) fn prepend(mut pieces: Vec<Bytes>, push: &mut Push) {
    if let Some(last) = push.gradient.take_if(|_| !pieces.is_empty()) {
        pieces.push(last);
        push.gradient = Some(pieces.concat().into());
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
        if !is_pull && !self.store.is_table() {
            return Err("the key is no table".into());
        }
        self.check_rows(&payload, if is_pull { Content::Bounds } else { Content::Data })?;
        let has_begun = verb == RowVerb::Seed
            && (self.is_loaded || self.seats.iter().any(|seat| seat.pushed > 0));
        let seat = &mut self.seats[rank as usize];
        if ticket < seat.latest_ticket {
            return Ok(());
        }
        let rows = seat.rows.get_or_insert_default();
        if !rows.is_for(ticket) {
            let progress = match verb {
                RowVerb::Pull => Progress::Waiting(Job::ReadRows { rank, ticket, ids: payload }),
                RowVerb::Seed if has_begun => Progress::Written(Outcome::Done),
                RowVerb::Set | RowVerb::Seed => {
                    Progress::Waiting(Job::WriteRows { rank, ticket, records: payload })
                }
                RowVerb::Stage { is_first } => {
                    rows.staged.retain(|_| !is_first);
                    rows.staged.push(payload);
                    Progress::Written(Outcome::Done)
                }
            };
            rows.latest = Some((ticket, progress));
        }
        self.request(rank, Asked { wants_value: is_pull, ..asked }, None, around)
    }

    pub(super) fn check_rows(&self, payload: &[u8], content: Content) -> Result<(), String> {
        let (layout, bytes) = (&self.spec.layout, payload.len());
        let fits = if self.store.is_table() {
            let whole = ID_BYTES + layout.bytes();
            let record = if content == Content::Data { whole } else { ID_BYTES };
            // A row of another partition would make every later checkpoint unreadable.
            let is_ours = |(id, _)| partition_of(id) == self.id.index as usize;
            bytes.is_multiple_of(record)
                && bytes / record <= SLICE_BYTES / whole
                && records(payload, record - ID_BYTES).all(is_ours)
        } else {
            runs::fit(payload, content, self.store.bytes(), layout.dtype().size())
        };
        fits.then_some(()).ok_or_else(|| format!("{bytes} bytes are no rows of {layout}"))
    }

    pub(super) fn committed(&self) -> Result<&Value, String> {
        self.value.as_ref().ok_or_else(|| "the slice has no value yet".into())
    }

    /// The committed value is on the host whatever the device, so this needs no job.
    pub(super) fn read_runs(&self, bounds: &[u8]) -> Result<Bytes, String> {
        let value = &self.committed()?.exact;
        let parts = Vec::from_iter(runs::read(bounds, Content::Bounds).map(|(run, _)| &value[run]));
        Ok(parts.concat().into())
    }

    /// Moves on a request that nothing holds up any more.
    pub(super) fn serve_rows(&mut self, rank: u32, around: &mut Surroundings) {
        let seat = &mut self.seats[rank as usize];
        let Some((_, progress)) = seat.rows.as_mut().and_then(|rows| rows.latest.as_mut()) else {
            return;
        };
        match std::mem::replace(progress, Progress::Running) {
            Progress::Waiting(Job::ReadRows { ticket, ids, .. }) if !self.store.is_table() => {
                self.rows_served(rank, ticket, self.read_runs(&ids), around)
            }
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
        seat.read_at = asked.wants_value.then_some(self.updates).or(seat.read_at);
        let outcome = result.clone().map_or_else(Outcome::Skipped, |_| Outcome::Done);
        rows.latest = (!asked.wants_value).then(|| (ticket, Progress::Written(outcome.clone())));
        around.reply(rank, self.id, asked, outcome, result.ok().filter(|_| asked.wants_value));
    }
}
