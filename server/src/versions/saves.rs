//! A shard's side of a save: when each stage may begin, and which workers are told when it ends.
//! The driver reads and writes the files.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use gradmill_proto::data::{Peer, Reply};
use gradmill_proto::version::{Begin, Commit, INTERRUPTED, Note, VersionReply};

use crate::events::Action;
use crate::save_task::{Milestone, SaveTask};

/// A piece of a note is acknowledged on arrival, unless more than this many pieces are waiting to
/// be written.
const MAX_UNWRITTEN_NOTES: usize = 64;

/// The state of one draft at one shard.
///
/// Invariants:
/// - The commit begins at most once, and only when every writer's notes have arrived.
/// - Every worker that asks this primary for the commit gets the same answer.
#[derive(Debug)]
struct Save {
    draft: u64,
    /// The result of each milestone that the driver has been asked for, or `None` while it is still
    /// working on it.
    reached: BTreeMap<Milestone, Option<Result<Bytes, String>>>,
    /// On the committer: the writers that have more pieces of notes to send, by rank, each with the
    /// pieces that have arrived.
    incomplete: BTreeMap<u32, BTreeSet<u32>>,
    /// The writers that are still there to ask for the commit.
    writers: BTreeSet<u32>,
    /// How many pieces of notes the driver has yet to write.
    unwritten_notes: usize,
    /// The first request for the commit, until the commit begins.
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

/// Identifies a worker's request, and the draft that it is about.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Requester {
    pub(crate) rank: u32,
    pub(crate) ticket: u64,
    pub(crate) draft: u64,
}

/// A shard's latest draft, and the requests that wait for milestones.
#[derive(Debug, Default)]
pub(crate) struct Saves {
    latest: Option<Save>,
    waiters: Vec<Waiter>,
    /// By rank, the ticket of the worker's latest request to begin or capture a draft.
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
    /// Whether a save is under way that a handover would make fail.
    pub(crate) fn is_busy(&self) -> bool {
        self.latest.as_ref().is_some_and(|save| {
            save.reached.values().any(Option::is_none)
                || (save.is_open() && !save.writers.is_empty())
        })
    }

    pub(crate) fn begin(&mut self, requester: Requester, begin: Begin, actions: &mut Vec<Action>) {
        let Begin { name, is_delta, writers } = begin;
        let Some(save) = self.start(requester, actions) else { return };
        if let Entry::Vacant(begun) = save.reached.entry(Milestone::Begun) {
            begun.insert(None);
            save.incomplete = writers.iter().map(|&rank| (rank, BTreeSet::new())).collect();
            save.writers = writers.into_iter().collect();
            actions.push(Action::Save(requester.draft, SaveTask::Begin { name, is_delta }));
        }
        self.answer_at(Milestone::Begun, requester, actions);
    }

    pub(crate) fn capture(
        &mut self,
        requester: Requester,
        task: impl FnOnce() -> SaveTask,
        actions: &mut Vec<Action>,
    ) {
        let Some(save) = self.start(requester, actions) else { return };
        if !save.reached.contains_key(&Milestone::Captured) {
            save.reached.extend([(Milestone::Captured, None), (Milestone::Written, None)]);
            actions.push(Action::Save(requester.draft, task()));
        }
        self.answer_at(Milestone::Captured, requester, actions);
    }

    pub(crate) fn note(&mut self, requester: Requester, note: Note, actions: &mut Vec<Action>) {
        let Requester { rank, ticket, draft } = requester;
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
        if save.unwritten_notes > MAX_UNWRITTEN_NOTES {
            self.wait(Milestone::Noted, requester)
        } else {
            actions.push(reply(rank, ticket, &Ok(Bytes::new())))
        }
        self.commit_if_due(actions);
    }

    pub(crate) fn commit(
        &mut self,
        requester: Requester,
        commit: Commit,
        actions: &mut Vec<Action>,
    ) {
        match self.find(requester.draft).filter(|save| save.reached.contains_key(&Milestone::Begun))
        {
            Some(save) if save.is_open() => {
                save.commit.get_or_insert(commit);
                self.wait(Milestone::Ended, requester);
                self.commit_if_due(actions);
            }
            Some(_) => self.answer_at(Milestone::Ended, requester, actions),
            None => {
                self.wait(Milestone::Ended, requester);
                actions.push(Action::Save(requester.draft, SaveTask::Find { name: commit.name }));
            }
        }
    }

    pub(crate) fn abandon(&mut self, requester: Requester, actions: &mut Vec<Action>) {
        if self.find(requester.draft).is_some() {
            self.discard_latest(actions);
        }
        actions.push(reply(requester.rank, requester.ticket, &Ok(Bytes::new())));
    }

    /// Answers now if the draft has reached the milestone or never will, and otherwise once it has.
    pub(crate) fn answer_at(
        &mut self,
        milestone: Milestone,
        requester: Requester,
        actions: &mut Vec<Action>,
    ) {
        let Requester { rank, ticket, draft } = requester;
        match self.find(draft).and_then(|save| save.reached.get(&milestone)) {
            Some(None) => self.wait(milestone, requester),
            Some(Some(result)) => actions.push(reply(rank, ticket, result)),
            None => actions.push(reply(rank, ticket, &Err(INTERRUPTED.into()))),
        }
    }

    /// Records that the driver has reached a milestone, and answers the requests that waited for
    /// it.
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

    /// Forgets a process that has lost its rank. If it had more notes to send, the draft is
    /// discarded.
    pub(crate) fn vacate(&mut self, rank: u32, actions: &mut Vec<Action>) {
        self.waiters.retain(|waiter| waiter.rank != rank);
        self.started_by.remove(&rank);
        if let Some(save) = &mut self.latest {
            save.writers.remove(&rank);
            if save.incomplete.contains_key(&rank) {
                self.discard_latest(actions);
            }
        }
    }

    fn find(&mut self, draft: u64) -> Option<&mut Save> {
        self.latest.as_mut().filter(|save| save.draft == draft)
    }

    /// Makes the requested draft the latest and returns it, unless the request is a delayed copy of
    /// an old one.
    fn start(&mut self, requester: Requester, actions: &mut Vec<Action>) -> Option<&mut Save> {
        let latest = self.started_by.entry(requester.rank).or_default();
        if requester.ticket < *latest {
            return None;
        }
        *latest = requester.ticket;
        if self.find(requester.draft).is_none() {
            self.discard_latest(actions);
            // The driver stops writing the old draft, so these milestones will never be reported.
            let old = self.waiters.extract_if(.., |waiter| waiter.milestone != Milestone::Ended);
            actions.extend(old.map(|old| reply(old.rank, old.ticket, &Err(INTERRUPTED.into()))));
            self.latest = Some(Save::new(requester.draft));
        }
        self.latest.as_mut()
    }

    fn wait(&mut self, milestone: Milestone, Requester { rank, ticket, draft }: Requester) {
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
            actions.push(Action::Save(save.draft, SaveTask::Commit { failure: commit.failure }));
        }
    }

    /// Discards the latest draft, unless its commit has begun.
    fn discard_latest(&mut self, actions: &mut Vec<Action>) {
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
    let plan = result.clone().unwrap_or_default();
    let error = result.clone().err();
    let reply = VersionReply { ticket, error, plan, cut: None };
    Action::Reply(Peer::Worker(rank), Reply::Version(Box::new(reply)))
}
