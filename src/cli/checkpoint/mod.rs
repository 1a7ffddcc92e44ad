//! `gradmill checkpoint`, which lists and exports checkpoints without a job.

mod export;
mod pretrained;

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use gradmill_checkpoint::{Checkpoint, Folder, Listing, Location};
use gradmill_net::log::Log;
use gradmill_net::runtime;
use serde::Serialize;

use super::{Outcome, SUCCESS, print};
use crate::{Config, Error, Result};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show the checkpoints in --checkpoint-dir, oldest first
    List {
        /// Print the list as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Write the weights of a checkpoint as plain safetensors files
    Export(export::Options),
}

#[derive(Serialize)]
struct Report {
    checkpoints: Vec<Entry>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    saved_at: String,
    keys: usize,
    bytes: u64,
    /// Whether the checkpoint was copied, linked or renamed into the folder, and not saved there.
    copied_in: bool,
    /// For a delta, the checkpoint that it follows.
    delta_of: Option<String>,
}

pub(super) fn run(command: Command, config: &Config) -> Outcome {
    let location = config.checkpoints()?;
    match command {
        Command::List { json } => {
            let report = block_on(list(location))?;
            print(&report, json)?;
            Ok(u8::from(!report.problems.is_empty()))
        }
        Command::Export(options) => {
            print(&block_on(export::run(options, location))?, false)?;
            Ok(SUCCESS)
        }
    }
}

fn block_on<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    runtime::run("gm-checkpoints", &Log::default(), task)?
}

async fn list(location: Location) -> Result<Report> {
    let Listing { checkpoints, problems } = match Folder::open(&location) {
        Err(Error::NoCheckpoint(_)) => Listing::default(),
        folder => folder?.list().await?,
    };
    let describe = |Checkpoint { name, manifest, is_copy, .. }| {
        /// The last second of the year 9999. RFC 3339 cannot represent a later time.
        const LAST_SECOND: u64 = 253_402_300_799;
        let time = UNIX_EPOCH + Duration::from_secs(manifest.saved_at_seconds.min(LAST_SECOND));
        Entry {
            name: name.to_string(),
            saved_at: humantime::format_rfc3339_seconds(time).to_string(),
            keys: manifest.contents.keys.len(),
            bytes: manifest.contents.bytes(),
            copied_in: is_copy,
            delta_of: manifest.bases.last().map(|base| base.name.to_string()),
        }
    };
    let problems = problems.iter().map(Error::to_string).collect();
    Ok(Report { checkpoints: checkpoints.into_iter().map(describe).collect(), problems })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<20}  {:>6}  {:>14}  NAME", "SAVED", "KEYS", "BYTES")?;
        for Entry { name, saved_at, keys, bytes, copied_in, delta_of } in &self.checkpoints {
            let remark = if *copied_in { " (copied in)" } else { "" };
            write!(f, "\n{saved_at:<20}  {keys:>6}  {bytes:>14}  {name}{remark}")?;
            if let Some(base) = delta_of {
                write!(f, " (delta of {base})")?;
            }
        }
        for problem in &self.problems {
            write!(f, "\nerror: {problem}")?;
        }
        Ok(())
    }
}
