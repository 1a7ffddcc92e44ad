//! The snapshots that clients hold. Each lasts as long as its stream.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use gradmill_common::Error;
use gradmill_proto::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tonic::{Code, Status};

use crate::convert::Refusal;
use crate::verbs::Verbs;
use crate::{Gateway, blocking};

const MAX_SNAPSHOTS: usize = 256;

/// How often a wait for a newer version polls. The wait holds no thread in between.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) type Stream = mpsc::Sender<Result<pb::SnapshotResponse, Status>>;

/// The verbs of each held snapshot, by id. No id is 0, which stands for "no snapshot".
#[derive(Default)]
pub(crate) struct Snapshots(Mutex<HashMap<u64, Arc<Verbs>>>);

impl Snapshots {
    pub(crate) fn get(&self, id: u64) -> Result<Arc<Verbs>, Error> {
        let gone = || Error::SnapshotGone { reason: "its stream has ended".into() };
        self.0.lock().get(&id).cloned().ok_or_else(gone)
    }

    fn insert(&self, verbs: Verbs) -> Result<u64, Refusal> {
        let mut all = self.0.lock();
        let id = rand::random::<u64>().max(1);
        if all.len() >= MAX_SNAPSHOTS {
            let problem = format!("clients hold {MAX_SNAPSHOTS} snapshots already");
            return Err(Refusal::new(Code::ResourceExhausted, problem));
        }
        all.insert(id, Arc::new(verbs));
        Ok(id)
    }
}

/// Takes a snapshot, and keeps it until the client or the gateway ends the stream.
pub(crate) async fn hold(gateway: Arc<Gateway>, after: Option<u64>, stream: Stream) {
    let mut held = None;
    let serve = async {
        let verbs = take(&gateway, after).await?;
        let step = verbs.worker().snapshot_step().unwrap_or(0);
        let id = *held.insert(gateway.snapshots.insert(verbs)?);
        let _found_closed_below = stream.send(Ok(pb::SnapshotResponse { id, step })).await;
        gateway.end.wait().await;
        Ok::<_, Refusal>(())
    };
    tokio::select! {
        result = serve => if let Err(refusal) = result {
            let _nobody_listens = stream.send(Err(refusal.into())).await;
        },
        () = stream.closed() => {}
    }
    let released = held.and_then(|id| gateway.snapshots.0.lock().remove(&id));
    // Dropping a snapshot may free a whole store, which can block.
    blocking(move || drop(released)).await
}

/// Takes a snapshot. With `after`, it first waits until the latest version is past that step.
async fn take(gateway: &Arc<Gateway>, after: Option<u64>) -> Result<Verbs, Refusal> {
    loop {
        let attempt = move |_: &Gateway, verbs: &Verbs| match after {
            Some(after) if verbs.worker().latest_step()? <= after => Ok(None),
            _ => Ok(Some(verbs.snapshot()?)),
        };
        match gateway.call(0, attempt).await? {
            Some(snapshot) => return Ok(snapshot),
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}
