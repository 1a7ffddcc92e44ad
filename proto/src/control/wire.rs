//! Converts the messages of a session in `scheduler.proto`.

use std::time::Duration;

use tonic::Status;

use crate::Credential;
use crate::cluster::{
    self as pb, answer, key_record, scheduler_request, to_node, to_scheduler, view,
};
use crate::control::*;
use crate::job::LogId;
use crate::job::wire::{decode_policy, encode_policy};
use crate::wire::types::{decode_role, decode_spec, encode_role, encode_spec, enumeration};
use crate::wire::{Result, decode, decode_all, encode_all, malformed, micros, required};

/// Encodes a node's message. A `Hello` carries `credential` in place of its incarnation.
pub fn encode_to_scheduler(message: ToScheduler, credential: Credential) -> pb::ToScheduler {
    use to_scheduler::Kind;
    let kind = match message {
        ToScheduler::Hello(hello) => Kind::Hello(pb::Hello {
            version: pb::VERSION,
            role: encode_role(hello.role),
            reader: hello.is_reader,
            job_name: hello.job_name,
            rank: hello.rank,
            preferred_rank: hello.preferred_rank,
            credential: credential.0,
            recovery_report: hello.recovery_report.map(|report| (*report).into()),
            replicas: hello.replicas,
            on_worker_loss: hello.on_worker_loss.map(encode_policy),
            num_workers: hello.num_workers,
            num_servers: hello.num_servers,
            max_workers: hello.max_workers,
            max_servers: hello.max_servers,
            memory_limit: hello.memory_limit,
            address: hello.address,
            threads: hello.threads,
            cores: hello.cores,
            process: hello.process,
        }),
        ToScheduler::Heartbeat(activity) => Kind::Heartbeat(pb::Heartbeat {
            progress: activity.progress,
            waits: encode_all(activity.waits),
            call: activity.call,
            blocked_on: activity.blocked_on,
            parked: activity.parked.into_iter().collect(),
            shard_bytes: activity.shard_bytes.into_iter().collect(),
            epoch: activity.epoch,
        }),
        ToScheduler::Request { id, request } => {
            Kind::Request(pb::SchedulerRequest { id, kind: Some(encode_request(request)) })
        }
        ToScheduler::Figures(figures) => {
            Kind::Figures(serde_json::to_vec(&figures).unwrap_or_default().into())
        }
        ToScheduler::Bye => Kind::Bye(pb::Empty {}),
        ToScheduler::Recall(records) => {
            Kind::Recall(pb::KeyRecords { records: encode_all(records) })
        }
    };
    pb::ToScheduler { kind: Some(kind) }
}

impl TryFrom<pb::ToScheduler> for ToScheduler {
    type Error = Status;

    fn try_from(message: pb::ToScheduler) -> Result<Self> {
        use to_scheduler::Kind;
        Ok(match required(message.kind, "kind")? {
            Kind::Hello(pb::Hello { version, .. }) if version != pb::VERSION => {
                return Err(Status::failed_precondition(format!(
                    "it speaks protocol {version}, and the scheduler {}; run one release of \
                     gradmill on all nodes",
                    pb::VERSION
                )));
            }
            Kind::Hello(hello) => Self::Hello(Hello {
                role: decode_role(hello.role)?,
                is_reader: hello.reader,
                job_name: hello.job_name,
                rank: hello.rank,
                preferred_rank: hello.preferred_rank,
                incarnation: Credential(hello.credential).incarnation(),
                recovery_report: hello
                    .recovery_report
                    .map(RecoveryReport::try_from)
                    .transpose()?
                    .map(Box::new),
                replicas: hello.replicas,
                on_worker_loss: hello.on_worker_loss.map(decode_policy).transpose()?,
                num_workers: hello.num_workers,
                num_servers: hello.num_servers,
                max_workers: hello.max_workers,
                max_servers: hello.max_servers,
                memory_limit: hello.memory_limit,
                address: hello.address,
                threads: hello.threads,
                cores: hello.cores,
                process: hello.process,
            }),
            Kind::Heartbeat(beat) => Self::Heartbeat(Activity {
                progress: beat.progress,
                waits: decode_all(beat.waits)?,
                call: beat.call,
                blocked_on: beat.blocked_on,
                parked: beat.parked.into_iter().collect(),
                shard_bytes: beat.shard_bytes.into_iter().collect(),
                epoch: beat.epoch,
            }),
            Kind::Request(pb::SchedulerRequest { id, kind }) => {
                Self::Request { id, request: decode_request(required(kind, "ask")?)? }
            }
            Kind::Figures(json) => Self::Figures(serde_json::from_slice(&json).map_err(malformed)?),
            Kind::Bye(_) => Self::Bye,
            Kind::Recall(keys) => Self::Recall(decode_all(keys.records)?),
        })
    }
}

impl From<ToNode> for pb::ToNode {
    fn from(message: ToNode) -> Self {
        use to_node::Kind;
        let silence = |(node, silent): (gradmill_common::node::NodeId, _)| pb::Silence {
            node: Some(node.into()),
            micros: micros(silent),
        };
        let kind = match message {
            ToNode::View(view) => Kind::View(pb::View { phase: Some(encode_view(view)) }),
            ToNode::HeartbeatReply(reply) => Kind::HeartbeatReply(pb::HeartbeatReply {
                idle_micros: micros(reply.idle),
                waits: encode_all(reply.waits),
                silent: reply.silent.into_iter().map(silence).collect(),
            }),
            ToNode::Answer { id, answer } => {
                Kind::Answer(pb::Answer { id, kind: Some(encode_answer(answer)) })
            }
            ToNode::Refusal(reason) => Kind::Refusal(reason),
            ToNode::Probe => Kind::Probe(pb::Empty {}),
            ToNode::Keep(records) => Kind::Keep(pb::KeyRecords { records: encode_all(records) }),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<pb::ToNode> for ToNode {
    type Error = Status;

    fn try_from(message: pb::ToNode) -> Result<Self> {
        use to_node::Kind;
        let silence = |each: pb::Silence| {
            Ok((decode(each.node, "node")?, Duration::from_micros(each.micros)))
        };
        Ok(match required(message.kind, "kind")? {
            Kind::View(view) => Self::View(decode_view(required(view.phase, "phase")?)?),
            Kind::HeartbeatReply(reply) => Self::HeartbeatReply(HeartbeatReply {
                idle: Duration::from_micros(reply.idle_micros),
                waits: decode_all(reply.waits)?,
                silent: reply.silent.into_iter().map(silence).collect::<Result<_>>()?,
            }),
            Kind::Answer(pb::Answer { id, kind }) => {
                Self::Answer { id, answer: decode_answer(required(kind, "answer")?)? }
            }
            Kind::Refusal(reason) => Self::Refusal(reason),
            Kind::Probe(_) => Self::Probe,
            Kind::Keep(keys) => Self::Keep(decode_all(keys.records)?),
        })
    }
}

impl From<Wait> for pb::Wait {
    fn from(Wait { waiting, awaited, what, duration }: Wait) -> Self {
        Self {
            waiting: encode_all(waiting),
            awaited: encode_all(awaited),
            what,
            micros: micros(duration),
        }
    }
}

impl TryFrom<pb::Wait> for Wait {
    type Error = Status;

    fn try_from(pb::Wait { waiting, awaited, what, micros }: pb::Wait) -> Result<Self> {
        let duration = Duration::from_micros(micros);
        Ok(Self { waiting: decode_all(waiting)?, awaited: decode_all(awaited)?, what, duration })
    }
}

fn encode_view(view: View) -> view::Phase {
    match view {
        View::Forming { missing } => {
            view::Phase::Forming(pb::Forming { missing: encode_all(missing) })
        }
        View::Running(job) => view::Phase::Running(job.into()),
        View::Recovering => view::Phase::Recovering(pb::Empty {}),
        View::Expelled(reason) => view::Phase::Expelled(reason),
        View::Finished => view::Phase::Finished(pb::Empty {}),
        View::Failed(failure) => view::Phase::Failed(failure.into()),
    }
}

fn decode_view(phase: view::Phase) -> Result<View> {
    Ok(match phase {
        view::Phase::Forming(forming) => View::Forming { missing: decode_all(forming.missing)? },
        view::Phase::Running(job) => View::Running(job.try_into()?),
        view::Phase::Recovering(_) => View::Recovering,
        view::Phase::Expelled(reason) => View::Expelled(reason),
        view::Phase::Finished(_) => View::Finished,
        view::Phase::Failed(failure) => View::Failed(failure.try_into()?),
    })
}

fn encode_request(request: SchedulerRequest) -> scheduler_request::Kind {
    match request {
        SchedulerRequest::Register { call, specs } => {
            scheduler_request::Kind::Register(pb::KeySpecs {
                call,
                keys: specs.iter().map(|spec| encode_spec(spec)).collect(),
            })
        }
        SchedulerRequest::Publish(ids) => scheduler_request::Kind::Publish(pb::KeyIds { ids }),
        SchedulerRequest::Withdraw { ids, reason } => {
            scheduler_request::Kind::Withdraw(pb::Withdraw { ids, reason })
        }
        SchedulerRequest::Barrier(barrier) => scheduler_request::Kind::Barrier(barrier.into()),
        SchedulerRequest::Pass(barrier) => scheduler_request::Kind::Pass(barrier.into()),
        SchedulerRequest::Suspect { incarnation, cause } => {
            scheduler_request::Kind::Suspect(pb::Suspect { incarnation, cause })
        }
        SchedulerRequest::Copied { shard, log: LogId { backup, term } } => {
            scheduler_request::Kind::Copied(pb::Copied { shard, backup, term })
        }
        SchedulerRequest::Yielded { shard, epoch } => {
            scheduler_request::Kind::Yielded(pb::Yielded { shard, epoch })
        }
        SchedulerRequest::ListKeys { from } => scheduler_request::Kind::ListKeys(from),
        SchedulerRequest::Leaving => scheduler_request::Kind::Leaving(pb::Empty {}),
        SchedulerRequest::Left => scheduler_request::Kind::Left(pb::Empty {}),
        SchedulerRequest::Fail(failure) => scheduler_request::Kind::Fail(failure.into()),
    }
}

fn decode_request(request: scheduler_request::Kind) -> Result<SchedulerRequest> {
    Ok(match request {
        scheduler_request::Kind::Register(pb::KeySpecs { keys, call }) => {
            SchedulerRequest::Register {
                call,
                specs: keys.into_iter().map(Some).map(decode_spec).collect::<Result<_>>()?,
            }
        }
        scheduler_request::Kind::Publish(keys) => SchedulerRequest::Publish(keys.ids),
        scheduler_request::Kind::Withdraw(pb::Withdraw { ids, reason }) => {
            SchedulerRequest::Withdraw { ids, reason }
        }
        scheduler_request::Kind::Barrier(barrier) => SchedulerRequest::Barrier(barrier.into()),
        scheduler_request::Kind::Pass(barrier) => SchedulerRequest::Pass(barrier.into()),
        scheduler_request::Kind::Suspect(pb::Suspect { incarnation, cause }) => {
            SchedulerRequest::Suspect { incarnation, cause }
        }
        scheduler_request::Kind::Copied(pb::Copied { shard, backup, term }) => {
            SchedulerRequest::Copied { shard, log: LogId { backup, term } }
        }
        scheduler_request::Kind::Yielded(pb::Yielded { shard, epoch }) => {
            SchedulerRequest::Yielded { shard, epoch }
        }
        scheduler_request::Kind::ListKeys(from) => SchedulerRequest::ListKeys { from },
        scheduler_request::Kind::Leaving(_) => SchedulerRequest::Leaving,
        scheduler_request::Kind::Left(_) => SchedulerRequest::Left,
        scheduler_request::Kind::Fail(failure) => SchedulerRequest::Fail(failure.try_into()?),
    })
}

fn encode_answer(answer: Answer) -> answer::Kind {
    let placement = |Placement { id, shards, owned }| pb::Placement { id, shards, owned };
    match answer {
        Answer::Done => answer::Kind::Done(pb::Empty {}),
        Answer::Placed(keys) => {
            answer::Kind::Placed(pb::Placements { keys: keys.into_iter().map(placement).collect() })
        }
        Answer::Listed(keys) => {
            let (specs, keys) = keys
                .into_iter()
                .map(|(spec, placed)| (encode_spec(&spec), placement(placed)))
                .unzip();
            answer::Kind::Listed(pb::Listing { specs, placements: keys })
        }
        Answer::Conflict { owner, expected, got } => answer::Kind::Conflict(pb::Conflict {
            owner,
            expected: Some(encode_spec(&expected)),
            got: Some(encode_spec(&got)),
        }),
        Answer::Withdrawn { spec, reason } => {
            answer::Kind::Withdrawn(pb::Withdrawn { spec: Some(encode_spec(&spec)), reason })
        }
        Answer::Refused(reason) => answer::Kind::Refused(reason),
        Answer::Reached(barrier) => answer::Kind::Reached(barrier.into()),
    }
}

fn decode_answer(answer: answer::Kind) -> Result<Answer> {
    let placement = |pb::Placement { id, shards, owned }| Placement { id, shards, owned };
    Ok(match answer {
        answer::Kind::Done(_) => Answer::Done,
        answer::Kind::Placed(placed) => {
            Answer::Placed(placed.keys.into_iter().map(placement).collect())
        }
        answer::Kind::Listed(pb::Listing { specs, placements }) => {
            let key = |(spec, placed)| Ok((decode_spec(Some(spec))?, placement(placed)));
            Answer::Listed(specs.into_iter().zip(placements).map(key).collect::<Result<_>>()?)
        }
        answer::Kind::Conflict(pb::Conflict { owner, expected, got }) => {
            Answer::Conflict { owner, expected: decode_spec(expected)?, got: decode_spec(got)? }
        }
        answer::Kind::Withdrawn(pb::Withdrawn { spec, reason }) => {
            Answer::Withdrawn { spec: decode_spec(spec)?, reason }
        }
        answer::Kind::Refused(reason) => Answer::Refused(reason),
        answer::Kind::Reached(barrier) => Answer::Reached(barrier.into()),
    })
}

enumeration!(
    encode_closing_state,
    decode_closing_state,
    ClosingState,
    pb::recovery_report::ClosingState,
    [Present = Present, Leaving = Leaving, Left = Left]
);

impl From<RecoveryReport> for pb::RecoveryReport {
    fn from(
        RecoveryReport { job, reached, closing_state, departed, keys }: RecoveryReport,
    ) -> Self {
        Self {
            job: Some(job.into()),
            reached: reached.map(Into::into),
            closing_state: encode_closing_state(closing_state),
            departed: departed.into_iter().collect(),
            keys: keys as u64,
        }
    }
}

impl TryFrom<pb::RecoveryReport> for RecoveryReport {
    type Error = Status;

    fn try_from(report: pb::RecoveryReport) -> Result<Self> {
        Ok(Self {
            job: decode(report.job, "job")?,
            reached: report.reached.map(Into::into),
            closing_state: decode_closing_state(report.closing_state)?,
            departed: report.departed.into_iter().collect(),
            keys: report.keys as usize,
        })
    }
}

impl From<BarrierId> for pb::BarrierId {
    fn from(BarrierId { position, count }: BarrierId) -> Self {
        Self { position, count }
    }
}

impl From<pb::BarrierId> for BarrierId {
    fn from(pb::BarrierId { position, count }: pb::BarrierId) -> Self {
        Self { position, count }
    }
}

impl From<KeyRecord> for pb::KeyRecord {
    fn from(KeyRecord { id, spec, shards, owner, state }: KeyRecord) -> Self {
        let state = match state {
            KeyState::Placed => None,
            KeyState::Published(place) => Some(key_record::State::Published(place)),
            KeyState::Withdrawn => Some(key_record::State::Withdrawn(pb::Empty {})),
        };
        let placement = Some(pb::Placement { id, shards, owned: false });
        Self { spec: Some(encode_spec(&spec)), placement, owner, state }
    }
}

impl TryFrom<pb::KeyRecord> for KeyRecord {
    type Error = Status;

    fn try_from(pb::KeyRecord { spec, placement, owner, state }: pb::KeyRecord) -> Result<Self> {
        let pb::Placement { id, shards, .. } = required(placement, "placement")?;
        let state = match state {
            None => KeyState::Placed,
            Some(key_record::State::Published(place)) => KeyState::Published(place),
            Some(key_record::State::Withdrawn(_)) => KeyState::Withdrawn,
        };
        Ok(Self { id, spec: decode_spec(spec)?, shards, owner, state })
    }
}
