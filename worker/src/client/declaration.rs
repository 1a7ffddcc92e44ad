//! An `init` in progress.
//!
//! The worker registers its keys with the scheduler, which places them and picks one owner for
//! each. The owner sends the key's first value to the servers. The keys that this worker owns are
//! published together or not at all.

use gradmill_common::Result;
use gradmill_proto::control::{KEYS_PER_MESSAGE, Placement, SchedulerRequest};
use gradmill_proto::data::KeyId;

use super::lanes::Lanes;
use super::{Action, CallId, NewKey, Placed, protocol_error};

#[derive(Debug)]
pub(super) struct Declaration {
    call: CallId,
    keys: Vec<NewKey>,
    /// The id of the first request to the scheduler. Each further chunk of keys has the next id.
    first_request_id: u64,
    /// The placement of each key, filled in as the scheduler answers.
    pub(super) placed: Vec<Placed>,
    /// The keys whose first value this worker sends.
    pub(super) owned: Vec<KeyId>,
}

impl Declaration {
    pub(super) fn new(call: CallId, keys: Vec<NewKey>, first_request_id: u64) -> Self {
        Self {
            call,
            placed: vec![Placed::default(); keys.len()],
            keys,
            first_request_id,
            owned: Vec::new(),
        }
    }

    /// Returns the requests that register the keys, one for each chunk that fits a message.
    pub(super) fn requests(&self) -> impl Iterator<Item = SchedulerRequest> {
        self.keys.chunks(KEYS_PER_MESSAGE).map(|chunk| SchedulerRequest::Register {
            call: self.call,
            specs: chunk.iter().map(|key| key.spec.clone()).collect(),
        })
    }

    /// Handles the scheduler's answer to one request, and queues the values of the keys that this
    /// worker owns. Returns the number of buckets that those values go to.
    pub(super) fn place(
        &mut self,
        request_id: u64,
        placements: &[Placement],
        lanes: &mut Lanes,
        actions: &mut Vec<Action>,
    ) -> Result<usize> {
        let mut chunks =
            self.keys.chunks(KEYS_PER_MESSAGE).zip(self.placed.chunks_mut(KEYS_PER_MESSAGE));
        let answered = chunks.nth((request_id - self.first_request_id) as usize);
        let Some((keys, placed)) = answered.filter(|(keys, _)| keys.len() == placements.len())
        else {
            return Err(protocol_error("the scheduler placed other keys than were declared"));
        };
        for ((key, placed), placement) in keys.iter().zip(placed).zip(placements) {
            lanes.add_key(&key.spec, placement)?;
            *placed = Placed::from_placement(placement);
        }
        let mut buckets = 0;
        for (key, placement) in keys.iter().zip(placements).filter(|(_, placed)| placed.owned) {
            buckets += lanes.init(self.call, placement.id, key, actions);
            self.owned.push(placement.id);
        }
        Ok(buckets)
    }
}
