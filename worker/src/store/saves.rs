//! `save` and `save_async`. The workers come to rest, the lowest rank has the servers capture that version, and
//! training may then go on while they write it.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::order::garbled;
use gradmill_checkpoint::{Id, Name};
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::data::MAX_COMMAND_BYTES;
use gradmill_proto::version::{Begin, COMMITTER, Empty, Note, NoteKind, RequestKind};
use parking_lot::Mutex;

use super::agreement::Attempt;
use super::allreduce::lost;
use super::caller::Caller;
use super::{Pending, Worker};
use crate::CallName;
use crate::client::{Call, VersionCall};

pub(super) const MAX_NOTE_BYTES: usize = 16 << 30;

/// A worker hands over so many pieces of notes before `save_async` returns, so that the save does not depend on
/// its life. With more, it sends them while training goes on.
const MOST_AWAITED_PIECES: usize = 8;

/// What is to be saved besides what the servers have, and how.
#[doc(hidden)]
#[derive(Debug, Default, Clone)]
pub struct Save {
    /// The user's.
    pub extra: Bytes,
    /// A framework's. That of the lowest rank is kept, and every worker gets it back.
    pub attachment: Bytes,
    /// Whether the other ranks keep attachments of their own too.
    pub is_attachment_own: bool,
    pub is_delta: bool,
    pub is_async: bool,
}

/// A checkpoint that is being written while training goes on. Dropping this does not stop that.
#[derive(Debug, Clone)]
pub struct Saving(Arc<Mutex<Outcome>>);

#[derive(Debug)]
struct Outcome {
    /// `None` once it has the result.
    pending: Option<Pending>,
    result: Result<()>,
    /// Whether the script has been given that.
    is_reported: bool,
    /// That of the job when it began.
    epoch: u64,
}

impl Saving {
    /// Blocks until the checkpoint is whole and synced, or has failed. Any worker may call it, or none.
    pub fn wait(&self) -> Result<()> {
        let outcome = &mut *self.0.lock();
        outcome.wait()?;
        outcome.is_reported = true;
        outcome.result.clone()
    }
}

impl Outcome {
    /// It fails only if the wait is interrupted.
    fn wait(&mut self) -> Result<()> {
        if let Some(pending) = &mut self.pending {
            (self.result, self.pending) = (pending.output_unless_interrupted()?.map(drop), None);
        }
        Ok(())
    }
}

impl Worker {
    /// Has the servers write the weights, optimizer state and rows of all keys, under a name in their
    /// `GRADMILL_CHECKPOINT_DIR`. It replaces a checkpoint of that name once it is whole. `extra` is
    /// this worker's own, such as its epoch.
    ///
    /// Every worker that has not left calls this, after the same number of pushes of each key that
    /// has rounds. It waits for the others and for those pushes, and fails on all workers or on none.
    pub fn save(&self, name: &str, extra: &[u8]) -> Result<()> {
        self.save_with(name, Save::of(extra, false, false)).map(drop)
    }

    /// As [`save`](Self::save), but it writes only what has changed since the job's last save. If there is none, or
    /// the chain of deltas has grown long, it writes everything.
    pub fn save_delta(&self, name: &str, extra: &[u8]) -> Result<()> {
        self.save_with(name, Save::of(extra, true, false)).map(drop)
    }

    /// As [`save`](Self::save), but it returns once the servers have set the present version aside.
    ///
    /// The next save, `load` or `close` waits for it, and returns its error unless this worker has waited. The loss
    /// of a server while it writes fails it. That is no error of the next save.
    pub fn save_async(&self, name: &str, extra: &[u8]) -> Result<Saving> {
        self.save_with(name, Save::of(extra, false, true))
    }

    /// [`save_delta`](Self::save_delta) in the manner of [`save_async`](Self::save_async).
    pub fn save_delta_async(&self, name: &str, extra: &[u8]) -> Result<Saving> {
        self.save_with(name, Save::of(extra, true, true))
    }

    /// Any of these, with a framework's attachment.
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
        // The job has made such a save long ago.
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

    /// That of the latest save, if there has been one.
    #[doc(hidden)]
    pub fn latest_save(&self) -> Option<Saving> {
        self.saving.lock().clone()
    }

    /// Waits for the latest save, and returns its error if nobody has been told. If it `forgives_losses`, that is
    /// only one which the loss of a node does not explain.
    pub(super) fn finish_saving(&self, forgives_losses: bool) -> Result<()> {
        let Some(Saving(outcome)) = self.latest_save() else { return Ok(()) };
        let outcome = &mut *outcome.lock();
        outcome.wait()?;
        let is_forgiven = forgives_losses && self.driver.health.epoch() != outcome.epoch;
        match (&outcome.result, std::mem::replace(&mut outcome.is_reported, true)) {
            (Err(Error::Checkpoint(reason)), false) if !is_forgiven => {
                Err(Error::Checkpoint(format!("an earlier save_async has failed: {reason}")))
            }
            _ => Ok(()),
        }
    }

    /// Returns the draft.
    fn try_save(&self, attempt: &Attempt<'_>, name: Result<Name>, save: &Save) -> Result<u64> {
        let name =
            self.come_to_rest(attempt, "save", name, (save.is_delta, save.is_async))?.to_string();
        let own_draft = Id::of_draft(self.driver.health.epoch()).0;
        let drafts =
            attempt.compare(own_draft, Bytes::from_iter([!save.extra.is_empty() as u8]))?;
        // After a load, that worker would be given another's.
        if self.waits_for_replacements()
            && !attempt.absent.is_empty()
            && drafts.payload.contains(&1)
        {
            return Err(lost(&attempt.absent));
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
            let is_awaited = notes.len() <= MOST_AWAITED_PIECES;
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
            let _only_untidy = tell(committer(), RequestKind::Abandon(Empty {}));
        }
        saved.map(|()| draft)
    }

    fn notes(&self, save: &Save, leads: bool) -> Result<Vec<Note>> {
        let catalog = self.catalog.lock();
        let rounds = serde_json::to_vec(&Vec::from_iter(catalog.rounds())).map_err(garbled)?;
        // An empty `extra` has a piece too, or it would be taken for that of a rank which had none.
        let mut all =
            vec![(NoteKind::Rounds, rounds.into()), (NoteKind::Extra, save.extra.clone())];
        let attachment = Some(save.attachment.clone()).filter(|_| leads || save.is_attachment_own);
        let optional =
            [(NoteKind::Attachment, attachment), (NoteKind::Residuals, catalog.residuals()?)];
        all.extend(
            optional
                .into_iter()
                .filter_map(|(kind, bytes)| Some((kind, bytes.filter(|bytes| !bytes.is_empty())?))),
        );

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
    fn of(extra: &[u8], is_delta: bool, is_async: bool) -> Self {
        Self { extra: Bytes::copy_from_slice(extra), is_delta, is_async, ..Self::default() }
    }
}
