//! The pulls of readers. They have no seat: each gets what is committed by then, and waits for nobody.

use bytes::Bytes;
use gradmill_common::protocol::data::{Outcome, Reply, RowVerb, SliceOp};
use gradmill_common::runs::Content;

use super::{Slice, Surroundings};
use crate::share::Action;
use crate::store::Job;

impl Slice {
    /// `Err` says why the request is not served.
    pub(crate) fn read(
        &self,
        reader: u32,
        ticket: u64,
        op: SliceOp,
        around: &mut Surroundings,
    ) -> Result<(), String> {
        let value = match op {
            SliceOp::Pull { codec, .. } => self.committed()?.get(codec)?,
            SliceOp::Rows { verb: RowVerb::Pull, payload } => {
                self.check_rows(&payload, Content::Bounds)?;
                if self.store.is_table() {
                    self.compute(Job::ReadRows { rank: reader, ticket, ids: payload }, around);
                    return Ok(());
                }
                self.read_runs(&payload)?
            }
            _ => return Err("a reader can only pull".into()),
        };
        self.answer_reader(reader, ticket, Ok(value), around);
        Ok(())
    }

    pub(super) fn answer_reader(
        &self,
        reader: u32,
        ticket: u64,
        result: Result<Bytes, String>,
        around: &mut Surroundings,
    ) {
        let (outcome, value) = match result {
            Ok(value) => (Outcome::Done, Some(value)),
            Err(reason) => (Outcome::Skipped(reason), None),
        };
        let reply = Reply::Slice { slice: self.id, ticket, priority: 0, outcome, value };
        around.actions.push(Action::Reply(reader, reply));
    }
}
