//! A reader that follows the workers of [`crate::parts`], and checks that no read is torn.

use std::sync::Arc;

use gradmill_proto::data::KeyId;
use gradmill_worker::client::{Call, VersionCall};

use crate::blocking::ClientHandle;
use crate::parts::{KEYS, pulls_of, value_after};
use crate::program::{MAX_ROUNDS, Plan};

/// Alternates between plain reads and snapshots, until the job ends.
pub async fn follow(client: ClientHandle, plan: Arc<Plan>) {
    let keys = discover_keys(&client).await;
    loop {
        if client.try_call(Call::Exchange(pulls_of(&keys))).await.is_some() {
            let values = client.take_values();
            let is_whole = (0..=MAX_ROUNDS).any(|steps| values == [value_after(steps); KEYS]);
            assert!(is_whole, "a read is torn: {values:?}");
        }
        if reads_a_snapshot(&client, &keys).await {
            *plan.snapshots_read.lock() += 1;
        }
    }
}

async fn discover_keys(client: &ClientHandle) -> Vec<KeyId> {
    let mut found = Vec::new();
    while found.len() < KEYS + 1 {
        found.extend(client.call(Call::Discover(found.len())).await.found);
    }
    found.iter().filter(|(_, spec)| !spec.key.is_clock()).map(|(placed, _)| placed.id).collect()
}

/// Reads the keys one by one from a snapshot. Returns false if the snapshot was lost to a failure
/// or to the move of a shard.
async fn reads_a_snapshot(client: &ClientHandle, keys: &[KeyId]) -> bool {
    let Some(held) = client.try_call(Call::Version(VersionCall::Hold)).await else { return false };
    let version = held.version.expect("a hold has a version");
    let mut is_intact = true;
    for &key in keys {
        let pull = Call::Held(version.hold, Box::new(Call::Exchange(pulls_of(&[key]))));
        if client.try_call(pull).await.is_some() {
            assert_eq!(
                client.take_values(),
                [value_after(version.step)],
                "at step {}",
                version.step
            );
        } else {
            is_intact = false;
        }
    }
    client.submit(Call::Version(VersionCall::Release(version.hold)));
    is_intact
}
