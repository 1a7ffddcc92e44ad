//! A reader that follows the workers of [`crate::parts`], and checks that no read is torn.

use std::sync::Arc;

use gradmill_proto::data::KeyId;
use gradmill_worker::client::{Call, VersionCall};

use crate::blocking::Line;
use crate::parts::{KEYS, pulls_of, value_after};
use crate::program::{MAX_ROUNDS, Plan};

/// Alternates between plain reads and snapshots, until the job ends.
pub async fn follow(line: Line, plan: Arc<Plan>) {
    let keys = discover_keys(&line).await;
    loop {
        if line.try_call(Call::Exchange(pulls_of(&keys))).await.is_some() {
            let values = line.take_values();
            let is_whole = (0..=MAX_ROUNDS).any(|steps| values == [value_after(steps); KEYS]);
            assert!(is_whole, "a read is torn: {values:?}");
        }
        if reads_a_snapshot(&line, &keys).await {
            *plan.snapshots_read.lock() += 1;
        }
    }
}

async fn discover_keys(line: &Line) -> Vec<KeyId> {
    let mut found = Vec::new();
    while found.len() < KEYS + 1 {
        found.extend(line.call(Call::Discover(found.len())).await.found);
    }
    found.iter().filter(|(_, spec)| !spec.key.is_clock()).map(|(placed, _)| placed.id).collect()
}

/// Reads the keys one by one from a snapshot. Returns false if a loss or a move has ended it.
async fn reads_a_snapshot(line: &Line, keys: &[KeyId]) -> bool {
    let Some(held) = line.try_call(Call::Version(VersionCall::Hold)).await else { return false };
    let version = held.version.expect("a hold has a version");
    let mut is_intact = true;
    for &key in keys {
        let pull = Call::Held(version.hold, Box::new(Call::Exchange(pulls_of(&[key]))));
        if line.try_call(pull).await.is_some() {
            assert_eq!(line.take_values(), [value_after(version.step)], "at step {}", version.step);
        } else {
            is_intact = false;
        }
    }
    line.tell(Call::Version(VersionCall::Release(version.hold)));
    is_intact
}
