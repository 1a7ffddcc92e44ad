//! An `init` in progress. The keys that this worker owns are published together or not at all.

use gradmill_common::Result;
use gradmill_proto::control::{Ask, KEYS_PER_MESSAGE, Placement};
use gradmill_proto::data::KeyId;

use super::lanes::Lanes;
use super::{Action, CallId, NewKey, Placed, protocol_error};

#[derive(Debug)]
pub(super) struct Declaration {
    call: CallId,
    keys: Vec<NewKey>,
    /// Its asks are numbered from here.
    first_ask: u64,
    /// Of each key, once it is placed.
    pub(super) placed: Vec<Placed>,
    pub(super) owned: Vec<KeyId>,
}

impl Declaration {
    pub(super) fn new(call: CallId, keys: Vec<NewKey>, first_ask: u64) -> Self {
        Self {
            call,
            placed: vec![Placed::default(); keys.len()],
            keys,
            first_ask,
            owned: Vec::new(),
        }
    }

    pub(super) fn asks(&self) -> impl Iterator<Item = Ask> {
        self.keys.chunks(KEYS_PER_MESSAGE).map(|some| Ask::Register {
            call: self.call,
            specs: some.iter().map(|key| key.spec.clone()).collect(),
        })
    }

    /// Takes the answer to one ask, sends the values that are ours to send, and returns the number
    /// of their buckets.
    pub(super) fn place(
        &mut self,
        ask: u64,
        placements: &[Placement],
        lanes: &mut Lanes,
        actions: &mut Vec<Action>,
    ) -> Result<usize> {
        let chunks =
            self.keys.chunks(KEYS_PER_MESSAGE).zip(self.placed.chunks_mut(KEYS_PER_MESSAGE));
        let asked = { chunks }.nth((ask - self.first_ask) as usize);
        let Some((keys, placed)) = asked.filter(|(keys, _)| keys.len() == placements.len()) else {
            return Err(protocol_error("the scheduler placed other keys than were declared"));
        };
        for ((key, placed), placement) in keys.iter().zip(placed).zip(placements) {
            lanes.add_key(&key.spec, placement)?;
            *placed = Placed::of(placement);
        }
        let mut buckets = 0;
        for (key, placement) in keys.iter().zip(placements).filter(|(_, placed)| placed.owned) {
            buckets += lanes.init(self.call, placement.id, key, actions);
            self.owned.push(placement.id);
        }
        Ok(buckets)
    }
}
