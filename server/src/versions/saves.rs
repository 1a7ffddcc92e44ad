//! A shard's side of a save: when each of its stages may begin, and who is told of its end. The driver reads and
//! writes the files.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::KeySpec;
use gradmill_proto::data::{Peer, Reply};
use gradmill_proto::version::{Begin, Commit, INTERRUPTED, Note, VersionReply};

use crate::events::Action;
use crate::store::Store;

/// A piece of a note is acknowledged as it arrives, unless more than this many wait for the disk.
const MAX_UNWRITTEN_NOTES: usize = 64;

/// What the driver is to do for a draft. It takes a shard's tasks in order, but writes in the background.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum SaveTask {
    /// Make the plan, which is the result of [`Milestone::Begun`].
    Begin {
        name: String,
        is_delta: bool,
    },
    /// Reach [`Milestone::Captured`], and then [`Milestone::Written`].
    Write {
        plan: Bytes,
        buckets: Vec<SavedBucket>,
    },
    /// Reach [`Milestone::Noted`]. If that fails, so does the commit.
    Note {
        rank: u32,
        note: Note,
    },
    /// This and the next reach [`Milestone::Ended`].
    Commit {
        trouble: Option<String>,
    },
    /// Find out whether another server has committed it.
    Find {
        name: String,
    },
    Discard,
}

/// A bucket that goes into a checkpoint.
#[derive(Debug, Clone)]
pub struct SavedBucket {
    pub(crate) store: Arc<Store>,
    /// Those of its keys.
    pub(crate) specs: Vec<Arc<KeySpec>>,
}

/// A point that a draft reaches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Milestone {
    Begun,
    Captured,
    Written,
    /// One more piece of a note is on the disk.
    Noted,
    Ended,
}

/// Invariants:
/// - The commit begins at most once, and only when every writer's notes are in.
/// - Every worker that asks this primary for the commit gets the same answer.
#[derive(Debug)]
struct Save {
    draft: u64,
    /// `None` while the driver is on its way there.
    reached: BTreeMap<Milestone, Option<Result<Bytes, String>>>,
    /// On the committer: by rank, the pieces that have come from each writer which has more to send.
    incomplete: BTreeMap<u32, BTreeSet<u32>>,
    /// The writers that are still there to ask for the commit.
    writers: BTreeSet<u32>,
    unwritten_notes: usize,
    /// The first request for the commit.
    commit: Option<Commit>,
}

/// A request that is answered at a milestone.
#[derive(Debug, PartialEq)]
struct Waiter {
    draft: u64,
    milestone: Milestone,
    rank: u32,
    ticket: u64,
}

/// Who has sent a request, and about which draft.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asker {
    pub(crate) rank: u32,
    pub(crate) ticket: u64,
    pub(crate) draft: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Saves {
    latest: Option<Save>,
    waiters: Vec<Waiter>,
    /// By rank, the ticket of its latest request that has started a draft.
    started_by: BTreeMap<u32, u64>,
}

impl Save {
    fn new(draft: u64) -> Self {
        Self {
            draft,
            reached: BTreeMap::new(),
            incomplete: BTreeMap::new(),
            writers: BTreeSet::new(),
            unwritten_notes: 0,
            commit: None,
        }
    }

    /// Whether this is the committer, and the draft may still be committed.
    fn is_open(&self) -> bool {
        self.reached.contains_key(&Milestone::Begun)
            && !self.reached.contains_key(&Milestone::Ended)
    }
}

impl Saves {
    /// Whether a handover would spoil a save.
    pub(crate) fn is_busy(&self) -> bool {
        self.latest.as_ref().is_some_and(|save| {
            save.reached.values().any(Option::is_none)
                || (save.is_open() && !save.writers.is_empty())
        })
    }

    pub(crate) fn begin(&mut self, asker: Asker, begin: Begin, actions: &mut Vec<Action>) {
        let Begin { name, is_delta, writers } = begin;
        let Some(save) = self.start(asker, actions) else { return };
        if let Entry::Vacant(begun) = save.reached.entry(Milestone::Begun) {
            begun.insert(None);
            save.incomplete = writers.iter().map(|&rank| (rank, BTreeSet::new())).collect();
            save.writers = writers.into_iter().collect();
            actions.push(Action::Save(asker.draft, SaveTask::Begin { name, is_delta }));
        }
        self.answer_at(Milestone::Begun, asker, actions);
    }

    pub(crate) fn capture(
        &mut self,
        asker: Asker,
        task: impl FnOnce() -> SaveTask,
        actions: &mut Vec<Action>,
    ) {
        let Some(save) = self.start(asker, actions) else { return };
        if !save.reached.contains_key(&Milestone::Captured) {
            save.reached.extend([(Milestone::Captured, None), (Milestone::Written, None)]);
            actions.push(Action::Save(asker.draft, task()));
        }
        self.answer_at(Milestone::Captured, asker, actions);
    }

    pub(crate) fn note(&mut self, asker: Asker, note: Note, actions: &mut Vec<Action>) {
        let Asker { rank, ticket, draft } = asker;
        let is_committer = |save: &&mut Save| save.reached.contains_key(&Milestone::Begun);
        let Some(save) = self.find(draft).filter(is_committer) else {
            return actions.push(reply(rank, ticket, &Err(INTERRUPTED.into())));
        };
        if let Some(pieces) = save.incomplete.get_mut(&rank)
            && pieces.insert(note.index)
        {
            if pieces.len() >= note.total as usize {
                save.incomplete.remove(&rank);
            }
            save.unwritten_notes += 1;
            actions.push(Action::Save(draft, SaveTask::Note { rank, note }));
        }
        match save.unwritten_notes > MAX_UNWRITTEN_NOTES {
            true => self.wait(Milestone::Noted, asker),
            false => actions.push(reply(rank, ticket, &Ok(Bytes::new()))),
        }
        self.commit_if_due(actions);
    }

    pub(crate) fn commit(&mut self, asker: Asker, commit: Commit, actions: &mut Vec<Action>) {
        match self.find(asker.draft).filter(|save| save.reached.contains_key(&Milestone::Begun)) {
            Some(save) if save.is_open() => {
                save.commit.get_or_insert(commit);
                self.wait(Milestone::Ended, asker);
                self.commit_if_due(actions);
            }
            Some(_) => self.answer_at(Milestone::Ended, asker, actions),
            None => {
                self.wait(Milestone::Ended, asker);
                actions.push(Action::Save(asker.draft, SaveTask::Find { name: commit.name }));
            }
        }
    }

    pub(crate) fn abandon(&mut self, asker: Asker, actions: &mut Vec<Action>) {
        if self.find(asker.draft).is_some() {
            self.give_up(actions);
        }
        actions.push(reply(asker.rank, asker.ticket, &Ok(Bytes::new())));
    }

    /// Answers now if the draft has reached the milestone or never will, and otherwise once it has.
    pub(crate) fn answer_at(
        &mut self,
        milestone: Milestone,
        asker: Asker,
        actions: &mut Vec<Action>,
    ) {
        let Asker { rank, ticket, draft } = asker;
        match self.find(draft).and_then(|save| save.reached.get(&milestone)) {
            Some(None) => self.wait(milestone, asker),
            Some(Some(result)) => actions.push(reply(rank, ticket, result)),
            None => actions.push(reply(rank, ticket, &Err(INTERRUPTED.into()))),
        }
    }

    /// Takes the driver's news.
    pub(crate) fn reach(
        &mut self,
        draft: u64,
        milestone: Milestone,
        result: Result<Bytes, String>,
        actions: &mut Vec<Action>,
    ) {
        if let Some(save) = self.find(draft) {
            if milestone == Milestone::Noted {
                save.unwritten_notes -= 1;
                if save.unwritten_notes > MAX_UNWRITTEN_NOTES {
                    return;
                }
            } else if let Some(pending @ None) = save.reached.get_mut(&milestone) {
                *pending = Some(result.clone());
            }
        }
        let is_due = |each: &mut Waiter| (each.draft, each.milestone) == (draft, milestone);
        let due = self.waiters.extract_if(.., is_due);
        actions.extend(due.map(|Waiter { rank, ticket, .. }| reply(rank, ticket, &result)));
    }

    /// Forgets a process that has lost its rank. The draft is lost with it if it had more notes to send.
    pub(crate) fn vacate(&mut self, rank: u32, actions: &mut Vec<Action>) {
        self.waiters.retain(|waiter| waiter.rank != rank);
        self.started_by.remove(&rank);
        if let Some(save) = &mut self.latest {
            save.writers.remove(&rank);
            if save.incomplete.contains_key(&rank) {
                self.give_up(actions);
            }
        }
    }

    fn find(&mut self, draft: u64) -> Option<&mut Save> {
        self.latest.as_mut().filter(|save| save.draft == draft)
    }

    /// Makes the asker's draft the latest, unless the request is a late copy of an old one.
    fn start(&mut self, asker: Asker, actions: &mut Vec<Action>) -> Option<&mut Save> {
        let latest = self.started_by.entry(asker.rank).or_default();
        if asker.ticket < *latest {
            return None;
        }
        *latest = asker.ticket;
        if self.find(asker.draft).is_none() {
            self.give_up(actions);
            // The driver stops writing the old draft, and will tell of it no more.
            let old = self.waiters.extract_if(.., |waiter| waiter.milestone != Milestone::Ended);
            actions.extend(old.map(|old| reply(old.rank, old.ticket, &Err(INTERRUPTED.into()))));
            self.latest = Some(Save::new(asker.draft));
        }
        self.latest.as_mut()
    }

    fn wait(&mut self, milestone: Milestone, Asker { rank, ticket, draft }: Asker) {
        let waiter = Waiter { draft, milestone, rank, ticket };
        if !self.waiters.contains(&waiter) {
            self.waiters.push(waiter);
        }
    }

    fn commit_if_due(&mut self, actions: &mut Vec<Action>) {
        if let Some(save) = self.latest.as_mut().filter(|save| save.is_open())
            && let Some(commit) = save.commit.take_if(|_| save.incomplete.is_empty())
        {
            save.reached.insert(Milestone::Ended, None);
            actions.push(Action::Save(save.draft, SaveTask::Commit { trouble: commit.trouble }));
        }
    }

    /// Ends the latest draft with no commit, unless that has begun.
    fn give_up(&mut self, actions: &mut Vec<Action>) {
        if let Some(save) = self.latest.as_mut().filter(|save| save.is_open()) {
            let draft = save.draft;
            save.reached.insert(Milestone::Ended, None);
            save.incomplete.clear();
            actions.push(Action::Save(draft, SaveTask::Discard));
            self.reach(draft, Milestone::Ended, Err(INTERRUPTED.into()), actions);
        }
    }
}

fn reply(rank: u32, ticket: u64, result: &Result<Bytes, String>) -> Action {
    let (plan, error) = (result.clone().unwrap_or_default(), result.clone().err());
    let reply = VersionReply { ticket, error, plan, cut: None };
    Action::Reply(Peer::Worker(rank), Reply::Version(Box::new(reply)))
}
