//! The keys of the job. A name means the same on every worker, whatever the order of `init`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use gradmill_common::key::{Key, KeySpec, MAX_SLICES};
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::{Answer, KEYS_PER_MESSAGE, Placement, Wait};
use gradmill_common::protocol::data::KeyId;
use gradmill_common::{Result, invalid};

use crate::placement::Placer;

#[derive(Debug)]
pub(crate) struct Registry {
    num_workers: u32,
    ids: HashMap<Key, KeyId>,
    entries: Vec<Entry>,
    /// In the order of publishing.
    published: Vec<KeyId>,
    placer: Placer,
    /// By rank and ask.
    waiting: BTreeMap<(u32, u64), Registration>,
    /// Oldest first.
    withdrawals: Vec<Withdrawal>,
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
    spec: Arc<KeySpec>,
    servers: Vec<u32>,
    owner: u32,
    published: bool,
    /// The inits of other ranks that failed for a conflict with it, before it was published.
    conflicts: BTreeMap<u32, u64>,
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
    pub(crate) fn new(num_workers: u32, num_servers: u32) -> Self {
        let (ids, entries, published, waiting, withdrawals) = Default::default();
        let placer = Placer::new(num_servers);
        Self { num_workers, ids, entries, published, placer, waiting, withdrawals }
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(crate) fn bytes_by_server(&self) -> Vec<u64> {
        self.placer.bytes()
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
            if let Some(entry) = self.entries.get_mut(id as usize)
                && (entry.owner, entry.published, self.ids.get(&entry.spec.key))
                    == (rank, false, Some(&id))
            {
                entry.published = true;
                self.published.push(id);
            }
        }
    }

    /// The published keys after the first `from`, as many as surely fit a message.
    pub(crate) fn list(&self, from: u64) -> Vec<(Arc<KeySpec>, Placement)> {
        let (rest, mut slices) = (self.published.iter().skip(from as usize), 0);
        let listed = rest.take(KEYS_PER_MESSAGE).map_while(|&id| {
            let Entry { spec, servers, .. } = &self.entries[id as usize];
            slices += servers.len();
            (slices <= MAX_SLICES)
                .then(|| (spec.clone(), Placement { id, servers: servers.clone(), owned: false }))
        });
        listed.collect()
    }

    /// Frees the names of keys that `rank` owns and has not published. Their ids stay unused.
    pub(crate) fn withdraw(&mut self, rank: u32, ids: &[KeyId], reason: String) {
        let (mut keys, mut told) = (HashSet::new(), BTreeMap::new());
        for id in ids {
            if let Some(entry) = self.entries.get_mut(*id as usize)
                && (entry.owner, entry.published, self.ids.get(&entry.spec.key))
                    == (rank, false, Some(id))
            {
                self.ids.remove(&entry.spec.key);
                self.placer.release(&entry.spec, &std::mem::take(&mut entry.servers));
                keys.insert(entry.spec.key.clone());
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
            what: format!("the init of key {}", registration.specs[registration.checked].key),
            duration: now - registration.since,
        })
    }

    fn answer(
        &mut self,
        rank: u32,
        may_create: bool,
        registration: &mut Registration,
    ) -> Option<Answer> {
        while let Some(spec) = registration.specs.get(registration.checked) {
            if let Some(reason) = self.tell_withdrawal(rank, registration.call, &spec.key) {
                return Some(Answer::Withdrawn { spec: spec.clone(), reason });
            }
            match self.ids.get(&spec.key).map(|&id| &mut self.entries[id as usize]) {
                Some(entry) if entry.spec != *spec => {
                    entry.conflicts.extend((!entry.published).then_some((rank, registration.call)));
                    let (expected, got) = (entry.spec.clone(), spec.clone());
                    return Some(Answer::Conflict { owner: entry.owner, expected, got });
                }
                Some(entry) if entry.published || entry.owner == rank => {}
                None if may_create => {}
                _ => return None,
            }
            registration.checked += 1;
        }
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
        let id = *self.ids.entry(spec.key.clone()).or_insert_with(|| {
            let servers = self.placer.place(spec);
            self.entries.push(Entry {
                spec: spec.clone(),
                servers,
                owner: rank,
                published: false,
                conflicts: BTreeMap::new(),
            });
            self.entries.len() as KeyId - 1
        });
        let entry = &self.entries[id as usize];
        Placement { id, servers: entry.servers.clone(), owned: !entry.published }
    }
}
