//! `save` and `load`. The lowest rank gives the orders, and after each stage the workers tell each
//! other how it went, so that all go on or all fail.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::order::{COMMITTER, Found, Order, Staged, garbled};
use gradmill_checkpoint::{Id, Name, NoteKind, damaged};
use gradmill_common::key::Key;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result, invalid};
use gradmill_net::runtime;
use gradmill_proto::data::{MAX_COMMAND_BYTES, Recipient};

use super::{Keys, Worker};
use crate::CallName;
use crate::client::Call;

const MAX_NOTE_BYTES: usize = 16 << 30;

/// What a worker gets from a checkpoint.
#[doc(hidden)]
#[derive(Debug)]
pub struct Loaded {
    /// The next round of each key that is loaded.
    rounds: BTreeMap<Key, u64>,
    /// The user's own bytes.
    pub extra: Vec<u8>,
    /// Says which optimizers start afresh, if any do. The caller must pass it on to the user.
    pub warning: Option<String>,
}

/// What workers keep in a checkpoint, besides what the servers have.
#[doc(hidden)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Notes<'a> {
    /// The user's.
    pub extra: &'a [u8],
    /// A framework's. That of the lowest rank is kept, and every worker gets it back.
    pub attachment: &'a [u8],
}

/// Is given the checkpoint's attachment, if it has one, before anything changes. An error refuses
/// the load on all workers.
type OnAttachment<'a> = Option<&'a dyn Fn(&[u8]) -> Result<()>>;

impl Worker {
    /// Has the servers write the weights, optimizer state and rows of all keys, under a name in their
    /// `GRADMILL_CHECKPOINT_DIR`. It replaces a checkpoint of that name once it is whole. `extra` is
    /// this worker's own, such as its epoch.
    ///
    /// Every worker that has not left calls this, after the same number of pushes of each key that
    /// has rounds. It waits for the others and for those pushes, and fails on all workers or on none.
    pub fn save(&self, name: &str, extra: &[u8]) -> Result<()> {
        self.save_with(name, Notes { extra, attachment: &[] })
    }

    /// Gives all keys what they held at a `save`, on any number of servers, and returns this rank's
    /// `extra` or, if it had none, the lowest rank's. `"latest"` names the last that this job has
    /// saved or, before its first `save`, the last that was saved in the folder. It logs a warning
    /// if the checkpoint has no state for a key's optimizer, which then starts afresh.
    ///
    /// Every worker calls this, as for [`save`](Self::save), after creating the same keys as the
    /// checkpoint has. If it is refused, nothing has changed.
    pub fn load(&self, name: &str) -> Result<Vec<u8>> {
        self.load_and_warn(name, None)
    }

    /// As [`load`](Self::load), for these keys alone. Job and checkpoint may both have others.
    pub fn load_keys(&self, name: &str, keys: impl Keys) -> Result<Vec<u8>> {
        self.load_and_warn(name, Some(keys.into_keys()))
    }

    #[doc(hidden)]
    pub fn load_and_warn(&self, name: &str, keys: Option<Vec<Key>>) -> Result<Vec<u8>> {
        let Loaded { extra, warning, .. } = self.load_with(name, keys, None)?;
        if let Some(warning) = warning {
            tracing::dispatcher::with_default(&self.driver.log, || tracing::warn!("{warning}"));
        }
        Ok(extra)
    }

    /// As `save`, with a framework's attachment.
    #[doc(hidden)]
    pub fn save_with(&self, name: &str, notes: Notes<'_>) -> Result<()> {
        let _name = CallName::set("save");
        let checked = Name::try_from(name.to_owned()).and_then(|name| {
            if name.is_latest() {
                invalid!(
                    "\"latest\" always stands for the last checkpoint; save under another name"
                );
            }
            if notes.extra.len().max(notes.attachment.len()) > MAX_NOTE_BYTES {
                invalid!("a worker keeps at most {MAX_NOTE_BYTES} bytes in a checkpoint");
            }
            Ok(name)
        });
        self.check_is_member()?;
        let catalog = self.catalog.lock();
        let (is_excused, is_past_setup) = (catalog.is_excused(), catalog.is_past_setup());
        drop(catalog);
        match (is_excused, is_past_setup) {
            (false, _) => self.despite_losses(|| self.try_save(checked.clone(), notes, false)),
            (true, true) => self.ensure_saved(checked?, notes),
            (true, false) => checked.map(drop),
        }
    }

    /// As `load` or `load_keys`, for a framework that has saved an attachment.
    #[doc(hidden)]
    pub fn load_with(
        &self,
        name: &str,
        keys: Option<Vec<Key>>,
        on_attachment: OnAttachment<'_>,
    ) -> Result<Loaded> {
        let _name = CallName::set("load");
        self.check_is_member()?;
        let name = Name::try_from(name.to_owned());
        if self.catalog.lock().is_past_setup() {
            invalid!(
                "load must come before resume_round when GRADMILL_ON_WORKER_LOSS is wait or continue, as a \
                 new worker could miss it"
            );
        }
        let is_excused = self.catalog.lock().is_excused();
        let touched_servers = Cell::new(false);
        let loaded = match is_excused {
            true => self.consult(name?, keys.as_deref(), on_attachment),
            false => self.despite_losses(|| {
                self.try_load(name.clone(), &keys, on_attachment, &touched_servers)
            }),
        };
        if let (Err(error @ (Error::Checkpoint(_) | Error::NoCheckpoint(_))), true) =
            (&loaded, touched_servers.get())
        {
            self.blame(
                NodeId::server(COMMITTER),
                format!("a checkpoint was loaded only in part: {error}"),
            );
        }
        loaded.inspect(|loaded| self.catalog.lock().resume(&loaded.rounds))
    }

    /// For a newcomer at a `save` that goes by without it. The other workers may all be newcomers too,
    /// so unless it finds the checkpoint, it makes one alone. Their own takes precedence.
    fn ensure_saved(&self, name: Name, notes: Notes<'_>) -> Result<()> {
        const ATTEMPTS: u32 = 3;
        let mut failures = 0;
        loop {
            if self
                .consult(name.clone(), None, None)
                .is_ok_and(|loaded| self.catalog.lock().is_at(&loaded.rounds))
            {
                return Ok(());
            }
            match self.try_save(Ok(name.clone()), notes, true) {
                Err(Error::NoCheckpoint(_)) => std::thread::sleep(runtime::TICK),
                Err(Error::Checkpoint(_)) if failures + 1 < ATTEMPTS => failures += 1,
                saved => return saved,
            }
        }
    }

    /// If it `yields` to another save that is under way, it fails with `NoCheckpoint`.
    fn try_save(&self, name: Result<Name>, notes: Notes<'_>, yields: bool) -> Result<()> {
        let (name, leads) = self.come_to_rest("save", name, &None)?;
        let draft = self.share(rand::random())?.into_values().next().unwrap_or_default();
        let draft = Id(draft as u64);
        let begin = || {
            let claim = Order::Claim {
                name: name.clone(),
                draft,
                epoch: self.driver.health.epoch(),
                yields,
            };
            let reply = self.order(committer(), &claim, &[])?.concat();
            let Some(author) = serde_json::from_slice(&reply).map_err(garbled)? else {
                return Err(Error::NoCheckpoint(format!("another worker is saving {name}")));
            };
            self.order(self.all_shards(), &Order::Begin { name, author, draft }, &[]).map(drop)
        };
        let written = self
            .together(if leads { begin() } else { Ok(()) })
            .and_then(|()| self.write_notes(draft, notes, leads))
            .and_then(|()| self.if_leading(leads, self.all_shards(), Order::Write { draft }));
        let saved = self
            .together(written)
            .and_then(|()| self.if_leading(leads, committer(), Order::Commit { draft }));
        if saved.is_err() {
            let _only_untidy = self.if_leading(leads, committer(), Order::Discard { draft });
        }
        self.together(saved)
    }

    fn try_load(
        &self,
        name: Result<Name>,
        keys: &Option<Vec<Key>>,
        on_attachment: OnAttachment<'_>,
        touched_servers: &Cell<bool>,
    ) -> Result<Loaded> {
        let id = |key| self.catalog.lock().entry(key).map(|entry| entry.id);
        let ids: Result<_> = keys.as_ref().map(|keys| keys.iter().map(id).collect()).transpose();
        let (name, leads) = self.come_to_rest("load", ids.clone().and(name), keys)?;

        let staged = match leads {
            true => self.find(self.all_shards(), Order::Stage { name, keys: ids? }),
            false => Ok(Vec::new()),
        };
        let read = self.together(staged).and_then(|found| {
            let loaded = self.read_notes(keys.as_deref(), on_attachment, true)?;
            let states = found.into_iter().flat_map(|found| found.states);
            let warning = self.catalog.lock().warning_of_fresh_state(states, &loaded.rounds);
            Ok(Loaded { warning, ..loaded })
        });
        let loaded = self.together(read).inspect_err(|_| {
            let _only_untidy = self.if_leading(leads, self.all_shards(), Order::Unstage);
        })?;
        let warning =
            Some(self.share_text(loaded.warning.as_deref())?).filter(|text| !text.is_empty());
        touched_servers.set(true);
        self.together(self.if_leading(leads, self.all_shards(), Order::Install))?;
        Ok(Loaded { warning, ..loaded })
    }

    /// What `load` is for a worker that has taken another's place: the job has its weights already.
    fn consult(
        &self,
        name: Name,
        keys: Option<&[Key]>,
        on_attachment: OnAttachment<'_>,
    ) -> Result<Loaded> {
        let epoch = self.driver.health.epoch();
        let found = self.find(committer(), Order::Consult { name: name.clone() });
        match found.and_then(|_| self.read_notes(keys, on_attachment, false)) {
            Err(Error::Checkpoint(_)) if self.driver.health.epoch() != epoch => {
                self.consult(name, keys, on_attachment)
            }
            read => read,
        }
    }

    /// Waits until all workers have made the same call, and no push is under way. Also returns
    /// whether this worker gives the orders.
    fn come_to_rest(
        &self,
        verb: &str,
        name: Result<Name>,
        keys: &Option<Vec<Key>>,
    ) -> Result<(Name, bool)> {
        let is_whole = self.catalog.lock().check_no_open_group();
        let name = self.together(is_whole.and(name))?;

        let calls = self.share(digest((verb, name.to_string(), keys)))?;
        if let Some(other) = dissenter(&calls, self.rank()) {
            invalid!("this worker calls {verb} of {name}, but worker {other} makes another call");
        }
        // A drain would wait for ever for a round that some workers have not pushed.
        let pushes = self.catalog.lock().pushes_in_rounds();
        let known = self.share(digest(Vec::from_iter(pushes.keys())))?;
        if let Some(other) = dissenter(&known, self.rank()) {
            invalid!("worker {other} has other keys than this one; create them all before {verb}");
        }
        let totals = self.add_up(&Vec::from_iter(pushes.values().map(|&count| count as i64)))?;
        let mut counts = pushes.into_iter().zip(totals);
        let uneven = counts.find(|&((_, own), total)| own * calls.len() as u64 != total as u64);
        self.together(
            uneven.map_or(Ok(()), |((key, pushes), _)| Err(Error::HalfPushed { key, pushes })),
        )?;
        self.together(self.drain())?;
        Ok((name, calls.keys().next() == Some(&self.rank())))
    }

    fn write_notes(&self, draft: Id, notes: Notes<'_>, leads: bool) -> Result<()> {
        let rounds = Vec::from_iter(self.catalog.lock().rounds());
        let rounds = serde_json::to_vec(&rounds).map_err(garbled)?;
        let attachment = Some(notes.attachment).filter(|bytes| leads && !bytes.is_empty());
        let own = [(NoteKind::Rounds, &rounds[..]), (NoteKind::Extra, notes.extra)];
        for (kind, bytes) in
            own.into_iter().chain(attachment.map(|all| (NoteKind::Attachment, all)))
        {
            let order = Order::WriteNote { draft, kind };
            // An empty note has a piece too, or it would be taken for a rank that had none.
            for piece in bytes.chunks(MAX_COMMAND_BYTES).chain(bytes.is_empty().then_some(bytes)) {
                self.order(committer(), &order, piece)?;
            }
        }
        Ok(())
    }

    /// Gives an order that looks a checkpoint up, and checks that all `shards` find the same.
    fn find(&self, shards: Range<u32>, order: Order) -> Result<Vec<Found>> {
        let read = |reply: &Bytes| serde_json::from_slice(reply).map_err(garbled);
        let found: Vec<Staged> =
            self.order(shards, &order, &[])?.iter().map(read).collect::<Result<_>>()?;
        let ids = Vec::from_iter(found.iter().map(|each| each.as_ref().ok().map(|found| found.id)));
        if let Some(other) = ids.iter().position(|id| *id != ids[0]) {
            return Err(Error::Checkpoint(format!(
                "server 0 and server {other} do not see the same checkpoint; \
                 GRADMILL_CHECKPOINT_DIR must be the same storage on all servers"
            )));
        }
        found.into_iter().map(|each| each.map_err(Error::NoCheckpoint)).collect()
    }

    fn read_notes(
        &self,
        keys: Option<&[Key]>,
        on_attachment: OnAttachment<'_>,
        is_staged: bool,
    ) -> Result<Loaded> {
        let saved: Vec<(Key, u64)> =
            serde_json::from_slice(&self.read_note(NoteKind::Rounds, is_staged)?)
                .map_err(|error| damaged("the checkpoint's list of rounds", error))?;
        let ours = self.catalog.lock().rounds();
        let our_name = |key: Key| {
            if ours.contains_key(&key) || !ours.contains_key(&key.migrated()) {
                key
            } else {
                key.migrated()
            }
        };
        let mut rounds =
            BTreeMap::from_iter(saved.into_iter().map(|(key, round)| (our_name(key), round)));
        if let Some(keys) = keys {
            rounds = keys.iter().filter_map(|key| rounds.remove_entry(key)).collect();
        }
        if let Some(key) = rounds.keys().find(|key| !ours.contains_key(key) && !key.is_clock()) {
            return Err(Error::Checkpoint(format!(
                "the checkpoint has key {key}, but this job does not; create it first, or say which \
                 keys to load"
            )));
        }
        if let Some(on_attachment) = on_attachment {
            let attachment = self.read_note(NoteKind::Attachment, is_staged)?;
            if !attachment.is_empty() {
                on_attachment(&attachment)?;
            }
        }
        Ok(Loaded { rounds, extra: self.read_note(NoteKind::Extra, is_staged)?, warning: None })
    }

    fn read_note(&self, kind: NoteKind, is_staged: bool) -> Result<Vec<u8>> {
        let mut note = Vec::new();
        for piece in 0.. {
            let bytes =
                self.order(committer(), &Order::ReadNote { kind, piece, is_staged }, &[])?.concat();
            if bytes.is_empty() {
                break;
            }
            if note.len() + bytes.len() > MAX_NOTE_BYTES {
                return Err(damaged(
                    "the checkpoint",
                    "a note in it is larger than any that is saved",
                ));
            }
            note.extend(bytes);
        }
        Ok(note)
    }

    fn if_leading(&self, leads: bool, shards: Range<u32>, order: Order) -> Result<()> {
        if leads { self.order(shards, &order, &[]).map(drop) } else { Ok(()) }
    }

    fn order(&self, shards: Range<u32>, order: &Order, payload: &[u8]) -> Result<Vec<Bytes>> {
        let body = order.encode(payload)?;
        if body.len() > 2 * MAX_COMMAND_BYTES {
            invalid!("that is too long a list of keys; load them all, or some at a time");
        }
        let call =
            Call::Command { shards: shards.collect(), recipient: Recipient::Checkpoints, body };
        let replies = self.call(call, []).output()?.replies.into_values();
        replies.map(|reply| reply.map_err(|error| Error::Checkpoint(error.to_string()))).collect()
    }

    fn all_shards(&self) -> Range<u32> {
        0..self.driver.job.num_shards()
    }
}

fn committer() -> Range<u32> {
    COMMITTER..COMMITTER + 1
}

/// All workers of a job run one version, so this need not be stable.
fn digest(value: impl Hash) -> i64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish() as i64
}

/// The lowest rank whose word differs from that of `rank`.
fn dissenter(words: &BTreeMap<u32, i64>, rank: u32) -> Option<u32> {
    words.iter().find(|&(_, word)| Some(word) != words.get(&rank)).map(|(&other, _)| other)
}
