//! Converts the `JobView` message of `scheduler.proto`.

use std::time::Duration;

use gradmill_common::liveness::{Heartbeats, OnWorkerLoss};
use tonic::Status;

use crate::cluster as pb;
use crate::job::{Backup, Handover, Holder, JobView, Presence, Replicas};
use crate::wire::types::enumeration;
use crate::wire::{Result, decode_all, encode_all, malformed, micros};

enumeration!(
    encode_policy,
    decode_policy,
    OnWorkerLoss,
    pb::OnWorkerLoss,
    [Fail = Fail, Wait = Wait, Continue = Continue]
);
enumeration!(
    encode_presence,
    decode_presence,
    Presence,
    pb::holder::Presence,
    [Present = Present, Left = Left, Lost = Lost, Vacant = Vacant]
);

impl From<JobView> for pb::JobView {
    fn from(job: JobView) -> Self {
        Self {
            id: job.id,
            name: job.name,
            rank: job.rank,
            epoch: job.epoch,
            first_workers: job.first_workers,
            first_servers: job.first_servers,
            shards: encode_all(job.shards),
            workers: encode_all(job.workers),
            servers: encode_all(job.servers),
            heartbeat_interval_micros: micros(job.heartbeats.interval),
            heartbeat_timeout_micros: micros(job.heartbeats.timeout),
            replicated: job.is_replicated,
            on_worker_loss: encode_policy(job.on_worker_loss),
        }
    }
}

impl TryFrom<pb::JobView> for JobView {
    type Error = Status;

    fn try_from(job: pb::JobView) -> Result<Self> {
        let job = Self {
            id: job.id,
            name: job.name,
            rank: job.rank,
            epoch: job.epoch,
            first_workers: job.first_workers,
            first_servers: job.first_servers,
            shards: job.shards.into_iter().map(Into::into).collect(),
            workers: decode_all(job.workers)?,
            servers: decode_all(job.servers)?,
            heartbeats: Heartbeats {
                interval: Duration::from_micros(job.heartbeat_interval_micros),
                timeout: Duration::from_micros(job.heartbeat_timeout_micros),
            },
            is_replicated: job.replicated,
            on_worker_loss: decode_policy(job.on_worker_loss)?,
        };
        if !job.is_consistent() {
            return Err(malformed("a job lacks some of its nodes"));
        }
        Ok(job)
    }
}

impl From<Replicas> for pb::Shard {
    fn from(Replicas { primary, term, backups, handover }: Replicas) -> Self {
        let backup = |Backup { server, since, is_whole }| pb::shard::Backup {
            server,
            since,
            whole: is_whole,
        };
        let handover =
            handover.map(|Handover { server, epoch }| pb::shard::Handover { server, epoch });
        Self { primary, term, backups: backups.into_iter().map(backup).collect(), handover }
    }
}

impl From<pb::Shard> for Replicas {
    fn from(pb::Shard { primary, term, backups, handover }: pb::Shard) -> Self {
        let backup =
            |pb::shard::Backup { server, since, whole }| Backup { server, since, is_whole: whole };
        let handover =
            handover.map(|pb::shard::Handover { server, epoch }| Handover { server, epoch });
        Self { primary, term, backups: backups.into_iter().map(backup).collect(), handover }
    }
}

impl From<Holder> for pb::Holder {
    fn from(Holder { incarnation, address, presence, is_newcomer, is_draining }: Holder) -> Self {
        let presence = encode_presence(presence);
        Self { incarnation, address, presence, newcomer: is_newcomer, draining: is_draining }
    }
}

impl TryFrom<pb::Holder> for Holder {
    type Error = Status;

    fn try_from(holder: pb::Holder) -> Result<Self> {
        Ok(Self {
            incarnation: holder.incarnation,
            address: holder.address,
            presence: decode_presence(holder.presence)?,
            is_newcomer: holder.newcomer,
            is_draining: holder.draining,
        })
    }
}
