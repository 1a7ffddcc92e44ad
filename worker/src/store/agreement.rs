//! Takes all workers through the stages of a `save` or `load` together. After each stage they
//! exchange outcomes in a gather, so that either all of them continue or all of them fail.

use std::hash::Hash;

use bytes::Bytes;
use gradmill_checkpoint::Name;
use gradmill_common::{Error, Result, invalid};

use super::Worker;
use super::gather::{Gathered, Offer, digest};

/// The maximum length of an error message that is sent to the other workers.
const MESSAGE_BYTES: usize = 2048;

// The outcomes of a stage on one worker, which it sends as its word in the gather.
const SUCCEEDED: u64 = 0;
const FAILED: u64 = 1;
const FOUND_NO_CHECKPOINT: u64 = 2;

/// One try at a `save` or `load`.
pub(super) struct Attempt<'w> {
    pub(super) worker: &'w Worker,
    /// Whether this worker is the lowest rank, which sends the orders to the servers.
    pub(super) leads: bool,
    /// Whether the attempt began before this newcomer joined. The newcomer then runs no stage, and
    /// only learns how each one ended. If the attempt is still under way, it fails, and all workers
    /// try again.
    pub(super) is_repeat: bool,
    /// The ranks that were expected to take part, but did not.
    pub(super) absent: Vec<u32>,
}

impl Worker {
    /// Runs `call` in step with the other workers, and repeats it if the loss of a node could have
    /// spoilt it. That is the case if the set of worker processes changed meanwhile, or if `call`
    /// failed on any worker while the job's epoch changed, as it does when a server is lost.
    pub(super) fn despite_losses<T>(&self, call: impl Fn(&Attempt<'_>) -> Result<T>) -> Result<T> {
        let _running = self.allreduces.begin_call();
        loop {
            let epoch = self.driver.health.epoch();
            let before = self.gather(Offer::for_stage("begin"), Bytes::new())?;
            let is_repeat = !self.has_taken_part(&before);
            let leads = !is_repeat && before.entries[0].rank == self.rank();
            let result =
                call(&Attempt { worker: self, leads, is_repeat, absent: before.absent.clone() });
            if matches!(result, Err(Error::Interrupted)) {
                return result;
            }
            let is_spoilt = result.is_err() && self.driver.health.epoch() != epoch;
            let after =
                self.gather(Offer::for_stage("end").with_word(is_spoilt.into()), Bytes::new())?;
            let is_spoilt_anywhere = after.entries.iter().any(|entry| entry.word != 0);
            if after.processes() == before.processes() && !is_spoilt_anywhere {
                return result;
            }
        }
    }

    /// Waits until all workers have made the same call, and no push or save is under way. Returns
    /// the checkpoint's name.
    ///
    /// `name` is a `Result` so that an argument that is invalid on one worker fails the call on
    /// all.
    pub(super) fn come_to_rest(
        &self,
        attempt: &Attempt<'_>,
        verb: &str,
        name: Result<Name>,
        arguments: impl Hash,
    ) -> Result<Name> {
        attempt.together(|| {
            self.catalog.lock().check_no_open_group().and(name.clone())?;
            self.finish_saving(true)
        })?;
        let name = name?;
        let calls = attempt.compare(digest((name.to_string(), arguments)), Bytes::new())?;
        if let Some(other) = dissenter(&calls, self.rank()) {
            invalid!(
                "this worker calls {verb} of {name}, but worker {other} makes another call, or gives other options"
            );
        }
        // Check that all workers have pushed each key equally often. Otherwise the drain below
        // would wait for ever for a round that some workers have not pushed.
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
}

impl Attempt<'_> {
    /// Runs a stage on every worker, and fails if it has failed on any. A worker returns its own
    /// error if it has one, and otherwise the error of the lowest rank that failed. In a repeat,
    /// the stage is not run, and its value is `T::default()`.
    pub(super) fn together<T: Default>(&self, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = if self.is_repeat { Ok(T::default()) } else { stage() };
        let (status, mut message) = match &result {
            Ok(_) if self.is_repeat => (FAILED, "it has taken a lost worker's place".into()),
            Ok(_) => (SUCCEEDED, String::new()),
            // Waiting for the other workers would keep Ctrl-C from working.
            Err(Error::Interrupted) => return result,
            Err(error @ Error::NoCheckpoint(_)) => (FOUND_NO_CHECKPOINT, error.to_string()),
            Err(error) => (FAILED, error.to_string()),
        };
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        let all =
            self.worker.gather(Offer::for_stage("outcome").with_word(status), message.into())?;
        let Some((failed, message)) = all.payloads().find(|(entry, _)| entry.word != SUCCEEDED)
        else {
            return result;
        };
        let message = String::from_utf8_lossy(&message).into_owned();
        let their_error = match failed.word {
            FOUND_NO_CHECKPOINT => Error::NoCheckpoint(message),
            _ => Error::Checkpoint(format!("worker {} reports: {message}", failed.rank)),
        };
        result.and(Err(their_error))
    }

    /// Like `together`, but only the leader runs the stage. The others get `T::default()`.
    pub(super) fn lead<T: Default>(&self, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        self.together(|| if self.leads { stage() } else { Ok(T::default()) })
    }

    /// Sends `word` and `payload` to all workers, and returns what each of them has sent.
    pub(super) fn compare(&self, word: u64, payload: Bytes) -> Result<Gathered> {
        self.worker.gather(Offer::for_stage("compare").with_word(word), payload)
    }
}

/// Returns the lowest rank whose word differs from the word of `rank`. If `rank` has no entry, the
/// words are compared with the first entry's.
fn dissenter(Gathered { entries, .. }: &Gathered, rank: u32) -> Option<u32> {
    let own = entries.iter().find(|entry| entry.rank == rank).or(entries.first())?;
    entries.iter().find(|entry| entry.word != own.word).map(|entry| entry.rank)
}
