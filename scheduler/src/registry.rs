//! The keys of the job, with their ids and shards. A name maps to the same key on every worker, in
//! whatever order the workers call `init`.
//!
//! One worker, the owner, creates each key. The key is *placed* when the owner registers it, and
//! *published* once the owner has stored its value on the servers, or else *withdrawn*. Other
//! workers learn a key's placement only after it is published.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use gradmill_common::key::{Key, KeySpec, MAX_SLICES};
use gradmill_common::node::NodeId;
use gradmill_common::validate::check_key_count;
use gradmill_common::{Result, invalid};
use gradmill_proto::control::{Answer, KEYS_PER_MESSAGE, KeyRecord, KeyState, Placement, Wait};
use gradmill_proto::data::KeyId;

use crate::placement::Placer;

#[derive(Debug)]
pub(crate) struct Registry {
    num_workers: u32,
    /// The id of each key that is placed or published.
    ids: HashMap<Key, KeyId>,
    /// Every key that has been given an id, including the withdrawn ones.
    entries: BTreeMap<KeyId, Entry>,
    /// The published keys, in the order of publishing.
    published: Vec<KeyId>,
    placer: Placer,
    /// The unanswered registrations, by the worker's rank and the id of its request.
    waiting: BTreeMap<(u32, u64), Registration>,
    /// All withdrawals, oldest first.
    withdrawals: Vec<Withdrawal>,
    /// The changed records that have yet to be sent to the nodes, which keep them for a restarted
    /// scheduler.
    pub(crate) changed_records: Vec<KeyRecord>,
}

/// An `init` that failed on its owner. It must fail exactly once on every other worker too, however
/// late that worker calls it, or the workers' scripts would diverge.
#[derive(Debug)]
struct Withdrawal {
    owner: u32,
    keys: HashSet<Key>,
    reason: String,
    /// By rank, the number of the `init` call that has already failed for this withdrawal.
    failed_inits: BTreeMap<u32, u64>,
}

#[derive(Debug)]
struct Entry {
    record: KeyRecord,
    /// Whether the key's owner was lost before publishing it, so that another worker must store its
    /// value.
    is_orphan: bool,
    /// By rank, the `init` call that failed by conflicting with this key before it was published.
    /// If the key is withdrawn, these workers have had their failure already.
    conflicts: BTreeMap<u32, u64>,
}

impl Entry {
    fn new(record: KeyRecord) -> Self {
        Self { record, is_orphan: false, conflicts: BTreeMap::new() }
    }

    fn is_being_stored_by(&self, rank: u32) -> bool {
        (self.record.state, self.record.owner, self.is_orphan) == (KeyState::Placed, rank, false)
    }

    fn placement(&self) -> Placement {
        let KeyRecord { id, shards, state, .. } = &self.record;
        Placement { id: *id, shards: shards.clone(), owned: *state == KeyState::Placed }
    }
}

/// A worker's request to register keys, which waits until all of them can be answered.
#[derive(Debug)]
struct Registration {
    /// Identifies the worker's `init` call, which may span several requests.
    call: u64,
    specs: Vec<Arc<KeySpec>>,
    /// How many of the first `specs` are known to be ready. The registration waits for the next.
    checked: usize,
    since: Instant,
}

impl Registry {
    pub(crate) fn new(num_workers: u32, num_servers: u32, num_shards: u32) -> Self {
        Self {
            num_workers,
            ids: HashMap::new(),
            entries: BTreeMap::new(),
            published: Vec::new(),
            placer: Placer::new(num_servers, num_shards),
            waiting: BTreeMap::new(),
            withdrawals: Vec::new(),
            changed_records: Vec::new(),
        }
    }

    /// Restores the keys of an earlier scheduler, skipping any record whose id or shards do not fit
    /// this job.
    pub(crate) fn restore(&mut self, records: impl IntoIterator<Item = KeyRecord>) {
        let mut records = Vec::from_iter(records);
        let shards = self.placer.num_shards();
        records.retain(|record| {
            record.id < KeyId::MAX / 2
                && record.shards.len() == record.spec.buckets(shards)
                && record.shards.iter().all(|&shard| shard < shards)
        });
        // Sorting by state puts the published keys in their order of publishing.
        records.sort_by_key(|record| record.state);
        for mut record in records {
            if record.state != KeyState::Withdrawn {
                self.ids.insert(record.spec.key.clone(), record.id);
                self.placer.restore(&record.spec, &record.shards);
            }
            if let KeyState::Published(place) = &mut record.state {
                *place = self.published.len() as u64;
                self.published.push(record.id);
            }
            self.entries.insert(record.id, Entry::new(record));
        }
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = KeyRecord> {
        self.entries.values().map(|entry| entry.record.clone())
    }

    /// Returns the published keys.
    pub(crate) fn specs(&self) -> impl Iterator<Item = (KeyId, &KeySpec)> {
        self.published.iter().map(|id| (*id, &*self.entries[id].record.spec))
    }

    /// Drops the requests of a lost worker, and leaves its unpublished keys for the next owner.
    pub(crate) fn forget(&mut self, rank: u32) {
        self.waiting.retain(|&(waiter, _), _| waiter != rank);
        for entry in self.entries.values_mut() {
            entry.is_orphan |= entry.is_being_stored_by(rank);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(crate) fn bytes_by_shard(&self) -> &[u64] {
        self.placer.bytes_by_shard()
    }

    /// Checks and queues a worker's key declarations. [`settle`](Self::settle) answers them.
    pub(crate) fn register(
        &mut self,
        now: Instant,
        rank: u32,
        request_id: u64,
        call: u64,
        specs: Vec<Arc<KeySpec>>,
    ) -> Result<()> {
        specs.iter().try_for_each(|spec| spec.check(self.num_workers))?;
        if specs.iter().map(|spec| spec.slices()).sum::<usize>() > MAX_SLICES {
            invalid!("one init declares at most 4 TiB");
        }
        let new = specs.iter().filter(|spec| !self.ids.contains_key(&spec.key));
        check_key_count(self.len() + new.count())?;
        self.waiting.entry((rank, request_id)).or_insert(Registration {
            call,
            specs,
            checked: 0,
            since: now,
        });
        Ok(())
    }

    /// Publishes those of `ids` that `rank` is storing, and ignores the rest.
    pub(crate) fn publish(&mut self, rank: u32, ids: &[KeyId]) {
        for &id in ids {
            if let Some(entry) =
                self.entries.get_mut(&id).filter(|entry| entry.is_being_stored_by(rank))
            {
                entry.record.state = KeyState::Published(self.published.len() as u64);
                self.changed_records.push(entry.record.clone());
                self.published.push(id);
            }
        }
    }

    /// Returns the published keys after the first `from`, but no more than are sure to fit in one
    /// message.
    pub(crate) fn list(&self, from: u64) -> Vec<(Arc<KeySpec>, Placement)> {
        let rest = self.published.iter().skip(from as usize);
        let mut slices = 0;
        let listed = rest.take(KEYS_PER_MESSAGE).map_while(|&id| {
            let entry = &self.entries[&id];
            slices += entry.record.shards.len();
            (slices <= MAX_SLICES).then(|| (entry.record.spec.clone(), entry.placement()))
        });
        listed.collect()
    }

    /// Frees the names of keys that `rank` owns and has not published. Their ids are never reused.
    pub(crate) fn withdraw(&mut self, rank: u32, ids: &[KeyId], reason: String) {
        let mut keys = HashSet::new();
        let mut failed_inits = BTreeMap::new();
        for id in ids {
            if let Some(entry) =
                self.entries.get_mut(id).filter(|entry| entry.is_being_stored_by(rank))
            {
                let KeyRecord { spec, shards, state, .. } = &mut entry.record;
                *state = KeyState::Withdrawn;
                self.ids.remove(&spec.key);
                self.placer.release(spec, shards);
                keys.insert(spec.key.clone());
                self.changed_records.push(entry.record.clone());
                failed_inits.append(&mut entry.conflicts);
            }
        }
        if !keys.is_empty() {
            self.withdrawals.push(Withdrawal { owner: rank, keys, reason, failed_inits });
        }
    }

    /// Removes the registrations that can be answered, and returns each one's rank, request id and
    /// answer. `owner` is the worker that creates new keys.
    pub(crate) fn settle(&mut self, owner: Option<u32>) -> Vec<(u32, u64, Answer)> {
        let mut answers = Vec::new();
        for ((rank, request_id), mut registration) in std::mem::take(&mut self.waiting) {
            match self.answer(rank, owner == Some(rank), &mut registration) {
                Some(answer) => answers.push((rank, request_id, answer)),
                None => {
                    self.waiting.insert((rank, request_id), registration);
                }
            }
        }
        answers
    }

    /// Describes each unanswered registration as a wait for `owner`.
    pub(crate) fn waits(&self, now: Instant, owner: u32) -> impl Iterator<Item = Wait> {
        self.waiting.iter().map(move |(&(rank, _), registration)| Wait {
            waiting: vec![NodeId::worker(rank)],
            awaited: vec![NodeId::worker(owner)],
            what: match &registration.specs[registration.checked].key {
                key if key.is_transient() => Wait::COLLECTIVE.into(),
                key => format!("the init of key {key}"),
            },
            duration: now - registration.since,
        })
    }

    /// Returns the rank of each unanswered request.
    pub(crate) fn waiting_ranks(&self) -> impl Iterator<Item = u32> {
        self.waiting.keys().map(|&(rank, _)| rank)
    }

    /// Returns the answer to a registration, or `None` if it must wait for the owner to publish a
    /// key. New keys are placed only once every key of the registration has passed its checks.
    fn answer(
        &mut self,
        rank: u32,
        is_owner: bool,
        registration: &mut Registration,
    ) -> Option<Answer> {
        while let Some(spec) = registration.specs.get(registration.checked) {
            if let Some(reason) = self.report_withdrawal(rank, registration.call, &spec.key) {
                return Some(Answer::Withdrawn { spec: spec.clone(), reason });
            }
            match self.ids.get(&spec.key).and_then(|id| self.entries.get_mut(id)) {
                Some(Entry { record, conflicts, .. }) if record.spec != *spec => {
                    if record.state == KeyState::Placed {
                        conflicts.insert(rank, registration.call);
                    }
                    let expected = record.spec.clone();
                    let got = spec.clone();
                    return Some(Answer::Conflict { owner: record.owner, expected, got });
                }
                // The key is published, or this worker is the one that stores it.
                Some(entry)
                    if entry.record.state != KeyState::Placed || entry.is_being_stored_by(rank) => {
                }
                // The key is new or orphaned, and this worker will store it.
                None | Some(Entry { is_orphan: true, .. }) if is_owner => {}
                _ => return None,
            }
            registration.checked += 1;
        }
        self.placer.begin_init(self.ids.len());
        Some(Answer::Placed(registration.specs.iter().map(|spec| self.place(rank, spec)).collect()))
    }

    /// Returns the reason why this `init` call must fail, if another worker has withdrawn `key`. It
    /// uses the oldest such withdrawal for which no other call of `rank` has failed, and records
    /// this call against it.
    fn report_withdrawal(&mut self, rank: u32, call: u64, key: &Key) -> Option<String> {
        let withdrawal = self.withdrawals.iter_mut().find(|withdrawal| {
            withdrawal.owner != rank
                && withdrawal.keys.contains(key)
                && withdrawal
                    .failed_inits
                    .get(&rank)
                    .is_none_or(|&failed_inits| failed_inits == call)
        })?;
        withdrawal.failed_inits.insert(rank, call);
        Some(withdrawal.reason.clone())
    }

    /// Returns the placement of a key, giving it an id and shards if it is new. `rank` becomes the
    /// owner of a new or orphaned key.
    fn place(&mut self, rank: u32, spec: &Arc<KeySpec>) -> Placement {
        let next_id = self.entries.last_key_value().map_or(0, |(last, _)| last + 1);
        let id = *self.ids.entry(spec.key.clone()).or_insert(next_id);
        let entry = self.entries.entry(id).or_insert_with(|| {
            let shards = self.placer.place(spec);
            Entry::new(KeyRecord {
                id,
                spec: spec.clone(),
                shards,
                owner: rank,
                state: KeyState::Placed,
            })
        });
        if std::mem::take(&mut entry.is_orphan) || id == next_id {
            entry.record.owner = rank;
            self.changed_records.push(entry.record.clone());
        }
        entry.placement()
    }
}
