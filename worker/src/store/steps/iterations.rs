//! The start of each iteration of `steps`, which is where newcomers take their place in the job.
//!
//! In a job that waits for replacements, every worker stores a bookmark here, and its replacement
//! repeats that iteration. In a job that continues after a loss, a donor sends the newcomer its own
//! bookmark, and then blocks until the job waits for the newcomer.

use std::collections::BTreeMap;

use bytes::Bytes;
use gradmill_common::key::Mode;
use gradmill_common::{Result, invalid};
use gradmill_proto::data::KeyId;
use gradmill_proto::journal::{Empty, RequestKind, Stage};
use gradmill_proto::step::MAX_PARTS;
use serde::{Deserialize, Serialize};

use super::series::Series;
use crate::CallName;
use crate::client::{Call, JoinPoint, Resumed};
use crate::store::Worker;
use crate::store::catalog::Catalog;
use crate::store::gather::Offer;
use crate::store::payload::{decode, encode};
use crate::store::position::{Progress, is_outside_loops, loop_of};

/// The arguments of a loop of steps.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct Loop {
    /// The step number at which the loop ends.
    pub total: u64,
    /// The number of parts in each step, if steps have parts.
    pub parts: Option<u32>,
    /// Whether the loop has had no iteration yet.
    pub is_new: bool,
}

/// Serializes the state of the script. The argument is `true` if the state is for a newcomer, which
/// needs all of it, and `false` if it is for a bookmark, which is stored in every iteration.
#[doc(hidden)]
pub type SaveState<'a> = &'a mut dyn FnMut(bool) -> Result<Vec<u8>>;

/// What a loop does next.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Iteration {
    /// The step to run, or `None` at the end of the loop.
    pub number: Option<u64>,
    /// Set if this worker is a newcomer that has just taken its place.
    pub inherited_state: Option<InheritedState>,
}

/// What a newcomer gets of the script's state.
#[doc(hidden)]
#[derive(Debug)]
pub enum InheritedState {
    /// The state at the start of the iteration, from the predecessor's bookmark or from a donor.
    State(Bytes),
    /// There is no state, because the predecessor was lost in the setup, or no worker is left in
    /// the loop.
    Nothing,
}

/// Where a worker is at the start of an iteration. In a payload, the state of its script follows.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::store) struct Bookmark {
    position: u64,
    next_gather: u64,
    /// The id, `Entry::turns` and `Entry::pushes` of each key and clock that has had any.
    keys: Vec<(KeyId, u64, u64)>,
}

impl Series {
    /// Finds the job's current step, and prepares it unless it is past the loop's end.
    pub fn begin_iteration(
        &self,
        worker: &Worker,
        loop_args: Loop,
        save: SaveState<'_>,
    ) -> Result<Iteration> {
        let _name = CallName::set("steps");
        self.check_parts(loop_args.parts)?;
        self.finish_ending(worker)?;
        self.retract_if_due(worker);
        let mut inherited_state = None;
        if worker.survives_worker_loss() && !worker.catalog.lock().goes_by_rounds() {
            if loop_args.is_new {
                self.begin_loop(worker)?;
            }
            if worker.catalog.lock().position.is_catching_up {
                inherited_state = self.take_place(worker)?;
                if inherited_state.is_none() || is_outside_loops(worker.catalog.lock().position()) {
                    worker.end_loop();
                    return Ok(Iteration { number: None, inherited_state });
                }
            }
            self.update_position(worker, loop_args.total);
            if inherited_state.is_none() {
                self.leave_bookmark(worker, save)?;
            }
        }
        let number = Some(self.number(worker)).filter(|&number| number < loop_args.total);
        match (number, loop_args.parts) {
            (Some(_), Some(parts)) => {
                let has_no_donor = matches!(inherited_state, Some(InheritedState::Nothing));
                worker.catalog.lock().position.starts_over =
                    has_no_donor && !worker.waits_for_replacements();
                self.begin_parts(worker, parts)?
            }
            (Some(_), None) if worker.may_gain_workers() && self.mode() == Mode::Sync => {
                let present = worker.gather(Offer::for_stage("roll call"), Bytes::new())?;
                worker.note_workers(present.entries.len());
            }
            _ => {}
        }
        Ok(Iteration { number, inherited_state })
    }

    fn check_parts(&self, parts: Option<u32>) -> Result<()> {
        match parts {
            Some(parts) if !(1..=MAX_PARTS).contains(&parts) => {
                invalid!("a step has from 1 to {MAX_PARTS} parts, not {parts}")
            }
            Some(_) if self.mode() != Mode::Sync => {
                invalid!("parts need steps in sync mode, but these are in {} mode", self.mode())
            }
            _ => Ok(()),
        }
    }

    fn begin_loop(&self, worker: &Worker) -> Result<()> {
        let mut catalog = worker.catalog.lock();
        let ends_setup = !catalog.is_past_setup() && !catalog.position.is_catching_up;
        catalog.position.begin_loop();
        drop(catalog);
        if ends_setup {
            worker.call(Call::EndSetup(None), []).output()?;
        }
        Ok(())
    }

    /// Sets the position to that of the open step or, from step `total` on, to that of the code
    /// after the loop.
    fn update_position(&self, worker: &Worker, total: u64) {
        let mut catalog = worker.catalog.lock();
        let number = self.number_in(&catalog);
        if number < total {
            catalog.position.begin_iteration(self.mode().has_rounds().then_some(number))
        } else {
            catalog.position.end_loop()
        }
    }

    /// Stores a bookmark for a possible replacement, and sends it to the newcomers that have asked
    /// this worker for one.
    fn leave_bookmark(&self, worker: &Worker, save: SaveState<'_>) -> Result<()> {
        let wants = worker.take_wants(|want| want.stage() == Stage::Join);
        let is_for_replacement = worker.waits_for_replacements();
        if wants.is_empty() && !is_for_replacement {
            return Ok(());
        }
        let bookmark = self.bookmark(&worker.catalog.lock(), is_for_replacement);
        let payload = encode(&bookmark, &save(!is_for_replacement)?)?;
        let kinds = wants.into_iter().map(RequestKind::Post);
        let kinds = kinds.chain(is_for_replacement.then_some(RequestKind::SetBookmark(Empty {})));
        let sent =
            Vec::from_iter(kinds.map(|kind| worker.call(Call::Journal(kind, payload.clone()), [])));
        sent.into_iter().try_for_each(|pending| pending.output().map(drop))
    }

    /// Returns the current bookmark. Counts of keys without rounds are left out, because each
    /// worker has its own. The exception is this series' clock if the bookmark `is_own`, meaning
    /// that it is for this worker's replacement.
    fn bookmark(&self, catalog: &Catalog, is_own: bool) -> Bookmark {
        let position = catalog.position();
        let (latest_position, next_index) = catalog.position.next_gather;
        let counted = catalog.entries().filter(|entry| {
            let is_own_clock = is_own && entry.spec.key == *self.clock();
            (entry.turns, entry.pushes) != (0, 0) && (entry.spec.mode.has_rounds() || is_own_clock)
        });
        Bookmark {
            position,
            next_gather: if latest_position == position { next_index } else { 0 },
            keys: counted.map(|entry| (entry.id, entry.turns, entry.pushes)).collect(),
        }
    }

    /// Makes this newcomer a part of the job. Returns `None` if the job is already in a later loop
    /// of steps, in which case the bookmark is kept for that loop.
    fn take_place(&self, worker: &Worker) -> Result<Option<InheritedState>> {
        let found = match worker.found_place.lock().take() {
            Some(found) => Some(found),
            None => find_bookmark(worker)?,
        };
        let own_loop = worker.catalog.lock().position.loops();
        if found.as_ref().is_some_and(|(bookmark, _)| loop_of(bookmark.position) > own_loop) {
            *worker.found_place.lock() = found;
            return Ok(None);
        }

        let (bookmark, state) = found.unzip();
        let keys = bookmark.iter().flat_map(|bookmark| &bookmark.keys);
        let resumed = Vec::from_iter(keys.map(|&(key, turns, step)| Resumed { key, turns, step }));
        let turns = BTreeMap::from_iter(resumed.iter().map(|counts| (counts.key, counts.turns)));
        let mut catalog = worker.catalog.lock();
        catalog.take_up(&resumed);
        catalog.position.later_keys = resumed.iter().map(|counts| (counts.key, *counts)).collect();
        if let Some(Bookmark { position, next_gather, .. }) = bookmark {
            catalog.position.progress = Progress::Steps(position);
            catalog.position.next_gather = (position, next_gather);
        }
        // The newcomer must ask the servers for its progress with the keys that no bookmark covers.
        let is_alone = state.is_none() && !worker.waits_for_replacements();
        let is_own_clock = |key| key == self.clock() && worker.waits_for_replacements();
        let unknown = catalog.entries().filter(|entry| {
            (is_alone || !entry.spec.mode.has_rounds()) && !is_own_clock(&entry.spec.key)
        });
        let others = Vec::from_iter(unknown.map(|entry| entry.id));
        let all_series = worker.all_series();
        let repeated = all_series
            .iter()
            .filter(|series| worker.waits_for_replacements() && series.mode().has_rounds());
        let join_point = JoinPoint {
            position: catalog.position(),
            repeated: repeated.map(|series| series.id.clock).collect(),
            is_unnumbered: !self.mode().has_rounds(),
            turns,
        };
        drop(catalog);

        for series in all_series {
            series.find(worker)?;
        }
        worker.call(Call::Arrive(join_point), []).output()?;
        let surveyed =
            worker.call(Call::Resume { named: Vec::new(), others }, []).output()?.resumed;
        let mut catalog = worker.catalog.lock();
        catalog.take_up(&surveyed);
        catalog.position.is_catching_up = false;
        Ok(Some(state.map_or(InheritedState::Nothing, InheritedState::State)))
    }
}

impl Worker {
    /// Fails if this newcomer's script has ended before reaching the loop that the job is in. Such
    /// a worker has run no step, so it must not appear to have succeeded.
    pub(in crate::store) fn check_has_found_loop(&self) -> Result<()> {
        if let Some((bookmark, _)) = &*self.found_place.lock() {
            let theirs = loop_of(bookmark.position);
            let own = self.catalog.lock().position.loops();
            invalid!(
                "the job is in loop {theirs} of steps, but this newcomer's script has ended after {own}; \
                 every worker must begin the same loops"
            );
        }
        Ok(())
    }

    /// Records that the script has left its loop of steps, at the end or earlier.
    #[doc(hidden)]
    pub fn end_loop(&self) {
        self.catalog.lock().position.end_loop();
    }
}

/// Fetches a bookmark with the script's state: the predecessor's from the journal, or else a
/// donor's.
fn find_bookmark(worker: &Worker) -> Result<Option<(Bookmark, Bytes)>> {
    let payload = if worker.waits_for_replacements() {
        let get = Call::Journal(RequestKind::GetBookmark(Empty {}), Bytes::new());
        Some(worker.call(get, []).output()?.journal.payload).filter(|found| !found.is_empty())
    } else {
        worker.ask_donors(Stage::Join, 0)?
    };
    payload.map(|payload| decode(&payload)).transpose()
}
