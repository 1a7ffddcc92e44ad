//! Converts the replies of the `Status` and `AwaitVerdict` methods of `scheduler.proto`.

use std::time::Duration;

use tonic::Status;

use crate::cluster as pb;
use crate::figures::RowCounts;
use crate::status::{JobStatus, MemberState, MemberStatus, Move, Phase, Verdict};
use crate::wire::types::enumeration;
use crate::wire::{Result, decode, decode_all, encode_all, micros};

enumeration!(
    encode_phase,
    decode_phase,
    Phase,
    pb::job_status::Phase,
    [
        Forming = Forming,
        Running = Running,
        Recovering = Recovering,
        Finished = Finished,
        Failed = Failed
    ]
);
enumeration!(
    encode_state,
    decode_state,
    MemberState,
    pb::member_status::State,
    [
        Missing = Missing,
        Alive = Alive,
        Disconnected = Disconnected,
        Leaving = Leaving,
        Left = Left,
        Lost = Lost
    ]
);

impl From<JobStatus> for pb::JobStatus {
    fn from(status: JobStatus) -> Self {
        let RowCounts { stored, admitted, evicted, refused } = status.rows;
        let member = |member: MemberStatus| pb::MemberStatus {
            node: Some(member.node.into()),
            state: encode_state(member.state),
            address: member.address,
            process: member.process,
            silent_micros: micros(member.silent),
            bytes: member.bytes,
            shards: member.shards,
            parts: member.parts,
        };
        Self {
            phase: encode_phase(status.phase),
            failure: status.failure,
            members: status.members.into_iter().map(member).collect(),
            waits: encode_all(status.waits),
            keys: status.keys,
            replicas_missing: status.replicas_missing,
            expects_replacements: status.expects_replacements,
            rows: Some(pb::RowCounts { stored, admitted, evicted, refused }),
            moves: status
                .moves
                .iter()
                .map(|&Move { shard, from, to }| pb::Move { shard, from, to })
                .collect(),
            idle_micros: micros(status.idle),
        }
    }
}

impl TryFrom<pb::JobStatus> for JobStatus {
    type Error = Status;

    fn try_from(status: pb::JobStatus) -> Result<Self> {
        let pb::RowCounts { stored, admitted, evicted, refused } = status.rows.unwrap_or_default();
        let member = |member: pb::MemberStatus| {
            Ok(MemberStatus {
                node: decode(member.node, "node")?,
                state: decode_state(member.state)?,
                address: member.address,
                process: member.process,
                silent: Duration::from_micros(member.silent_micros),
                bytes: member.bytes,
                shards: member.shards,
                parts: member.parts,
            })
        };
        Ok(Self {
            phase: decode_phase(status.phase)?,
            failure: status.failure,
            members: status.members.into_iter().map(member).collect::<Result<_>>()?,
            waits: decode_all(status.waits)?,
            keys: status.keys,
            replicas_missing: status.replicas_missing,
            expects_replacements: status.expects_replacements,
            rows: RowCounts { stored, admitted, evicted, refused },
            moves: status
                .moves
                .iter()
                .map(|&pb::Move { shard, from, to }| Move { shard, from, to })
                .collect(),
            idle: Duration::from_micros(status.idle_micros),
        })
    }
}

impl From<Verdict> for pb::Verdict {
    fn from(Verdict { failure, absent }: Verdict) -> Self {
        Self { failure: failure.map(Into::into), absent: encode_all(absent) }
    }
}

impl TryFrom<pb::Verdict> for Verdict {
    type Error = Status;

    fn try_from(pb::Verdict { failure, absent }: pb::Verdict) -> Result<Self> {
        Ok(Self {
            failure: failure.map(TryInto::try_into).transpose()?,
            absent: decode_all(absent)?,
        })
    }
}
