//! The checkpoint folder that all servers share, in place of the driver that writes to it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use gradmill_proto::version::INTERRUPTED;
use gradmill_server::{Milestone, SaveTask};

/// How many pieces of notes each worker sends.
pub const NOTES: u32 = 3;

#[derive(Debug, Default)]
pub struct Disk(BTreeMap<u64, Draft>);

#[derive(Debug, Default)]
struct Draft {
    /// The shards whose files are there.
    written: BTreeSet<u32>,
    /// By rank and index.
    notes: BTreeSet<(u32, u32)>,
    is_committed: bool,
}

impl Disk {
    /// Returns the milestones that the task reaches, in order.
    pub fn carry_out(
        &mut self,
        id: u64,
        task: SaveTask,
        (shard, shards): (u32, usize),
    ) -> Vec<(Milestone, Result<Bytes, String>)> {
        let draft = self.0.entry(id).or_default();
        let fine = |milestone| (milestone, Ok(Bytes::new()));
        match task {
            SaveTask::Begin { .. } => return vec![fine(Milestone::Begun)],
            SaveTask::Write { .. } => {
                draft.written.insert(shard);
                return vec![fine(Milestone::Captured), fine(Milestone::Written)];
            }
            SaveTask::Note { rank, note } => {
                draft.notes.insert((rank, note.index));
                return vec![fine(Milestone::Noted)];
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

    /// Whether the checkpoint is there, with all notes of these workers.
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
