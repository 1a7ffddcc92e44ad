//! Simulates the checkpoint folder that all servers share, and the driver that writes to it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use gradmill_proto::version::INTERRUPTED;
use gradmill_server::{Milestone, SaveTask};

/// The number of pieces in which each worker sends its note.
pub const NOTES: u32 = 3;

/// The drafts by their ids, including those that have been committed.
#[derive(Debug, Default)]
pub struct Disk(BTreeMap<u64, Draft>);

#[derive(Debug, Default)]
struct Draft {
    /// The shards that have written their files.
    written: BTreeSet<u32>,
    /// The pieces of notes that have been written, each as its rank and index.
    notes: BTreeSet<(u32, u32)>,
    is_committed: bool,
}

impl Disk {
    /// Carries out a task of `shard`, and returns the milestones that it reaches, in order.
    pub fn carry_out(
        &mut self,
        id: u64,
        task: SaveTask,
        (shard, shards): (u32, usize),
    ) -> Vec<(Milestone, Result<Bytes, String>)> {
        let draft = self.0.entry(id).or_default();
        let reached = |milestone| (milestone, Ok(Bytes::new()));
        match task {
            SaveTask::Begin { .. } => return vec![reached(Milestone::Begun)],
            SaveTask::Write { .. } => {
                draft.written.insert(shard);
                return vec![reached(Milestone::Captured), reached(Milestone::Written)];
            }
            SaveTask::Note { rank, note } => {
                draft.notes.insert((rank, note.index));
                return vec![reached(Milestone::Noted)];
            }
            SaveTask::Discard if draft.is_committed => return Vec::new(),
            SaveTask::Discard => {
                *draft = Draft::default();
                return Vec::new();
            }
            SaveTask::Commit { .. } => draft.is_committed |= draft.written.len() == shards,
            SaveTask::Find { .. } => {}
        }
        let found = draft.is_committed.then(Bytes::new).ok_or_else(|| INTERRUPTED.into());
        vec![(Milestone::Ended, found)]
    }

    /// Returns whether the checkpoint is committed and has the complete notes of all `writers`.
    pub fn is_whole(&self, id: u64, writers: &[u32]) -> bool {
        let mut notes = writers.iter().flat_map(|&rank| (0..NOTES).map(move |index| (rank, index)));
        self.0.get(&id).is_some_and(|draft| {
            draft.is_committed && notes.all(|note| draft.notes.contains(&note))
        })
    }

    pub fn checkpoints(&self) -> usize {
        self.0.values().filter(|draft| draft.is_committed).count()
    }
}
