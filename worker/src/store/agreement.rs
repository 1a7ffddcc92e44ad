//! How workers go through the stages of `save` or `load` together, so that all go on or all fail.

use std::hash::Hash;

use bytes::Bytes;
use gradmill_checkpoint::Name;
use gradmill_common::{Error, Result, invalid};

use super::Worker;
use super::gather::{Gathered, Offer, digest};

/// The most of an error that the other workers are told.
const MESSAGE_BYTES: usize = 2048;

/// How a stage has gone on one worker.
const SUCCEEDED: u64 = 0;
const FAILED: u64 = 1;
const FOUND_NO_CHECKPOINT: u64 = 2;

/// One try at a call.
pub(super) struct Attempt<'w> {
    pub(super) worker: &'w Worker,
    /// Whether this worker gives the orders.
    pub(super) leads: bool,
    /// It was begun before this newcomer came, which therefore does nothing in it but hear how it went. If it is
    /// not over yet, it fails, and all try again.
    pub(super) is_repeat: bool,
    /// The ranks that were expected, and have not come.
    pub(super) absent: Vec<u32>,
}

impl Worker {
    /// Runs `call` on all workers, and again if a node was lost in a way that could have spoilt it: a worker that
    /// gave orders, or a server that took them.
    pub(super) fn despite_losses<T>(&self, call: impl Fn(&Attempt<'_>) -> Result<T>) -> Result<T> {
        let _turn = self.allreduces.take_turn();
        loop {
            let epoch = self.driver.health.epoch();
            let before = self.gather(Offer::of("begin"), Bytes::new())?;
            let is_repeat = !self.has_taken_part(&before);
            let leads = !is_repeat && before.entries[0].rank == self.rank();
            let result =
                call(&Attempt { worker: self, leads, is_repeat, absent: before.absent.clone() });
            if matches!(result, Err(Error::Interrupted)) {
                return result;
            }
            let is_spoilt = result.is_err() && self.driver.health.epoch() != epoch;
            let after = self.gather(Offer::of("end").saying(is_spoilt.into()), Bytes::new())?;
            if after.processes() == before.processes()
                && after.entries.iter().all(|each| each.word == 0)
            {
                return result;
            }
        }
    }

    /// Waits until all workers have made the same call, and no push or save is under way.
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
}

impl Attempt<'_> {
    /// Runs a stage, and fails if it has failed on any worker: with its own error, or else with the lowest rank's.
    /// In a repeat it gives the default.
    pub(super) fn together<T: Default>(&self, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = if self.is_repeat { Ok(T::default()) } else { stage() };
        let (status, mut message) = match &result {
            Ok(_) if self.is_repeat => (FAILED, "it has taken a lost worker's place".into()),
            Ok(_) => (SUCCEEDED, String::new()),
            // Waiting on would keep Ctrl-C from working.
            Err(Error::Interrupted) => return result,
            Err(error @ Error::NoCheckpoint(_)) => (FOUND_NO_CHECKPOINT, error.to_string()),
            Err(error) => (FAILED, error.to_string()),
        };
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        let all = self.worker.gather(Offer::of("outcome").saying(status), message.into())?;
        let Some((first, message)) = all.payloads().find(|(entry, _)| entry.word != SUCCEEDED)
        else {
            return result;
        };
        let message = String::from_utf8_lossy(&message).into_owned();
        result.and(Err(match first.word {
            FOUND_NO_CHECKPOINT => Error::NoCheckpoint(message),
            _ => Error::Checkpoint(format!("worker {} reports: {message}", first.rank)),
        }))
    }

    /// The same for a stage that only the leader has.
    pub(super) fn lead<T: Default>(&self, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        self.together(|| if self.leads { stage() } else { Ok(T::default()) })
    }

    /// Every worker's word and payload.
    pub(super) fn compare(&self, word: u64, payload: Bytes) -> Result<Gathered> {
        self.worker.gather(Offer::of("compare").saying(word), payload)
    }
}

/// The lowest rank whose word differs from that of `rank` or, if that has none, from the first.
fn dissenter(Gathered { entries, .. }: &Gathered, rank: u32) -> Option<u32> {
    let own = entries.iter().find(|entry| entry.rank == rank).or(entries.first())?;
    entries.iter().find(|entry| entry.word != own.word).map(|entry| entry.rank)
}
