//! `save` and `load`. The lowest rank gives the orders, and after each stage the workers tell each
//! other how it went, so that all go on or all fail.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::order::{COMMITTER, Found, Order, Staged, garbled};
use gradmill_checkpoint::{Author, Id, Name, NoteKind, damaged};
use gradmill_common::key::Key;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::data::{MAX_COMMAND_BYTES, Recipient};

use super::agreement::Attempt;
use super::allreduce::lost;
use super::gather::{Gathered, Offer, decode, digest, encode};
use super::{Keys, Worker};
use crate::CallName;
use crate::client::Call;

const MAX_NOTE_BYTES: usize = 16 << 30;

/// A newcomer gets a worker's notes from the journal, unless they are larger than this. It then reads the checkpoint.
const MOST_JOURNALED_BYTES: usize = 1 << 20;

/// What a worker gets from a checkpoint.
#[doc(hidden)]
#[derive(Debug, Default)]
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
        match self.despite_losses(|attempt| self.try_save(attempt, checked.clone(), notes)) {
            // The job has made it long ago.
            Err(Error::Collective { .. }) if self.catalog.lock().position.is_catching_up => Ok(()),
            saved => saved,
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
                "load must come before steps and resume_round when GRADMILL_ON_WORKER_LOSS is wait or continue, as a \
                 new worker could miss it"
            );
        }
        let touched_servers = Cell::new(false);
        let loaded = self.despite_losses(|attempt| {
            self.try_load(attempt, name.clone(), &keys, on_attachment, &touched_servers)
        });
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

    fn try_save(&self, attempt: &Attempt<'_>, name: Result<Name>, notes: Notes<'_>) -> Result<()> {
        let name = self.come_to_rest(attempt, "save", name, &None)?;
        let drafts =
            attempt.compare(rand::random(), Bytes::from_iter([!notes.extra.is_empty() as u8]))?;
        // After a load, that worker would be given another's.
        if self.waits_for_replacements()
            && !attempt.absent.is_empty()
            && drafts.payload.contains(&1)
        {
            return Err(lost(&attempt.absent));
        }
        let draft = Id(drafts.entries[0].word);
        let begin = || {
            let claim = Order::Claim { name: name.clone(), draft };
            let reply = self.order(committer(), &claim, &[])?.concat();
            let author: Author = serde_json::from_slice(&reply).map_err(garbled)?;
            self.give(self.all_shards(), Order::Begin { name, author, draft })
        };
        let write = || {
            self.write_notes(draft, notes, attempt.leads)?;
            if attempt.leads {
                self.give(self.all_shards(), Order::Write { draft })
            } else {
                Ok(())
            }
        };
        let saved = attempt
            .lead(begin)
            .and_then(|()| attempt.together(write))
            .and_then(|()| attempt.lead(|| self.give(committer(), Order::Commit { draft })));
        if attempt.leads && saved.as_ref().is_err_and(|error| !matches!(error, Error::Interrupted))
        {
            let _only_untidy = self.give(committer(), Order::Discard { draft });
        }
        saved
    }

    fn try_load(
        &self,
        attempt: &Attempt<'_>,
        name: Result<Name>,
        keys: &Option<Vec<Key>>,
        on_attachment: OnAttachment<'_>,
        touched_servers: &Cell<bool>,
    ) -> Result<Loaded> {
        let id = |key| self.catalog.lock().entry(key).map(|entry| entry.id);
        let ids: Result<_> = keys.as_ref().map(|keys| keys.iter().map(id).collect()).transpose();
        let name = self.come_to_rest(attempt, "load", ids.clone().and(name), keys)?;

        let stage =
            || self.find(self.all_shards(), Order::Stage { name: name.clone(), keys: ids? });
        let read = attempt.lead(stage).and_then(|found| {
            attempt.together(|| {
                let (loaded, attachment) = self.read_notes(keys.as_deref(), on_attachment, true)?;
                let states = found.into_iter().flat_map(|found| found.states);
                let warning = self.catalog.lock().warning_of_fresh_state(states, &loaded.rounds);
                Ok((Loaded { warning, ..loaded }, attachment))
            })
        });
        if attempt.leads && read.as_ref().is_err_and(|error| !matches!(error, Error::Interrupted)) {
            let _only_untidy = self.give(self.all_shards(), Order::Unstage);
        }
        let (mut loaded, attachment) = read?;
        let warnings = attempt.compare(0, loaded.warning.unwrap_or_default().into())?;
        loaded.warning = Some(String::from_utf8_lossy(&warnings.payload).into_owned())
            .filter(|text| !text.is_empty());
        touched_servers.set(!attempt.is_repeat);
        attempt.lead(|| self.give(self.all_shards(), Order::Install))?;
        if !self.survives_workers() {
            return Ok(loaded);
        }
        let journaled = self.journal_notes(&loaded, &attachment)?;
        match journaled.payload.is_empty() {
            _ if !attempt.is_repeat || self.has_taken_part(&journaled) => Ok(loaded),
            true => self.consult(name, keys.as_deref(), on_attachment),
            false => from_journal(&journaled.payload, on_attachment),
        }
    }

    /// Keeps what a newcomer needs of a load, as the checkpoint may have been removed by the time that it comes.
    /// A large attachment is left out, since a donor has newer state.
    fn journal_notes(&self, loaded: &Loaded, attachment: &[u8]) -> Result<Gathered> {
        let attachment = if attachment.len() <= MOST_JOURNALED_BYTES { attachment } else { &[] };
        let head: JournaledNotes = (Vec::from_iter(loaded.rounds.clone()), loaded.extra.len());
        let payload = match loaded.extra.len() <= MOST_JOURNALED_BYTES {
            true => encode(&head, &[&loaded.extra, attachment].concat())?,
            false => Bytes::new(),
        };
        self.gather(Offer { is_private: true, ..Offer::of("notes") }, payload)
    }

    /// Reads only the notes, for a newcomer. The job has the weights already.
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
            read => read.map(|(loaded, _)| loaded),
        }
    }

    /// Waits until all workers have made the same call, and no push is under way.
    fn come_to_rest(
        &self,
        attempt: &Attempt<'_>,
        verb: &str,
        name: Result<Name>,
        keys: &Option<Vec<Key>>,
    ) -> Result<Name> {
        attempt
            .together(|| self.catalog.lock().check_no_open_group().and(name.clone()).map(drop))?;
        let name = name?;
        let calls = attempt.compare(digest((name.to_string(), keys)), Bytes::new())?;
        if let Some(other) = dissenter(&calls, self.rank()) {
            invalid!("this worker calls {verb} of {name}, but worker {other} makes another call");
        }
        // A drain would wait for ever for a round that some workers have not pushed.
        let pushes = self.catalog.lock().pushes_in_rounds();
        let counts = Bytes::from_iter(pushes.values().flat_map(|count| count.to_le_bytes()));
        let known = attempt.compare(digest(Vec::from_iter(pushes.keys())), counts)?;
        if let Some(other) = dissenter(&known, self.rank()) {
            invalid!("worker {other} has other keys than this one; create them all before {verb}");
        }
        attempt.together(|| {
            for (_, theirs) in known.payloads() {
                let mut pairs = pushes.iter().zip(theirs.as_chunks().0);
                if let Some(((key, &pushes), _)) =
                    pairs.find(|((_, own), theirs)| own.to_le_bytes() != **theirs)
                {
                    return Err(Error::HalfPushed { key: key.clone(), pushes });
                }
            }
            Ok(())
        })?;
        attempt.together(|| self.drain())?;
        Ok(name)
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

    /// Also returns the attachment, if that is wanted.
    fn read_notes(
        &self,
        keys: Option<&[Key]>,
        on_attachment: OnAttachment<'_>,
        is_staged: bool,
    ) -> Result<(Loaded, Vec<u8>)> {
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
        let attachment = on_attachment.map(|_| self.read_note(NoteKind::Attachment, is_staged));
        let attachment = attachment.transpose()?.unwrap_or_default();
        hand_over(&attachment, on_attachment)?;
        let extra = self.read_note(NoteKind::Extra, is_staged)?;
        Ok((Loaded { rounds, extra, warning: None }, attachment))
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

    fn give(&self, shards: Range<u32>, order: Order) -> Result<()> {
        self.order(shards, &order, &[]).map(drop)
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

/// The rounds, and the size of the `extra` that follows them. The attachment is last.
type JournaledNotes = (Vec<(Key, u64)>, usize);

fn from_journal(payload: &Bytes, on_attachment: OnAttachment<'_>) -> Result<Loaded> {
    let ((rounds, size), mut attachment): (JournaledNotes, _) = decode(payload)?;
    let extra = attachment.split_to(size.min(attachment.len())).into();
    hand_over(&attachment, on_attachment)?;
    Ok(Loaded { rounds: rounds.into_iter().collect(), extra, warning: None })
}

fn hand_over(attachment: &[u8], on_attachment: OnAttachment<'_>) -> Result<()> {
    on_attachment.filter(|_| !attachment.is_empty()).map_or(Ok(()), |take| take(attachment))
}

/// The lowest rank whose word differs from that of `rank` or, if that has none, from the first.
fn dissenter(Gathered { entries, .. }: &Gathered, rank: u32) -> Option<u32> {
    let own = entries.iter().find(|entry| entry.rank == rank).or(entries.first())?;
    entries.iter().find(|entry| entry.word != own.word).map(|entry| entry.rank)
}
