//! Joins the lanes of small keys that a call names together into a run, and splits a run when
//! anything sets one of its keys apart. The servers do the same with their buckets, but the two
//! sides need not agree on the grouping.

use gradmill_proto::data::{BucketId, KeyId};

use super::Lanes;
use super::lane::{Lane, Queued};

impl Lanes {
    /// Returns the lane that has the first bucket of `key`, with the id that it is filed under.
    pub(super) fn lane_of(&self, key: KeyId) -> Option<(BucketId, &Lane)> {
        let (&id, lane) = self.lanes.range(..=BucketId::of_key(key)).next_back()?;
        (id.index == 0 && key - id.key < lane.keys).then_some((id, lane))
    }

    /// Makes sure that `key` shares no lane. If it is in a run, every key of that run gets a lane
    /// of its own, with its share of each queued request.
    pub(super) fn isolate(&mut self, key: KeyId) {
        let Some(first) = self.lane_of(key).filter(|(_, lane)| lane.keys > 1).map(|(id, _)| id)
        else {
            return;
        };
        let Some(run) = self.lanes.remove(&first) else { return };
        let mut start = 0;
        for (offset, (&key, spec)) in self.specs.range(first.key..first.key + run.keys).enumerate()
        {
            let bytes = start..start + spec.layout.bytes();
            start = bytes.end;
            let part = |queued: &Queued| Queued {
                place: queued.place + offset,
                op: queued.op.as_ref().map(|op| op.narrow(bytes.clone())),
                ..queued.clone()
            };
            let lane = Lane {
                queue: run.queue.iter().map(part).collect(),
                pushes: run.pushes,
                is_rewound: run.is_rewound,
                ticket: run.ticket,
                ..Lane::new(spec.clone(), run.shard, 0..bytes.len())
            };
            self.lanes.insert(BucketId::of_key(key), lane);
        }
    }

    /// Makes `keys` keys from `first` on share one lane, and returns whether that was possible. It
    /// is if they already do, or if their lanes are idle and alike. Otherwise each key is left with
    /// a lane of its own.
    pub(super) fn join(&mut self, first: KeyId, keys: u32) -> bool {
        let id = BucketId::of_key(first);
        let ids = id..BucketId::of_key(first + keys);
        if self.lanes.get(&id).is_some_and(|lane| lane.keys == keys) {
            return true;
        }
        for key in first..first + keys {
            self.isolate(key);
        }
        let Some(head) = self.lanes.get(&id) else { return false };
        let state = |lane: &Lane| (lane.shard, lane.pushes, lane.is_rewound);
        let is_joinable = |lane: &&Lane| {
            !lane.is_busy()
                && lane.unreported.is_none()
                && lane.spec.may_join(&head.spec)
                && state(lane) == state(head)
        };
        let joinable =
            || self.lanes.range(ids.clone()).map(|(_, lane)| lane).take_while(is_joinable);
        if joinable().count() < keys as usize {
            return false;
        }
        let bytes = 0..joinable().map(|lane| lane.bytes.len()).sum();
        let run = Lane {
            keys,
            pushes: head.pushes,
            is_rewound: head.is_rewound,
            ..Lane::new(head.spec.clone(), head.shard, bytes)
        };
        self.lanes.extract_if(ids, |_, _| true).for_each(drop);
        self.lanes.insert(id, run);
        true
    }
}
