//! The exchange of `server.proto`.

use std::sync::Arc;

use gradmill_common::codec::Codec;
use gradmill_common::key::MAX_BUCKET_KEYS;
use gradmill_common::optim::{Settings, Step};

use crate::Credential;
use crate::cluster::{
    self as pb, SharedMemory as Offer, attend, bucket_request, command_reply, outcome, push, reply,
    request, sender,
};
use crate::data::{Batch, MAX_STREAMS, *};
use crate::log::wire as log;
use crate::magnitude::Magnitude;
use crate::wire::types::{decode_spec, encode_spec, enumeration};
use crate::wire::{Result, malformed, required};

enumeration!(
    encode_some_codec,
    decode_some_codec,
    Codec,
    pb::Codec,
    [Fp16 = Fp16, Bf16 = Bf16, Int8 = Int8, TwoBit = TwoBit, OneBit = OneBit]
);

fn encode_codec(codec: Option<Codec>) -> i32 {
    codec.map_or(0, encode_some_codec)
}

fn decode_pull_codec(number: i32) -> Result<Option<Codec>> {
    match (number != 0).then(|| decode_some_codec(number)).transpose()? {
        Some(codec) if codec.has_residual() => Err(malformed(format_args!("a pull as {codec}"))),
        codec => Ok(codec),
    }
}

/// What the first message of a stream says.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Opening {
    pub sender: Sender,
    /// Which of its sender's streams to the shard it is, and how many there are.
    pub stream: usize,
    pub streams: usize,
    pub offer: Option<Offer>,
}

/// A worker's message.
pub fn encode_requests(
    batch: Batch<Request>,
    opening: &Opening,
    Credential(credential): Credential,
) -> pb::Requests {
    let mut optimizers = Vec::new();
    let encode = |request| pb::Request { kind: Some(encode_request(request, &mut optimizers)) };
    let requests = batch.parcels.into_iter().map(encode).collect();
    let optimizers = optimizers.iter().map(|settings| (**settings).into()).collect();
    let mut message = pb::Requests { requests, optimizers, ..Default::default() };
    if batch.is_first {
        let Sender { job, term, shard, peer, incarnation: _ } = opening.sender;
        let peer = Some(match peer {
            Peer::Worker(rank) => sender::Peer::Worker(rank),
            Peer::Reader(_) => sender::Peer::Reader(pb::Empty {}),
            Peer::Primary => sender::Peer::Primary(pb::Empty {}),
        });
        message.sender = Some(pb::Sender { job, term, shard, peer, credential });
        (message.stream, message.streams) = (opening.stream as u32, opening.streams as u32);
        message.shared_memory.clone_from(&opening.offer);
    }
    message
}

/// Reads the first message of a stream, but for its requests.
pub fn decode_opening(message: &pb::Requests) -> Result<Opening> {
    let pb::Sender { job, term, shard, peer, credential } = required(message.sender, "sender")?;
    let peer = match required(peer, "peer")? {
        sender::Peer::Worker(rank) => Peer::Worker(rank),
        sender::Peer::Reader(_) => Peer::Reader(0),
        sender::Peer::Primary(_) => Peer::Primary,
    };
    let (stream, streams) = (message.stream as usize, message.streams.max(1) as usize);
    if stream >= streams || streams > MAX_STREAMS {
        return Err(malformed(format_args!("there is no stream {stream} of {streams}")));
    }
    let sender =
        Sender { job, term, shard, peer, incarnation: Credential(credential).incarnation() };
    Ok(Opening { sender, stream, streams, offer: message.shared_memory.clone() })
}

/// The requests of a worker's message.
pub fn decode_requests(message: pb::Requests) -> Result<Vec<Request>> {
    let optimizers =
        message.optimizers.into_iter().map(|optimizer| optimizer.try_into().map(Arc::new));
    let optimizers: Vec<_> = optimizers.collect::<Result<_>>()?;
    let decode =
        |request: pb::Request| decode_request(required(request.kind, "request")?, &optimizers);
    message.requests.into_iter().map(decode).collect()
}

/// A server's message.
pub fn encode_replies(batch: Batch<Reply>) -> pb::Replies {
    let encode = |reply| pb::Reply { kind: Some(encode_reply(reply)) };
    pb::Replies {
        received_bytes: batch.received_bytes,
        replies: batch.parcels.into_iter().map(encode).collect(),
        stowed: None,
    }
}

/// The receipt and the replies.
pub fn decode_replies(message: pb::Replies) -> Result<(u64, Vec<Reply>)> {
    let decode = |reply: pb::Reply| decode_reply(required(reply.kind, "reply")?);
    Ok((message.received_bytes, message.replies.into_iter().map(decode).collect::<Result<_>>()?))
}

pub(crate) fn encode_bucket(BucketId { key, index }: BucketId, keys: u32) -> Option<pb::Bucket> {
    Some(pb::Bucket { key, index, more_keys: keys - 1 })
}

/// Also returns the number of its keys.
pub(crate) fn decode_bucket(bucket: Option<pb::Bucket>) -> Result<(BucketId, u32)> {
    let pb::Bucket { key, index, more_keys } = required(bucket, "bucket")?;
    let is_run = index == 0 && (more_keys as usize) < MAX_BUCKET_KEYS;
    match (more_keys == 0 || is_run) && key < KeyId::MAX - more_keys {
        true => Ok((BucketId { key, index }, more_keys + 1)),
        false => Err(malformed("no bucket has those keys")),
    }
}

fn encode_fragment(Fragment { bucket, ticket, bytes }: Fragment) -> pb::Fragment {
    pb::Fragment { bucket: encode_bucket(bucket, 1), ticket, bytes }
}

fn decode_fragment(pb::Fragment { bucket, ticket, bytes }: pb::Fragment) -> Result<Fragment> {
    Ok(Fragment { bucket: decode_bucket(bucket)?.0, ticket, bytes })
}

fn encode_operation(op: Operation, optimizers: &mut Vec<Arc<Settings>>) -> bucket_request::Kind {
    use bucket_request::Kind;
    match op {
        Operation::Init { spec, value, state_slots } => {
            Kind::Init(pb::Init { spec: Some(encode_spec(&spec)), value, state_slots })
        }
        Operation::Push(push) => Kind::Push(pb::Push {
            round: push.round,
            step: push.step,
            position: push.position,
            weight: push.weight,
            pull: push.pull,
            update: Some(encode_update(push.update, optimizers)),
            gradient: push.gradient,
            form: match push.form {
                Form::Dense => None,
                Form::Rows => Some(push::Form::Rows(pb::Empty {})),
                Form::Coded(codec) => Some(push::Form::Codec(encode_some_codec(codec))),
            },
            magnitude: push.magnitude.as_ref().map(Magnitude::get),
            pull_codec: encode_codec(push.pull_codec),
        }),
        Operation::Pull { codec, before } => {
            Kind::Pull(pb::Pull { codec: encode_codec(codec), before })
        }
        Operation::Survey { reach } => Kind::Survey(reach),
        Operation::Rows { verb: RowVerb::Pull, payload } => Kind::PullRows(payload),
        Operation::Rows { verb: RowVerb::Seed, payload } => Kind::SeedRows(payload),
        Operation::Rows { verb: RowVerb::Set, payload } => Kind::SetRows(payload),
        Operation::Remove => Kind::Remove(pb::Empty {}),
    }
}

fn decode_operation(kind: bucket_request::Kind, optimizers: &[Arc<Settings>]) -> Result<Operation> {
    use bucket_request::Kind;
    Ok(match kind {
        Kind::Init(pb::Init { spec, value, state_slots }) => Operation::Init {
            spec: decode_spec(spec)?,
            value,
            state_slots: decode_state_slots(state_slots)?,
        },
        Kind::Push(push) => Operation::Push(Push {
            round: push.round,
            step: push.step,
            position: push.position,
            gradient: push.gradient,
            form: match push.form {
                None => Form::Dense,
                Some(push::Form::Rows(_)) => Form::Rows,
                Some(push::Form::Codec(codec)) => Form::Coded(decode_some_codec(codec)?),
            },
            magnitude: push.magnitude.map(decode_magnitude).transpose()?.map(Magnitude::Known),
            weight: push.weight,
            update: decode_update(required(push.update, "update")?, optimizers)?,
            pull: push.pull,
            pull_codec: decode_pull_codec(push.pull_codec)?,
        }),
        Kind::Pull(pb::Pull { codec, before }) => {
            Operation::Pull { codec: decode_pull_codec(codec)?, before }
        }
        Kind::Survey(reach) => Operation::Survey { reach },
        Kind::PullRows(payload) => Operation::Rows { verb: RowVerb::Pull, payload },
        Kind::SeedRows(payload) => Operation::Rows { verb: RowVerb::Seed, payload },
        Kind::SetRows(payload) => Operation::Rows { verb: RowVerb::Set, payload },
        Kind::Remove(_) => Operation::Remove,
    })
}

fn decode_magnitude(magnitude: f64) -> Result<f64> {
    if magnitude >= 0.0 {
        Ok(magnitude)
    } else {
        Err(malformed(format_args!("{magnitude} is no magnitude")))
    }
}

fn encode_request(request: Request, optimizers: &mut Vec<Arc<Settings>>) -> request::Kind {
    match request {
        Request::Bucket { bucket, keys, ticket, priority, op } => {
            let (bucket, kind) =
                (encode_bucket(bucket, keys), Some(encode_operation(op, optimizers)));
            request::Kind::Bucket(pb::BucketRequest { bucket, ticket, priority, kind })
        }
        Request::Decision { bucket, round, decision } => {
            let outcome = encode_outcome(match decision {
                Decision::Commit(commit) => Outcome::Committed(commit),
                Decision::Skip(outcome) => outcome,
            });
            request::Kind::Decision(pb::RoundDecision {
                bucket: encode_bucket(bucket, 1),
                round,
                outcome,
            })
        }
        Request::Fragment(fragment) => request::Kind::Fragment(encode_fragment(fragment)),
        Request::Attend { version, attendance } => {
            let rounds = match attendance {
                Attendance::Absent => attend::Rounds::Absent(pb::Empty {}),
                Attendance::From { rounds, position } => attend::Rounds::From(attend::From {
                    rounds: rounds.into_iter().collect(),
                    position,
                }),
                Attendance::Until(unfinished) => attend::Rounds::Until(attend::Until {
                    unfinished: unfinished.into_iter().collect(),
                }),
            };
            request::Kind::Attend(pb::Attend { version, rounds: Some(rounds) })
        }
        Request::Log { term, sequence, entry } => {
            request::Kind::Log(log::encode(term, sequence, *entry, optimizers))
        }
        Request::Command { sequence, recipient, body } => {
            let id = if let Recipient::Controller(id) = recipient { Some(id) } else { None };
            request::Kind::Command(pb::Command { sequence, id, body })
        }
    }
}

fn encode_update(update: Update, optimizers: &mut Vec<Arc<Settings>>) -> push::Update {
    match update {
        Update::Default => push::Update::Default(pb::Empty {}),
        Update::Replace => push::Update::Replace(pb::Empty {}),
        Update::Broadcast => push::Update::Broadcast(pb::Empty {}),
        Update::Optimizer(settings) => {
            push::Update::Optimizer(number_optimizer(settings, optimizers))
        }
    }
}

/// Returns its index in the message's list.
pub(crate) fn number_optimizer(
    settings: Arc<Settings>,
    optimizers: &mut Vec<Arc<Settings>>,
) -> u32 {
    if optimizers.last() != Some(&settings) {
        optimizers.push(settings);
    }
    optimizers.len() as u32 - 1
}

pub(crate) fn decode_state_slots(slots: u32) -> Result<u32> {
    match slots as usize <= Step::MAX_STATE_SLOTS {
        true => Ok(slots),
        false => Err(malformed(format_args!("no optimizer has {slots} tensors of state"))),
    }
}

fn decode_request(request: request::Kind, optimizers: &[Arc<Settings>]) -> Result<Request> {
    Ok(match request {
        request::Kind::Bucket(pb::BucketRequest { bucket, ticket, priority, kind }) => {
            let (bucket, keys) = decode_bucket(bucket)?;
            let op = decode_operation(required(kind, "operation")?, optimizers)?;
            if keys > 1 && !op.suits_runs() {
                return Err(malformed("only a dense, exact push or pull has several keys"));
            }
            Request::Bucket { bucket, keys, ticket, priority, op }
        }
        request::Kind::Decision(pb::RoundDecision { bucket, round, outcome }) => {
            let decision = match decode_outcome(outcome) {
                Outcome::Committed(commit) if (0.0..=1.0).contains(&commit.scale) => {
                    Decision::Commit(commit)
                }
                outcome @ (Outcome::NotFinite { .. } | Outcome::Skipped(_)) => {
                    Decision::Skip(outcome)
                }
                other => return Err(malformed(format_args!("{other:?} is no decision"))),
            };
            Request::Decision { bucket: decode_bucket(bucket)?.0, round, decision }
        }
        request::Kind::Fragment(fragment) => Request::Fragment(decode_fragment(fragment)?),
        request::Kind::Attend(pb::Attend { version, rounds }) => {
            let attendance = match required(rounds, "rounds")? {
                attend::Rounds::Absent(_) => Attendance::Absent,
                attend::Rounds::From(attend::From { rounds, position }) => {
                    Attendance::From { rounds: rounds.into_iter().collect(), position }
                }
                attend::Rounds::Until(until) => {
                    Attendance::Until(until.unfinished.into_iter().collect())
                }
            };
            Request::Attend { version, attendance }
        }
        request::Kind::Log(entry) => log::decode(entry, optimizers)?,
        request::Kind::Command(pb::Command { sequence, id, body }) => {
            let recipient = id.map_or(Recipient::Checkpoints, Recipient::Controller);
            Request::Command { sequence, recipient, body }
        }
    })
}

fn decode_update(update: push::Update, optimizers: &[Arc<Settings>]) -> Result<Update> {
    Ok(match update {
        push::Update::Default(_) => Update::Default,
        push::Update::Replace(_) => Update::Replace,
        push::Update::Broadcast(_) => Update::Broadcast,
        push::Update::Optimizer(index) => {
            Update::Optimizer(required(optimizers.get(index as usize), "optimizer")?.clone())
        }
    })
}

pub(crate) fn encode_outcome(outcome: Outcome) -> Option<pb::Outcome> {
    let kind = match outcome {
        Outcome::Done => return None,
        Outcome::Committed(Commit { scale, bound }) => {
            outcome::Kind::Committed(outcome::Committed { scale, bound })
        }
        Outcome::OutOfRange => outcome::Kind::OutOfRange(pb::Empty {}),
        Outcome::Dropped => outcome::Kind::Dropped(pb::Empty {}),
        Outcome::NotFinite { worker } => {
            outcome::Kind::NotFinite(outcome::NotFinite { rank: worker })
        }
        Outcome::Skipped(reason) => outcome::Kind::Skipped(reason),
        Outcome::Rejected(reason) => outcome::Kind::Rejected(reason),
    };
    Some(pb::Outcome { kind: Some(kind) })
}

pub(crate) fn decode_outcome(outcome: Option<pb::Outcome>) -> Outcome {
    match outcome.and_then(|outcome| outcome.kind) {
        None => Outcome::Done,
        Some(outcome::Kind::Committed(outcome::Committed { scale, bound })) => {
            Outcome::Committed(Commit { scale, bound })
        }
        Some(outcome::Kind::OutOfRange(_)) => Outcome::OutOfRange,
        Some(outcome::Kind::Dropped(_)) => Outcome::Dropped,
        Some(outcome::Kind::NotFinite(culprit)) => Outcome::NotFinite { worker: culprit.rank },
        Some(outcome::Kind::Skipped(reason)) => Outcome::Skipped(reason),
        Some(outcome::Kind::Rejected(reason)) => Outcome::Rejected(reason),
    }
}

fn encode_reply(reply: Reply) -> reply::Kind {
    match reply {
        Reply::Bucket { bucket, keys, ticket, outcome, value, priority: _ } => {
            let (bucket, outcome) = (encode_bucket(bucket, keys), encode_outcome(outcome));
            reply::Kind::Bucket(pb::BucketReply { bucket, ticket, outcome, value, lent: None })
        }
        Reply::Prepared { bucket, ticket, vote: Vote { squared_norms, bound } } => {
            reply::Kind::Prepared(pb::Prepared {
                bucket: encode_bucket(bucket, 1),
                ticket,
                squared_norms,
                bound,
            })
        }
        Reply::Fragment(fragment) => reply::Kind::Fragment(encode_fragment(fragment)),
        Reply::Attended(version) => reply::Kind::Attended(version),
        Reply::Logged { term, next } => reply::Kind::Logged(pb::Logged { term, next }),
        Reply::Command { sequence, result } => {
            let result =
                result.map_or_else(command_reply::Result::Error, command_reply::Result::Body);
            reply::Kind::Command(pb::CommandReply { sequence, result: Some(result) })
        }
        Reply::Failed(failure) => reply::Kind::Failed(failure.into()),
    }
}

fn decode_reply(reply: reply::Kind) -> Result<Reply> {
    Ok(match reply {
        reply::Kind::Bucket(pb::BucketReply { bucket, ticket, outcome, value, .. }) => {
            let ((bucket, keys), outcome) = (decode_bucket(bucket)?, decode_outcome(outcome));
            Reply::Bucket { bucket, keys, ticket, priority: 0, outcome, value }
        }
        reply::Kind::Prepared(pb::Prepared { bucket, ticket, squared_norms, bound }) => {
            Reply::Prepared {
                bucket: decode_bucket(bucket)?.0,
                ticket,
                vote: Vote { squared_norms, bound },
            }
        }
        reply::Kind::Fragment(fragment) => Reply::Fragment(decode_fragment(fragment)?),
        reply::Kind::Attended(version) => Reply::Attended(version),
        reply::Kind::Logged(pb::Logged { term, next }) => Reply::Logged { term, next },
        reply::Kind::Command(pb::CommandReply { sequence, result }) => {
            let result = match required(result, "result")? {
                command_reply::Result::Body(body) => Ok(body),
                command_reply::Result::Error(reason) => Err(reason),
            };
            Reply::Command { sequence, result }
        }
        reply::Kind::Failed(failure) => Reply::Failed(failure.try_into()?),
    })
}
