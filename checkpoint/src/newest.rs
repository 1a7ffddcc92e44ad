//! Reads a checkpoint while a running job may prune or replace it.

use gradmill_common::{Error, Result};

use crate::{Checkpoint, Folder, Name};

/// How many times a command reads a checkpoint before it gives up, if a job keeps replacing it.
pub const MAX_READS: u32 = 10;

impl Folder {
    /// Finds the checkpoint called `name`, and returns what `read` makes of it. If that fails and
    /// another checkpoint has taken the name meanwhile, this starts again with that one, for up to
    /// `max_reads` reads in all.
    pub async fn read_newest<T, Reading: Future<Output = Result<T>>>(
        &self,
        name: &Name,
        max_reads: u32,
        read: impl Fn(Checkpoint) -> Reading,
    ) -> Result<T> {
        let mut checkpoint = self.find(name, |_| false).await?;
        for _ in 0..max_reads {
            let id = checkpoint.id();
            let error = match read(checkpoint).await {
                Err(error @ Error::Checkpoint(_)) => error,
                other => return other,
            };
            checkpoint = match self.find(name, |_| false).await {
                Ok(newer) if newer.id() != id => newer,
                _ => return Err(error),
            };
            tracing::info!("starting again with checkpoint {}, as {error}", checkpoint.name);
        }
        Err(Error::Checkpoint(format!(
            "checkpoint {name} was replaced {max_reads} times while it was being read; have the \
             job keep more checkpoints, under different names"
        )))
    }
}
