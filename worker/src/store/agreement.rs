//! How workers compare a word or an outcome, on top of `allreduce`.

use std::collections::BTreeMap;

use gradmill_common::key::Reduce;
use gradmill_common::ndarray::NDArray;
use gradmill_common::{Error, Result};

use super::Worker;

/// The most of a text that the other workers are told.
const MESSAGE_BYTES: usize = 2048;

impl Worker {
    /// The word of each worker that has not left, by rank.
    pub(super) fn share(&self, word: i64) -> Result<BTreeMap<u32, i64>> {
        let mut table = vec![[0; 2]; self.driver.job.max_workers() as usize];
        table[self.rank() as usize] = [1, word];
        let table = self.add_up(table.as_flattened())?;
        let present = (0..).zip(table.as_chunks().0).filter(|(_, [count, _])| *count == 1);
        Ok(present.map(|(rank, &[_, word])| (rank, word)).collect())
    }

    /// Tells all workers the start of a text. At most one of them may give one.
    pub(super) fn share_text(&self, own: Option<&str>) -> Result<String> {
        let mut bytes = Vec::from_iter(own.unwrap_or_default().bytes().map(i64::from));
        bytes.resize(MESSAGE_BYTES, 0);
        let told = self.add_up(&bytes)?.into_iter().map(|byte| byte as u8);
        let told = Vec::from_iter(told.take_while(|&byte| byte != 0));
        Ok(String::from_utf8_lossy(&told).into_owned())
    }

    pub(super) fn add_up(&self, numbers: &[i64]) -> Result<Vec<i64>> {
        self.allreduce(&NDArray::from_slice(numbers, &[numbers.len()])?, Reduce::Sum)?.to_vec()
    }

    /// Runs `attempt` on all workers, and again if a node was lost in a way that could have spoilt it:
    /// a worker that gave orders, or a server that took them.
    pub(super) fn despite_losses<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            let (epoch, before) = (self.driver.health.epoch(), self.share(0)?);
            let result = attempt();
            if matches!(result, Err(Error::Interrupted)) {
                return result;
            }
            let after =
                self.share((result.is_err() && self.driver.health.epoch() != epoch).into())?;
            if after == before {
                return result;
            }
        }
    }

    /// Fails if any worker's `result` is an error: with its own, or else with the lowest rank's.
    pub(super) fn together<T>(&self, result: Result<T>) -> Result<T> {
        const IS_ABSENT: i64 = 2;
        let status = match &result {
            Ok(_) => 0,
            // Waiting on would keep Ctrl-C from working.
            Err(Error::Interrupted) => return result,
            Err(Error::NoCheckpoint(_)) => IS_ABSENT,
            Err(_) => 1,
        };
        let statuses = self.share(status)?;
        let Some((first, status)) = statuses.into_iter().find(|(_, status)| *status != 0) else {
            return result;
        };
        let own = result.as_ref().err().filter(|_| first == self.rank()).map(Error::to_string);
        let message = self.share_text(own.as_deref())?;
        result.and(Err(match status {
            IS_ABSENT => Error::NoCheckpoint(message),
            _ => Error::Checkpoint(format!("worker {first} reports: {message}")),
        }))
    }
}
