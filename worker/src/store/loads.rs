//! `load`. The lowest rank sends the orders to the servers. After each stage the workers exchange
//! their outcomes, so that either all of them continue or all of them fail.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use gradmill_checkpoint::order::{FindResult, Found, Order, garbled};
use gradmill_checkpoint::{Name, NoteKind, damaged, decode_rounds, step_of};
use gradmill_common::key::Key;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::data::{MAX_COMMAND_BYTES, Recipient};
use gradmill_proto::version::{COMMITTER, Empty, RequestKind};

use super::agreement::Attempt;
use super::encoder::{ResidualState, decode_residuals};
use super::gather::{Gathered, Offer};
use super::payload::{decode, encode};
use super::saves::MAX_NOTE_BYTES;
use super::{Keys, Worker};
use crate::CallName;
use crate::client::{Call, VersionCall};

/// The largest `extra` or attachment that the journal keeps for newcomers. If the `extra` is
/// larger, a newcomer reads its notes from the checkpoint instead.
const MAX_JOURNALED_BYTES: usize = 1 << 20;

/// What a worker gets from a checkpoint.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Loaded {
    /// The next round of each key that is loaded.
    rounds: BTreeMap<Key, u64>,
    residuals: Vec<(Key, ResidualState)>,
    /// The user's own bytes.
    pub extra: Vec<u8>,
    /// A warning that names the optimizers which start afresh, if any do. The caller must pass it
    /// on to the user.
    pub warning: Option<String>,
}

/// Which keys a load is for.
#[doc(hidden)]
#[derive(Debug, Clone, Hash)]
pub struct Selection {
    /// The keys to load, or `None` for all.
    pub keys: Option<Vec<Key>>,
    /// Whether a key that is missing from the job or the checkpoint is an error. If not, only the
    /// keys that both have are loaded.
    pub is_strict: bool,
    /// Keys that the checkpoint may lack even in a strict load.
    pub optional: Vec<Key>,
}

/// A callback that is given the checkpoint's attachment, if there is one, before anything changes.
/// If it returns an error, the load is refused on all workers.
type OnAttachment<'a> = Option<&'a dyn Fn(&[u8]) -> Result<()>>;

impl Worker {
    /// Restores all keys to what they held at a `save`, on any number of servers. Returns this
    /// rank's `extra` or, if this rank saved none, the lowest rank's.
    ///
    /// `"latest"` names the last checkpoint that this job has saved or, before the job's first
    /// `save`, the last that was saved in the folder. If the checkpoint has no state for a key's
    /// optimizer, a warning is logged and that optimizer starts afresh.
    ///
    /// Every worker calls this, as for [`save`](Self::save), after creating the same keys as the
    /// checkpoint has. If the load is refused, nothing has changed.
    pub fn load(&self, name: &str) -> Result<Vec<u8>> {
        self.load_and_warn(name, Selection { keys: None, is_strict: true, optional: Vec::new() })
    }

    /// Like [`load`](Self::load), but only for `keys`. The job and the checkpoint may both have
    /// other keys.
    pub fn load_keys(&self, name: &str, keys: impl Keys) -> Result<Vec<u8>> {
        self.load_and_warn(
            name,
            Selection { keys: Some(keys.into_keys()), is_strict: true, optional: Vec::new() },
        )
    }

    /// Like [`load`](Self::load), but only for the keys that both the job and the checkpoint have.
    /// The job's other keys keep their values, so a model can gain a table.
    pub fn load_shared_keys(&self, name: &str) -> Result<Vec<u8>> {
        self.load_and_warn(name, Selection { keys: None, is_strict: false, optional: Vec::new() })
    }

    /// Loads the selected keys, logs the load's warning if it has one, and returns the `extra`.
    #[doc(hidden)]
    pub fn load_and_warn(&self, name: &str, selection: Selection) -> Result<Vec<u8>> {
        let Loaded { extra, warning, .. } = self.load_with(name, selection, None)?;
        if let Some(warning) = warning {
            tracing::dispatcher::with_default(&self.driver.log, || tracing::warn!("{warning}"));
        }
        Ok(extra)
    }

    /// Like `load` or `load_keys`, for a framework that has saved an attachment.
    #[doc(hidden)]
    pub fn load_with(
        &self,
        name: &str,
        selection: Selection,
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
            self.try_load(attempt, name.clone(), &selection, on_attachment, &touched_servers)
        });
        if let Err(error @ (Error::Checkpoint(_) | Error::NoCheckpoint(_))) = &loaded
            && touched_servers.get()
        {
            self.blame(
                NodeId::server(COMMITTER),
                format!("a checkpoint was loaded only in part: {error}"),
            );
        }
        let mut loaded = loaded?;
        let mut catalog = self.catalog.lock();
        catalog.resume(&loaded.rounds);
        catalog.take_residuals(std::mem::take(&mut loaded.residuals), selection.keys.as_deref());
        Ok(loaded)
    }

    /// Makes one attempt at a load. `touched_servers` is set once the servers may have begun to
    /// install the checkpoint, after which a failure can leave it loaded in part.
    fn try_load(
        &self,
        attempt: &Attempt<'_>,
        name: Result<Name>,
        selection: &Selection,
        on_attachment: OnAttachment<'_>,
        touched_servers: &Cell<bool>,
    ) -> Result<Loaded> {
        let Selection { ref keys, is_strict, ref optional } = *selection;
        let id = |key| self.catalog.lock().entry(key).map(|entry| entry.id);
        let ids: Result<_> = keys.as_ref().map(|keys| keys.iter().map(id).collect()).transpose();
        let name = self.come_to_rest(attempt, "load", ids.clone().and(name), selection)?;

        let stage = || {
            let optional = optional.iter().map(id).collect::<Result<_>>()?;
            let order = Order::Stage { name: name.clone(), keys: ids?, is_strict, optional };
            self.find(self.all_shards(), order)
        };
        let read = attempt.lead(stage).and_then(|found| {
            attempt.together(|| {
                let (loaded, attachment) = self.read_notes(selection, on_attachment, true)?;
                let states = found.into_iter().flat_map(|found| found.states);
                let warning = self.catalog.lock().warning_of_fresh_state(states, &loaded.rounds);
                Ok((Loaded { warning, ..loaded }, attachment))
            })
        });
        if attempt.leads && read.as_ref().is_err_and(|error| !matches!(error, Error::Interrupted)) {
            // If this fails, the staged data is merely left behind.
            let _ = self.run_order(self.all_shards(), Order::Unstage);
        }
        let (mut loaded, attachment) = read?;
        let warnings = attempt.compare(0, loaded.warning.unwrap_or_default().into())?;
        loaded.warning = Some(String::from_utf8_lossy(&warnings.payload).into_owned())
            .filter(|text| !text.is_empty());
        touched_servers.set(!attempt.is_repeat);
        attempt.lead(|| self.install(&loaded))?;
        if !self.survives_worker_loss() {
            return Ok(loaded);
        }
        let journaled = self.journal_notes(&loaded, &attachment)?;
        if !attempt.is_repeat || self.has_taken_part(&journaled) {
            Ok(loaded)
        } else if journaled.payload.is_empty() {
            self.consult(name, selection, on_attachment)
        } else {
            from_journal(&journaled.payload, on_attachment)
        }
    }

    /// Makes all shards put the staged checkpoint in place. Readers are paused meanwhile, because
    /// the shards do not all change at the same moment.
    fn install(&self, loaded: &Loaded) -> Result<()> {
        let tell = |kind| {
            self.version_call(VersionCall::Tell { shards: self.all_shards(), draft: 0, kind })
                .map(drop)
        };
        let mut rounds = self.catalog.lock().rounds();
        rounds.extend(loaded.rounds.clone());
        tell(RequestKind::Pause(Empty {}))?;
        self.run_order(self.all_shards(), Order::Install)?;
        tell(RequestKind::Resume(step_of(rounds.iter())))
    }

    /// Stores in the journal what a newcomer needs of this load, because the checkpoint may have
    /// been removed by the time that the newcomer joins. A large attachment is left out, since a
    /// donor has newer state.
    fn journal_notes(&self, loaded: &Loaded, attachment: &[u8]) -> Result<Gathered> {
        let attachment = if attachment.len() <= MAX_JOURNALED_BYTES { attachment } else { &[] };
        let head: JournaledNotes = (Vec::from_iter(loaded.rounds.clone()), loaded.extra.len());
        let payload = if loaded.extra.len() <= MAX_JOURNALED_BYTES {
            encode(&head, &[&loaded.extra, attachment].concat())?
        } else {
            Bytes::new()
        };
        self.gather(Offer { is_private: true, ..Offer::for_stage("notes") }, payload)
    }

    /// Reads only the checkpoint's notes. A newcomer needs no more, as the servers already have the
    /// weights.
    fn consult(
        &self,
        name: Name,
        selection: &Selection,
        on_attachment: OnAttachment<'_>,
    ) -> Result<Loaded> {
        let epoch = self.driver.health.epoch();
        let found = self.find(committer(), Order::Consult { name: name.clone() });
        match found.and_then(|_| self.read_notes(selection, on_attachment, false)) {
            Err(Error::Checkpoint(_)) if self.driver.health.epoch() != epoch => {
                self.consult(name, selection, on_attachment)
            }
            read => read.map(|(loaded, _)| loaded),
        }
    }

    /// Sends an order that looks up a checkpoint, and checks that all `shards` find the same one.
    fn find(&self, shards: Range<u32>, order: Order) -> Result<Vec<Found>> {
        let read = |reply: &Bytes| serde_json::from_slice(reply).map_err(garbled);
        let found: Vec<FindResult> =
            self.send_order(shards, &order)?.iter().map(read).collect::<Result<_>>()?;
        let ids =
            Vec::from_iter(found.iter().map(|staged| staged.as_ref().ok().map(|found| found.id)));
        if let Some(other) = ids.iter().position(|id| *id != ids[0]) {
            return Err(Error::Checkpoint(format!(
                "server 0 and server {other} do not see the same checkpoint; \
                 GRADMILL_CHECKPOINT_DIR must be the same storage on all servers"
            )));
        }
        found.into_iter().map(|staged| staged.map_err(Error::NoCheckpoint)).collect()
    }

    /// Reads this worker's notes from the staged checkpoint or, without `is_staged`, from the
    /// consulted one. The second result is the attachment, which is only read if there is an
    /// `on_attachment`.
    fn read_notes(
        &self,
        selection: &Selection,
        on_attachment: OnAttachment<'_>,
        is_staged: bool,
    ) -> Result<(Loaded, Vec<u8>)> {
        let saved = decode_rounds(&self.read_note(NoteKind::Rounds, is_staged)?)?;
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
        if let Some(keys) = &selection.keys {
            rounds = keys.iter().filter_map(|key| rounds.remove_entry(key)).collect();
        }
        let unknown = rounds.extract_if(.., |key, _| !ours.contains_key(key) && !key.is_clock());
        let unknown = Vec::from_iter(unknown);
        if selection.is_strict
            && let Some((key, _)) = unknown.first()
        {
            return Err(Error::Checkpoint(format!(
                "the checkpoint has key {key}, but this job does not; create it first, say which \
                 keys to load, or load with strict=False"
            )));
        }
        let attachment = on_attachment.map(|_| self.read_note(NoteKind::Attachment, is_staged));
        let attachment = attachment.transpose()?.unwrap_or_default();
        pass_attachment(&attachment, on_attachment)?;
        let extra = self.read_note(NoteKind::Extra, is_staged)?;
        // A newcomer takes no residuals: what its predecessor had held back at the time of the save
        // has been sent since.
        let residuals = if is_staged {
            decode_residuals(&self.read_note(NoteKind::Residuals, true)?.into())?
        } else {
            Vec::new()
        };
        Ok((Loaded { rounds, residuals, extra, warning: None }, attachment))
    }

    fn read_note(&self, kind: NoteKind, is_staged: bool) -> Result<Vec<u8>> {
        let mut note = Vec::new();
        for piece in 0.. {
            let bytes =
                self.send_order(committer(), &Order::ReadNote { kind, piece, is_staged })?.concat();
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

    /// Like `send_order`, for an order whose replies carry nothing.
    fn run_order(&self, shards: Range<u32>, order: Order) -> Result<()> {
        self.send_order(shards, &order).map(drop)
    }

    /// Sends `order` to each of `shards`, and returns their replies in the order of the shards.
    fn send_order(&self, shards: Range<u32>, order: &Order) -> Result<Vec<Bytes>> {
        let body = order.encode()?;
        if body.len() > 2 * MAX_COMMAND_BYTES {
            invalid!("that is too long a list of keys; load them all, or some at a time");
        }
        let call =
            Call::Command { shards: shards.collect(), recipient: Recipient::Checkpoints, body };
        let replies = self.call(call, []).output()?.replies.into_values();
        replies.map(|reply| reply.map_err(|error| Error::Checkpoint(error.to_string()))).collect()
    }

    pub(super) fn all_shards(&self) -> Range<u32> {
        0..self.driver.job.num_shards()
    }
}

fn committer() -> Range<u32> {
    COMMITTER..COMMITTER + 1
}

/// The head of the notes in the journal: each key's round, and the size of the `extra`. The `extra`
/// follows the head, and the attachment takes up the rest.
type JournaledNotes = (Vec<(Key, u64)>, usize);

fn from_journal(payload: &Bytes, on_attachment: OnAttachment<'_>) -> Result<Loaded> {
    let ((rounds, size), mut attachment): (JournaledNotes, _) = decode(payload)?;
    let extra = attachment.split_to(size.min(attachment.len())).into();
    pass_attachment(&attachment, on_attachment)?;
    Ok(Loaded { rounds: rounds.into_iter().collect(), extra, ..Loaded::default() })
}

fn pass_attachment(attachment: &[u8], on_attachment: OnAttachment<'_>) -> Result<()> {
    match on_attachment {
        Some(callback) if !attachment.is_empty() => callback(attachment),
        _ => Ok(()),
    }
}
