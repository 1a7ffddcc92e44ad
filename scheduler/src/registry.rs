//! The keys of the job. A name means the same on every worker, whatever the order of `init`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use gradmill_common::key::{Key, KeySpec, MAX_SLICES};
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::{Answer, Placement, Wait};
use gradmill_common::protocol::data::KeyId;
use gradmill_common::{Result, invalid};

use crate::placement::Placer;

#[derive(Debug)]
pub(crate) struct Registry {
    num_workers: u32,
    ids: HashMap<Key, KeyId>,
    entries: Vec<Entry>,
    placer: Placer,
    /// By rank and ask.
    waiting: BTreeMap<(u32, u64), Registration>,
    /// For each name, oldest first.
    withdrawals: HashMap<Key, Vec<Withdrawal>>,
}

/// An init that failed on its owner. It must fail once on every other worker too, however late
/// that one comes, or the workers would part ways.
#[derive(Debug)]
struct Withdrawal {
    owner: u32,
    reason: Arc<str>,
    /// The ask of each rank that it has answered, and answers again if that is resent.
    told: BTreeMap<u32, u64>,
}

#[derive(Debug)]
struct Entry {
    spec: Arc<KeySpec>,
    servers: Vec<u32>,
    owner: u32,
    published: bool,
}

#[derive(Debug)]
struct Registration {
    specs: Vec<Arc<KeySpec>>,
    /// How many of them need no further look.
    checked: usize,
    since: Instant,
}

impl Registry {
    pub(crate) fn new(num_workers: u32, num_servers: u32) -> Self {
        let (ids, entries, waiting, withdrawals) = Default::default();
        Self { num_workers, ids, entries, placer: Placer::new(num_servers), waiting, withdrawals }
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
        specs: Vec<Arc<KeySpec>>,
    ) -> Result<()> {
        specs.iter().try_for_each(|spec| spec.check(self.num_workers))?;
        if specs.iter().map(|spec| spec.slices()).sum::<usize>() > MAX_SLICES {
            invalid!("one init declares at most 4 TiB");
        }
        self.waiting.entry((rank, ask)).or_insert(Registration { specs, checked: 0, since: now });
        Ok(())
    }

    pub(crate) fn publish(&mut self, rank: u32, ids: &[KeyId]) {
        for &id in ids {
            if let Some(entry) = self.entries.get_mut(id as usize) {
                entry.published |= entry.owner == rank;
            }
        }
    }

    /// Frees the names of keys that `rank` owns and has not published. Their ids stay unused.
    pub(crate) fn withdraw(&mut self, rank: u32, ids: &[KeyId], reason: &str) {
        let reason = Arc::<str>::from(reason);
        for id in ids {
            if let Some(entry) = self.entries.get_mut(*id as usize)
                && (entry.owner, entry.published, self.ids.get(&entry.spec.key))
                    == (rank, false, Some(id))
            {
                self.ids.remove(&entry.spec.key);
                self.placer.release(&entry.spec, &std::mem::take(&mut entry.servers));
                let withdrawal =
                    Withdrawal { owner: rank, reason: reason.clone(), told: BTreeMap::new() };
                self.withdrawals.entry(entry.spec.key.clone()).or_default().push(withdrawal);
            }
        }
    }

    /// Takes the registrations that can be answered, with rank and ask. `owner` makes new keys.
    pub(crate) fn settle(&mut self, owner: Option<u32>) -> Vec<(u32, u64, Answer)> {
        let mut answers = Vec::new();
        for ((rank, ask), mut registration) in std::mem::take(&mut self.waiting) {
            match self.answer(rank, ask, owner == Some(rank), &mut registration) {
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
        ask: u64,
        may_create: bool,
        registration: &mut Registration,
    ) -> Option<Answer> {
        while let Some(spec) = registration.specs.get(registration.checked) {
            if let Some(reason) = self.tell_withdrawal(rank, ask, &spec.key) {
                for other in &registration.specs {
                    self.tell_withdrawal(rank, ask, &other.key);
                }
                return Some(Answer::Withdrawn { spec: spec.clone(), reason: reason.to_string() });
            }
            match self.ids.get(&spec.key).map(|&id| &self.entries[id as usize]) {
                Some(entry) if entry.spec != *spec => {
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

    /// Uses up the oldest withdrawal of `key` that `rank` has not heard of, and gives its reason.
    fn tell_withdrawal(&mut self, rank: u32, ask: u64, key: &Key) -> Option<Arc<str>> {
        let mut others =
            self.withdrawals.get_mut(key)?.iter_mut().filter(|each| each.owner != rank);
        let news = others.find(|each| each.told.get(&rank).is_none_or(|&told| told == ask))?;
        news.told.insert(rank, ask);
        Some(news.reason.clone())
    }

    fn place(&mut self, rank: u32, spec: &Arc<KeySpec>) -> Placement {
        let id = *self.ids.entry(spec.key.clone()).or_insert_with(|| {
            let servers = self.placer.place(spec);
            self.entries.push(Entry { spec: spec.clone(), servers, owner: rank, published: false });
            self.entries.len() as KeyId - 1
        });
        let entry = &self.entries[id as usize];
        Placement { id, servers: entry.servers.clone(), owned: !entry.published }
    }
}
