//! The stages of calls on versions: a reader's holds, and a worker's part in a save.
//! `version.proto` has the protocol.
//!
//! A reader's pull that needs several requests takes a temporary hold, so that all of its values
//! come from one version.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Break, Continue};

use gradmill_common::{Error, Result};
use gradmill_proto::data::{KeyId, When};
use gradmill_proto::version::{
    COMMITTER, Commit, Cut, Empty, Hold, INTERRUPTED, RequestKind, VersionReply,
};

use super::stages::Kind;
use super::{Client, NO_CALL};
use crate::client::{Action, Arrival, Call, CallId, RowWork, VersionCall, VersionOutput};

/// How often a read is tried. It starts again whenever a shard has lost its hold.
const MAX_TRIES: u32 = 100;

/// A hold for more keys than this does not list them, and covers all keys.
const MAX_LISTED_KEYS: usize = 4096;

/// The result of a call that is over, or how many things its next stage waits for.
type Advance = ControlFlow<Result<VersionOutput>, usize>;

/// A call on versions that is under way.
#[derive(Debug)]
pub(super) struct OpenVersionCall {
    stage: Stage,
    /// The replies that the current stage has had so far.
    replies: Vec<VersionReply>,
}

/// What an [`OpenVersionCall`] waits for.
#[derive(Debug)]
enum Stage {
    /// The shards are taking the hold, and each reports how far it has come.
    Holding(Reading),
    /// The shards are catching up with the chosen cut.
    Settling(Reading),
    /// The pull is reading from the hold.
    Pulling(Reading),
    /// The call ends once the replies are in.
    Last,
    /// The shards are writing the draft with this id, which is to be committed under this name.
    Writing(u64, String),
}

/// A reader's attempt to hold one version, and possibly to pull from it.
#[derive(Debug)]
struct Reading {
    hold: u64,
    shards: BTreeSet<u32>,
    /// The keys to hold. If empty, all keys are held.
    keys: Vec<KeyId>,
    /// The pull that the hold is for. Without one, the caller keeps the hold.
    pull: Option<Call>,
    tries: u32,
    /// The values so far. They are delivered only once all have come, as a try that fails may
    /// already have brought some from another version.
    arrivals: Vec<Arrival>,
}

impl Client {
    /// Sets the number from which a reader counts the ids of its holds. No other reader of the job
    /// may have a number near it.
    pub fn with_holds_from(self, last_hold: u64) -> Self {
        Self { last_hold, ..self }
    }

    /// Starts a call on versions. Returns its kind, and how many things it must wait for.
    pub(super) fn begin_version_call(&mut self, id: CallId, call: VersionCall) -> (Kind, usize) {
        let all = 0..self.num_shards;
        let actions = &mut self.actions;
        let mut ask =
            |shards, about, kind| self.version_requests.ask(id, shards, about, kind, actions);
        let (kind, awaited, stage) = match call {
            VersionCall::Hold => return (Kind::Snapshot, self.begin_reading(id, Vec::new(), None)),
            VersionCall::Release(hold) => {
                (Kind::Snapshot, ask(all, hold, RequestKind::Release(Empty {})), Stage::Last)
            }
            VersionCall::Peek => {
                (Kind::Snapshot, ask(all, 0, RequestKind::Peek(Empty {})), Stage::Last)
            }
            VersionCall::Tell { shards, draft, kind } => {
                (Kind::Checkpoint, ask(shards, draft, kind), Stage::Last)
            }
            VersionCall::Notes { draft, notes } => {
                let send = |note| ask(COMMITTER..COMMITTER + 1, draft, RequestKind::Note(note));
                (Kind::Save, notes.into_iter().map(send).sum(), Stage::Last)
            }
            VersionCall::Commit { draft, name } => {
                let awaited = ask(all, draft, RequestKind::AwaitWritten(Empty {}));
                (Kind::Save, awaited, Stage::Writing(draft, name))
            }
        };
        self.version_calls.insert(id, OpenVersionCall { stage, replies: Vec::new() });
        (kind, awaited)
    }

    /// Returns the keys of a reader's pull if it could span two versions without a hold, which
    /// takes several requests and a key with rounds.
    pub(super) fn keys_to_hold(&self, call: &Call) -> Option<Vec<KeyId>> {
        let mut keys = Vec::new();
        let mut requests = 0;
        match call {
            Call::Exchange(items) => {
                keys.extend(items.iter().flat_map(|item| item.key..item.key + item.keys));
                requests = keys.iter().map(|&key| self.lanes.shards_of(key).count()).sum();
            }
            Call::Rows(items) => {
                for item in items {
                    let RowWork::Plain(_, pieces) = &item.work else { return None };
                    keys.push(item.key);
                    requests += pieces.len();
                }
            }
            _ => {}
        }
        let has_rounds =
            |&key: &KeyId| self.lanes.spec(key).is_some_and(|spec| spec.mode.has_rounds());
        (requests > 1 && keys.iter().any(has_rounds)).then_some(keys)
    }

    /// Starts a hold on `keys`, or on all keys if that is empty. Returns how many replies to wait
    /// for.
    pub(super) fn begin_reading(
        &mut self,
        id: CallId,
        mut keys: Vec<KeyId>,
        pull: Option<Call>,
    ) -> usize {
        if keys.len() > MAX_LISTED_KEYS {
            keys.clear();
        }
        let shards = if keys.is_empty() {
            (0..self.num_shards).collect()
        } else {
            keys.iter().flat_map(|&key| self.lanes.shards_of(key)).collect()
        };
        self.hold(id, Reading { hold: 0, shards, keys, pull, tries: 0, arrivals: Vec::new() })
    }

    pub(super) fn version_reply(&mut self, reply: VersionReply) {
        let Some(call) = self.version_requests.answered(reply.ticket, &mut self.actions) else {
            return;
        };
        if let Some(open) = self.version_calls.get_mut(&call) {
            open.replies.push(reply);
            self.settle(call, None);
        }
    }

    /// Moves the deliveries for pulls under a temporary hold out of `self.actions[first..]` and
    /// into their `Reading`.
    pub(super) fn keep_arrivals(&mut self, first: usize) {
        if self.version_calls.is_empty() {
            return;
        }
        for action in self.actions.split_off(first) {
            match action {
                Action::Deliver(call, arrival)
                    if let Some(OpenVersionCall { stage: Stage::Pulling(reading), .. }) =
                        self.version_calls.get_mut(&call) =>
                {
                    reading.arrivals.push(arrival)
                }
                other => self.actions.push(other),
            }
        }
    }

    /// Starts the call's next stage, once all that the current one waits for has come. `error` is
    /// the current stage's error, if any.
    pub(super) fn advance_flow(&mut self, id: CallId, error: Option<Error>) -> Advance {
        let Some(OpenVersionCall { stage, replies }) = self.version_calls.remove(&id) else {
            return Break(error.map_or(Ok(VersionOutput::default()), Err));
        };
        let failure = replies.iter().find_map(|reply| reply.error.clone());
        let cuts = || replies.iter().filter_map(|reply| reply.cut.as_ref());
        let mut cut = Cut::default();
        for reported in cuts() {
            cut.merge(reported);
        }
        match (stage, failure) {
            (Stage::Holding(reading) | Stage::Settling(reading), Some(reason)) => {
                self.try_again(id, reading, Error::SnapshotGone { reason })
            }
            // Settling can be left out only for a temporary hold on which all shards are already at
            // the same cut.
            (Stage::Holding(reading), None)
                if reading.pull.is_none() || !cuts().all(|reported| reported.has_reached(&cut)) =>
            {
                let shards = reading.shards.clone();
                let settle = RequestKind::Settle(cut);
                let awaited =
                    self.version_requests.ask(id, shards, reading.hold, settle, &mut self.actions);
                self.enter(id, Stage::Settling(reading));
                Continue(awaited)
            }
            (Stage::Holding(reading) | Stage::Settling(reading), None) => {
                let Some(pull) = reading.pull.clone() else {
                    let hold = reading.hold;
                    let step = cut.step();
                    return Break(Ok(VersionOutput { hold, step, ..VersionOutput::default() }));
                };
                let awaited = self.queue(id, pull, When::Held(reading.hold));
                self.enter(id, Stage::Pulling(reading));
                Continue(awaited)
            }
            (Stage::Pulling(reading), _) => match error {
                Some(gone @ Error::SnapshotGone { .. }) => self.try_again(id, reading, gone),
                error => {
                    self.release(&reading);
                    self.actions.extend(
                        reading.arrivals.into_iter().map(|arrival| Action::Deliver(id, arrival)),
                    );
                    Break(error.map_or(Ok(VersionOutput::default()), Err))
                }
            },
            // Ask for the commit even after an error. A shard that does not know the draft may have
            // written its files before it moved, and the committer finds that out.
            (Stage::Writing(draft, name), _) => {
                let errors = replies.into_iter().filter_map(|reply| reply.error);
                // Prefer any other error to `INTERRUPTED`, which says least.
                let failure = errors.min_by_key(|error| error == INTERRUPTED);
                let commit = RequestKind::Commit(Commit { name, failure });
                self.enter(id, Stage::Last);
                Continue(self.version_requests.ask(
                    id,
                    [COMMITTER],
                    draft,
                    commit,
                    &mut self.actions,
                ))
            }
            (Stage::Last, Some(reason)) => Break(Err(Error::Checkpoint(reason))),
            (Stage::Last, None) => {
                let plan = replies.into_iter().next().map(|reply| reply.plan).unwrap_or_default();
                Break(Ok(VersionOutput { hold: 0, step: cut.step(), plan }))
            }
        }
    }

    /// Asks the shards for a hold under a new id. Returns how many replies to wait for.
    fn hold(&mut self, id: CallId, mut reading: Reading) -> usize {
        self.last_hold = self.last_hold.wrapping_add(1);
        reading.hold = self.last_hold;
        reading.tries += 1;
        let shards = reading.shards.clone();
        let hold = Hold { keys: reading.keys.clone() };
        let awaited = self.version_requests.ask(
            id,
            shards,
            reading.hold,
            RequestKind::Hold(hold),
            &mut self.actions,
        );
        self.enter(id, Stage::Holding(reading));
        awaited
    }

    /// Releases the hold and asks for a new one or, after `MAX_TRIES`, fails with `error`.
    fn try_again(&mut self, id: CallId, mut reading: Reading, error: Error) -> Advance {
        self.release(&reading);
        reading.arrivals.clear();
        if reading.tries < MAX_TRIES { Continue(self.hold(id, reading)) } else { Break(Err(error)) }
    }

    fn release(&mut self, Reading { hold, shards, .. }: &Reading) {
        let release = RequestKind::Release(Empty {});
        self.version_requests.ask(
            NO_CALL,
            shards.iter().copied(),
            *hold,
            release,
            &mut self.actions,
        );
    }

    fn enter(&mut self, id: CallId, stage: Stage) {
        self.version_calls.insert(id, OpenVersionCall { stage, replies: Vec::new() });
    }
}
