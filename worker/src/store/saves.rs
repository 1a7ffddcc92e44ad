//! `save` and `save_async`. The workers wait until no push is under way, and the lowest rank makes
//! the servers capture that version. Training may then continue while the servers write it.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::order::garbled;
use gradmill_checkpoint::{Id, Name};
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::data::MAX_COMMAND_BYTES;
use gradmill_proto::version::{Begin, COMMITTER, Empty, Note, NoteKind, RequestKind};
use parking_lot::Mutex;

use super::agreement::Attempt;
use super::allreduce::lost_workers_error;
use super::caller::Caller;
use super::{Pending, Worker};
use crate::CallName;
use crate::client::{Call, VersionCall};

pub(super) const MAX_NOTE_BYTES: usize = 16 << 30;

/// If a worker's notes have at most this many pieces, they are delivered before `save_async`
/// returns, so that the save succeeds even if the worker dies. Larger notes are sent while training
/// continues.
const MAX_AWAITED_PIECES: usize = 8;

/// The options of a save, and the data to keep besides what the servers have.
#[doc(hidden)]
#[derive(Debug, Default, Clone)]
pub struct Save {
    /// The user's own bytes.
    pub extra: Bytes,
    /// A framework's bytes. The lowest rank's attachment is kept, and every worker gets it back.
    pub attachment: Bytes,
    /// Whether the other ranks also keep attachments of their own.
    pub is_attachment_own: bool,
    /// Whether to write only what has changed since the last save.
    pub is_delta: bool,
    /// Whether to return before the checkpoint has been written.
    pub is_async: bool,
}

/// A checkpoint that is being written while training continues. Dropping this handle does not stop
/// the save.
#[derive(Debug, Clone)]
pub struct Saving(Arc<Mutex<Outcome>>);

#[derive(Debug)]
struct Outcome {
    /// The commit in progress, or `None` once `result` is final.
    pending: Option<Pending>,
    result: Result<()>,
    /// Whether the script has been given `result`.
    is_reported: bool,
    /// The job's epoch when the save began.
    epoch: u64,
}

impl Saving {
    /// Blocks until the checkpoint is complete and synced, or has failed. Any worker may call this,
    /// and none has to.
    pub fn wait(&self) -> Result<()> {
        let outcome = &mut *self.0.lock();
        outcome.wait()?;
        outcome.is_reported = true;
        outcome.result.clone()
    }
}

impl Outcome {
    /// Waits for the commit, and stores its result. Returns an error only if the wait is
    /// interrupted.
    fn wait(&mut self) -> Result<()> {
        if let Some(pending) = &mut self.pending {
            self.result = pending.output_unless_interrupted()?.map(drop);
            self.pending = None;
        }
        Ok(())
    }
}

impl Worker {
    /// Makes the servers write the weights, optimizer state and rows of all keys, under `name` in
    /// their `GRADMILL_CHECKPOINT_DIR`. An older checkpoint of that name is replaced once the new
    /// one is complete. `extra` is this worker's own data, such as its epoch.
    ///
    /// Every worker that has not left calls this, after the same number of pushes of each key that
    /// has rounds. The call waits for the other workers and for those pushes, and fails on all
    /// workers or on none.
    pub fn save(&self, name: &str, extra: &[u8]) -> Result<()> {
        self.save_with(name, Save::with_extra(extra, false, false)).map(drop)
    }

    /// Like [`save`](Self::save), but writes only what has changed since the job's last save. If
    /// there is no earlier save, or the chain of deltas has grown long, it writes everything.
    pub fn save_delta(&self, name: &str, extra: &[u8]) -> Result<()> {
        self.save_with(name, Save::with_extra(extra, true, false)).map(drop)
    }

    /// Like [`save`](Self::save), but returns as soon as the servers have set the current version
    /// aside.
    ///
    /// The next save, `load` or `close` waits for this save, and returns its error unless this
    /// worker has already waited for it. If a server is lost during the writing, this save fails,
    /// but the next save does not report that as an error.
    pub fn save_async(&self, name: &str, extra: &[u8]) -> Result<Saving> {
        self.save_with(name, Save::with_extra(extra, false, true))
    }

    /// Combines [`save_delta`](Self::save_delta) and [`save_async`](Self::save_async).
    pub fn save_delta_async(&self, name: &str, extra: &[u8]) -> Result<Saving> {
        self.save_with(name, Save::with_extra(extra, true, true))
    }

    /// The general form of the four verbs above, which also takes a framework's attachment.
    #[doc(hidden)]
    pub fn save_with(&self, name: &str, save: Save) -> Result<Saving> {
        let _name = CallName::set("save");
        let checked = Name::try_from(name.to_owned()).and_then(|name| {
            if name.is_latest() {
                invalid!(
                    "\"latest\" always stands for the last checkpoint; save under another name"
                );
            }
            if save.extra.len().max(save.attachment.len()) > MAX_NOTE_BYTES {
                invalid!("a worker keeps at most {MAX_NOTE_BYTES} bytes in a checkpoint");
            }
            Ok(name)
        });
        self.check_is_member()?;
        let saved = self.despite_losses(|attempt| self.try_save(attempt, checked.clone(), &save));
        // If this newcomer is still catching up, the job has finished this save long ago.
        let is_catching_up = self.catalog.lock().position.is_catching_up;
        let pending = match saved {
            Ok(draft) if save.is_async && !is_catching_up => Some(self.commit(draft, name)),
            Ok(_) => None,
            Err(Error::Collective { .. }) if is_catching_up => None,
            Err(error) => return Err(error),
        };
        let epoch = self.driver.health.epoch();
        let outcome = Outcome { pending, result: Ok(()), is_reported: false, epoch };
        Ok(self.saving.lock().insert(Saving(Arc::new(Mutex::new(outcome)))).clone())
    }

    /// Returns the handle of the latest save, if there has been one.
    #[doc(hidden)]
    pub fn latest_save(&self) -> Option<Saving> {
        self.saving.lock().clone()
    }

    /// Waits for the latest save, and returns its error unless the script has already been given
    /// it. With `forgives_losses`, an error is ignored if the loss of a node could explain it.
    pub(super) fn finish_saving(&self, forgives_losses: bool) -> Result<()> {
        let Some(Saving(outcome)) = self.latest_save() else { return Ok(()) };
        let outcome = &mut *outcome.lock();
        outcome.wait()?;
        let is_forgiven = forgives_losses && self.driver.health.epoch() != outcome.epoch;
        let was_reported = std::mem::replace(&mut outcome.is_reported, true);
        match &outcome.result {
            Err(Error::Checkpoint(reason)) if !was_reported && !is_forgiven => {
                Err(Error::Checkpoint(format!("an earlier save_async has failed: {reason}")))
            }
            _ => Ok(()),
        }
    }

    /// Makes one attempt at a save, and returns the id of its draft.
    fn try_save(&self, attempt: &Attempt<'_>, name: Result<Name>, save: &Save) -> Result<u64> {
        let name =
            self.come_to_rest(attempt, "save", name, (save.is_delta, save.is_async))?.to_string();
        let own_draft = Id::of_draft(self.driver.health.epoch()).0;
        let has_extra = u8::from(!save.extra.is_empty());
        let drafts = attempt.compare(own_draft, Bytes::from_iter([has_extra]))?;
        // If the workers save an `extra` and one of them is absent, a later load would give that
        // worker another worker's `extra`.
        if self.waits_for_replacements()
            && !attempt.absent.is_empty()
            && drafts.payload.contains(&1)
        {
            return Err(lost_workers_error(&attempt.absent));
        }
        let draft = drafts.entries[0].word;
        let tell = |shards, kind| self.version_call(VersionCall::Tell { shards, draft, kind });
        let committer = || COMMITTER..COMMITTER + 1;
        let capture = || {
            let writers = drafts.entries.iter().map(|entry| entry.rank).collect();
            let begin = Begin { name: name.clone(), is_delta: save.is_delta, writers };
            let plan = tell(committer(), RequestKind::Begin(begin))?.plan;
            tell(self.all_shards(), RequestKind::Capture(plan)).map(drop)
        };
        let send_notes = || {
            let notes = self.notes(save, attempt.leads)?;
            let is_awaited = notes.len() <= MAX_AWAITED_PIECES;
            let sent = self.in_background(VersionCall::Notes { draft, notes });
            if is_awaited { sent.output().map(drop) } else { Ok(()) }
        };
        let mut saved = attempt.lead(capture).and_then(|()| attempt.together(send_notes));
        if !save.is_async {
            let commit = || self.commit(draft, &name).output().map(drop);
            saved = saved.and_then(|()| attempt.together(commit));
        }
        if attempt.leads && saved.as_ref().is_err_and(|error| !matches!(error, Error::Interrupted))
        {
            // If this fails, the draft is merely left behind.
            let _ = tell(committer(), RequestKind::Abandon(Empty {}));
        }
        saved.map(|()| draft)
    }

    /// Returns this worker's notes, cut into pieces that each fit in one request.
    fn notes(&self, save: &Save, leads: bool) -> Result<Vec<Note>> {
        let catalog = self.catalog.lock();
        let rounds = serde_json::to_vec(&Vec::from_iter(catalog.rounds())).map_err(garbled)?;
        // An empty `extra` is sent too. Otherwise a load would treat this rank as one that saved
        // nothing, and give it another rank's `extra`.
        let mut all =
            vec![(NoteKind::Rounds, rounds.into()), (NoteKind::Extra, save.extra.clone())];
        let attachment = Some(save.attachment.clone()).filter(|_| leads || save.is_attachment_own);
        let optional =
            [(NoteKind::Attachment, attachment), (NoteKind::Residuals, catalog.residuals()?)];
        for (kind, bytes) in optional {
            if let Some(bytes) = bytes
                && !bytes.is_empty()
            {
                all.push((kind, bytes));
            }
        }

        let mut notes = Vec::new();
        for (kind, bytes) in all {
            for start in (0..bytes.len().max(1)).step_by(MAX_COMMAND_BYTES) {
                let bytes = bytes.slice(start..bytes.len().min(start + MAX_COMMAND_BYTES));
                notes.push(Note { kind: kind.into(), index: notes.len() as u32, total: 0, bytes });
            }
        }
        let total = notes.len() as u32;
        Ok(notes.into_iter().map(|note| Note { total, ..note }).collect())
    }

    fn commit(&self, draft: u64, name: &str) -> Pending {
        self.in_background(VersionCall::Commit { draft, name: name.into() })
    }

    fn in_background(&self, call: VersionCall) -> Pending {
        let (resolver, pending) = Pending::new(self, None);
        self.driver
            .calls
            .send(Call::Version(call), Caller::new(resolver.unattended(), false, None));
        pending
    }
}

impl Save {
    fn with_extra(extra: &[u8], is_delta: bool, is_async: bool) -> Self {
        Self { extra: Bytes::copy_from_slice(extra), is_delta, is_async, ..Self::default() }
    }
}
