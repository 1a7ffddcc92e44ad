//! The keys of the job. A name means the same on every worker, whatever the order of `init`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use gradmill_common::key::{Key, KeySpec, MAX_SLICES, check_key_count};
use gradmill_common::node::NodeId;
use gradmill_common::{Result, invalid};
use gradmill_proto::control::{Answer, KEYS_PER_MESSAGE, KeyRecord, KeyState, Placement, Wait};
use gradmill_proto::data::KeyId;

use crate::placement::Placer;

#[derive(Debug)]
pub(crate) struct Registry {
    num_workers: u32,
    ids: HashMap<Key, KeyId>,
    entries: BTreeMap<KeyId, Entry>,
    /// In the order of publishing.
    published: Vec<KeyId>,
    placer: Placer,
    /// By rank and ask.
    waiting: BTreeMap<(u32, u64), Registration>,
    /// Oldest first.
    withdrawals: Vec<Withdrawal>,
    /// The records that have changed, for the nodes to keep.
    pub(crate) news: Vec<KeyRecord>,
}

/// An init that failed on its owner. It must fail once on every other worker too, however late
/// that one comes, or the workers would part ways.
#[derive(Debug)]
struct Withdrawal {
    owner: u32,
    keys: HashSet<Key>,
    reason: String,
    /// The init of each rank that has failed for it.
    told: BTreeMap<u32, u64>,
}

#[derive(Debug)]
struct Entry {
    record: KeyRecord,
    /// Its owner was lost before it was published, so another must store its value.
    is_orphan: bool,
    /// The inits of other ranks that failed for a conflict with it, before it was published.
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

#[derive(Debug)]
struct Registration {
    call: u64,
    specs: Vec<Arc<KeySpec>>,
    /// How many of them need no further look.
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
            news: Vec::new(),
        }
    }

    /// Takes the keys of an earlier scheduler, but for those that make no sense in this job.
    pub(crate) fn restore(&mut self, records: impl IntoIterator<Item = KeyRecord>) {
        let (mut records, shards) = (Vec::from_iter(records), self.placer.num_shards());
        records.retain(|record| {
            record.id < KeyId::MAX / 2
                && record.shards.len() == record.spec.buckets(shards)
                && record.shards.iter().all(|&shard| shard < shards)
        });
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

    /// The keys that exist.
    pub(crate) fn specs(&self) -> impl Iterator<Item = (KeyId, &KeySpec)> {
        self.published.iter().map(|id| (*id, &*self.entries[id].record.spec))
    }

    /// Drops the asks of a worker that is lost, and leaves its unpublished keys to another.
    pub(crate) fn forget(&mut self, rank: u32) {
        self.waiting.retain(|&(waiter, _), _| waiter != rank);
        self.entries
            .values_mut()
            .for_each(|entry| entry.is_orphan |= entry.is_being_stored_by(rank));
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(crate) fn bytes_by_shard(&self) -> &[u64] {
        self.placer.bytes_by_shard()
    }

    /// Takes a worker's declarations. [`settle`](Self::settle) answers them.
    pub(crate) fn register(
        &mut self,
        now: Instant,
        rank: u32,
        ask: u64,
        call: u64,
        specs: Vec<Arc<KeySpec>>,
    ) -> Result<()> {
        specs.iter().try_for_each(|spec| spec.check(self.num_workers))?;
        if specs.iter().map(|spec| spec.slices()).sum::<usize>() > MAX_SLICES {
            invalid!("one init declares at most 4 TiB");
        }
        let new = specs.iter().filter(|spec| !self.ids.contains_key(&spec.key));
        check_key_count(self.len() + new.count())?;
        self.waiting.entry((rank, ask)).or_insert(Registration {
            call,
            specs,
            checked: 0,
            since: now,
        });
        Ok(())
    }

    pub(crate) fn publish(&mut self, rank: u32, ids: &[KeyId]) {
        for &id in ids {
            if let Some(entry) =
                self.entries.get_mut(&id).filter(|entry| entry.is_being_stored_by(rank))
            {
                entry.record.state = KeyState::Published(self.published.len() as u64);
                self.news.push(entry.record.clone());
                self.published.push(id);
            }
        }
    }

    /// The published keys after the first `from`, as many as surely fit a message.
    pub(crate) fn list(&self, from: u64) -> Vec<(Arc<KeySpec>, Placement)> {
        let (rest, mut slices) = (self.published.iter().skip(from as usize), 0);
        let listed = rest.take(KEYS_PER_MESSAGE).map_while(|&id| {
            let entry = &self.entries[&id];
            slices += entry.record.shards.len();
            (slices <= MAX_SLICES).then(|| (entry.record.spec.clone(), entry.placement()))
        });
        listed.collect()
    }

    /// Frees the names of keys that `rank` owns and has not published. Their ids stay unused.
    pub(crate) fn withdraw(&mut self, rank: u32, ids: &[KeyId], reason: String) {
        let (mut keys, mut told) = (HashSet::new(), BTreeMap::new());
        for id in ids {
            if let Some(entry) =
                self.entries.get_mut(id).filter(|entry| entry.is_being_stored_by(rank))
            {
                let KeyRecord { spec, shards, state, .. } = &mut entry.record;
                *state = KeyState::Withdrawn;
                self.ids.remove(&spec.key);
                self.placer.release(spec, shards);
                keys.insert(spec.key.clone());
                self.news.push(entry.record.clone());
                told.append(&mut entry.conflicts);
            }
        }
        if !keys.is_empty() {
            self.withdrawals.push(Withdrawal { owner: rank, keys, reason, told });
        }
    }

    /// Takes the registrations that can be answered, with rank and ask. `owner` makes new keys.
    pub(crate) fn settle(&mut self, owner: Option<u32>) -> Vec<(u32, u64, Answer)> {
        let mut answers = Vec::new();
        for ((rank, ask), mut registration) in std::mem::take(&mut self.waiting) {
            match self.answer(rank, owner == Some(rank), &mut registration) {
                Some(answer) => answers.push((rank, ask, answer)),
                None => drop(self.waiting.insert((rank, ask), registration)),
            }
        }
        answers
    }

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

    /// The rank of each ask that has no answer yet.
    pub(crate) fn waiting_ranks(&self) -> impl Iterator<Item = u32> {
        self.waiting.keys().map(|&(rank, _)| rank)
    }

    fn answer(
        &mut self,
        rank: u32,
        is_owner: bool,
        registration: &mut Registration,
    ) -> Option<Answer> {
        while let Some(spec) = registration.specs.get(registration.checked) {
            if let Some(reason) = self.tell_withdrawal(rank, registration.call, &spec.key) {
                return Some(Answer::Withdrawn { spec: spec.clone(), reason });
            }
            match self.ids.get(&spec.key).and_then(|id| self.entries.get_mut(id)) {
                Some(Entry { record, conflicts, .. }) if record.spec != *spec => {
                    conflicts.extend(
                        (record.state == KeyState::Placed).then_some((rank, registration.call)),
                    );
                    let (expected, got) = (record.spec.clone(), spec.clone());
                    return Some(Answer::Conflict { owner: record.owner, expected, got });
                }
                Some(entry)
                    if entry.record.state != KeyState::Placed || entry.is_being_stored_by(rank) => {
                }
                None | Some(Entry { is_orphan: true, .. }) if is_owner => {}
                _ => return None,
            }
            registration.checked += 1;
        }
        self.placer.begin_init(self.ids.len());
        Some(Answer::Placed(registration.specs.iter().map(|spec| self.place(rank, spec)).collect()))
    }

    /// The reason of the oldest withdrawal of `key` that no other init of `rank` has failed for.
    fn tell_withdrawal(&mut self, rank: u32, call: u64, key: &Key) -> Option<String> {
        let news = self.withdrawals.iter_mut().find(|each| {
            each.owner != rank
                && each.keys.contains(key)
                && each.told.get(&rank).is_none_or(|&told| told == call)
        })?;
        news.told.insert(rank, call);
        Some(news.reason.clone())
    }

    fn place(&mut self, rank: u32, spec: &Arc<KeySpec>) -> Placement {
        let unused = self.entries.last_key_value().map_or(0, |(last, _)| last + 1);
        let id = *self.ids.entry(spec.key.clone()).or_insert(unused);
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
        if std::mem::take(&mut entry.is_orphan) || id == unused {
            entry.record.owner = rank;
            self.news.push(entry.record.clone());
        }
        entry.placement()
    }
}
