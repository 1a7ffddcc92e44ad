//! Letters, in which a live worker (the donor) sends a newcomer the state that the servers do not
//! have.

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_proto::job::Presence;
use gradmill_proto::journal::{RequestKind, Stage, Want};

use super::Worker;
use crate::client::Call;

impl Worker {
    /// Asks the other workers one by one for a letter, and returns the first that is sent. Workers
    /// that have been in the job from the start are asked first.
    #[doc(hidden)]
    pub fn ask_donors(&self, stage: Stage, number: u64) -> Result<Option<Bytes>> {
        let mut asked = vec![self.incarnation()];
        loop {
            let job = self.driver.health.job();
            let untried = (0..).zip(&job.workers).filter(|(_, holder)| {
                holder.presence == Presence::Present && !asked.contains(&holder.incarnation)
            });
            let Some((rank, donor)) = untried.min_by_key(|(_, holder)| holder.is_newcomer) else {
                return Ok(None);
            };
            asked.push(donor.incarnation);
            let want = Want { rank, incarnation: self.incarnation(), stage: stage.into(), number };
            let ask = Call::Journal(RequestKind::Ask(want), Bytes::new());
            let letter = self.call(ask, []).output()?.journal.payload;
            if !letter.is_empty() {
                return Ok(Some(letter));
            }
        }
    }

    /// Returns the stage and step of each letter that a replacement has asked this worker for.
    #[doc(hidden)]
    pub fn wanted_letters(&self) -> Vec<(Stage, u64)> {
        let wanted = self.driver.sharing.wanted.lock();
        let letters = wanted.values().map(|want| (want.stage(), want.number));
        letters.filter(|(stage, _)| *stage != Stage::Join).collect()
    }

    /// Sends one of the [`wanted_letters`](Self::wanted_letters), without waiting. An empty letter
    /// says that this worker cannot help.
    #[doc(hidden)]
    pub fn post_letter(&self, stage: Stage, number: u64, letter: Bytes) {
        for want in self.take_wants(|want| (want.stage(), want.number) == (stage, number)) {
            drop(self.call(Call::Journal(RequestKind::Post(want), letter.clone()), []));
        }
    }

    /// Removes and returns the newcomers' requests for which `is_taken` holds.
    pub(super) fn take_wants(&self, is_taken: impl Fn(&Want) -> bool) -> Vec<Want> {
        let mut wanted = self.driver.sharing.wanted.lock();
        wanted.extract_if(.., |_, want| is_taken(want)).map(|(_, want)| want).collect()
    }
}
