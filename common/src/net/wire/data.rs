//! The exchange of `server.proto`.

use std::sync::Arc;

use gradmill_proto::cluster::{
    self as pb, attend, command_reply, outcome, push, reply, request, slice_request,
};

use super::types::{decode_spec, encode_spec, enumeration};
use super::{Result, log, malformed, required};
use crate::codec::Codec;
use crate::net::shared::Offer;
use crate::net::{Batch, Credential, MAX_STREAMS};
use crate::optim::{Settings, Step};
use crate::protocol::data::*;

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
    /// Which of its sender's streams to the server it is, and how many there are.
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
        let Sender { job, term, share, rank, incarnation: _ } = opening.sender;
        message.sender = Some(pb::Sender { job, term, share, rank, credential });
        (message.stream, message.streams) = (opening.stream as u32, opening.streams as u32);
        message.shared_memory.clone_from(&opening.offer);
    }
    message
}

/// Reads the first message of a stream, but for its requests.
pub fn decode_opening(message: &pb::Requests) -> Result<Opening> {
    let pb::Sender { job, term, share, rank, credential } = required(message.sender, "sender")?;
    let (stream, streams) = (message.stream as usize, message.streams.max(1) as usize);
    if stream >= streams || streams > MAX_STREAMS {
        return Err(malformed(format_args!("there is no stream {stream} of {streams}")));
    }
    let sender =
        Sender { job, term, share, rank, incarnation: Credential(credential).incarnation() };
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

pub(super) fn encode_slice(SliceId { key, index }: SliceId) -> Option<pb::Slice> {
    Some(pb::Slice { key, index })
}

pub(super) fn decode_slice(slice: Option<pb::Slice>) -> Result<SliceId> {
    required(slice, "slice").map(|pb::Slice { key, index }| SliceId { key, index })
}

fn encode_request(request: Request, optimizers: &mut Vec<Arc<Settings>>) -> request::Kind {
    match request {
        Request::Slice { slice, ticket, priority, op } => {
            let kind = match op {
                SliceOp::Init { spec, value, state_slots } => slice_request::Kind::Init(pb::Init {
                    spec: Some(encode_spec(&spec)),
                    value,
                    state_slots,
                }),
                SliceOp::Push(Push {
                    round,
                    step,
                    position,
                    gradient,
                    form,
                    weight,
                    update,
                    pull,
                    pull_codec,
                }) => {
                    let pull_codec = encode_codec(pull_codec);
                    let form = match form {
                        Form::Dense => None,
                        Form::Rows => Some(push::Form::Rows(pb::Empty {})),
                        Form::Coded(codec) => Some(push::Form::Codec(encode_some_codec(codec))),
                    };
                    let update = Some(encode_update(update, optimizers));
                    slice_request::Kind::Push(pb::Push {
                        round,
                        step,
                        position,
                        weight,
                        pull,
                        update,
                        gradient,
                        form,
                        pull_codec,
                    })
                }
                SliceOp::Pull { codec, before } => {
                    slice_request::Kind::Pull(pb::Pull { codec: encode_codec(codec), before })
                }
                SliceOp::Survey { reach } => slice_request::Kind::Survey(reach),
                SliceOp::Rows { verb: RowVerb::Stage { is_first: true }, payload } => {
                    slice_request::Kind::StageFirstRows(payload)
                }
                SliceOp::Rows { verb: RowVerb::Pull, payload } => {
                    slice_request::Kind::PullRows(payload)
                }
                SliceOp::Rows { verb: RowVerb::Seed, payload } => {
                    slice_request::Kind::SeedRows(payload)
                }
                SliceOp::Rows { verb: RowVerb::Set, payload } => {
                    slice_request::Kind::SetRows(payload)
                }
                SliceOp::Rows { verb: RowVerb::Stage { is_first: false }, payload } => {
                    slice_request::Kind::StageRows(payload)
                }
                SliceOp::Remove => slice_request::Kind::Remove(pb::Empty {}),
            };
            request::Kind::Slice(pb::SliceRequest {
                slice: encode_slice(slice),
                ticket,
                priority,
                kind: Some(kind),
            })
        }
        Request::Release { slice, round, scale } => {
            request::Kind::Release(pb::Release { slice: encode_slice(slice), round, scale })
        }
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
pub(super) fn number_optimizer(
    settings: Arc<Settings>,
    optimizers: &mut Vec<Arc<Settings>>,
) -> u32 {
    if optimizers.last() != Some(&settings) {
        optimizers.push(settings);
    }
    optimizers.len() as u32 - 1
}

pub(super) fn decode_state_slots(slots: u32) -> Result<u32> {
    match slots as usize <= Step::MAX_STATE_SLOTS {
        true => Ok(slots),
        false => Err(malformed(format_args!("no optimizer has {slots} tensors of state"))),
    }
}

fn decode_request(request: request::Kind, optimizers: &[Arc<Settings>]) -> Result<Request> {
    Ok(match request {
        request::Kind::Slice(pb::SliceRequest { slice, ticket, priority, kind }) => {
            let op = match required(kind, "operation")? {
                slice_request::Kind::Init(pb::Init { spec, value, state_slots }) => SliceOp::Init {
                    spec: decode_spec(spec)?,
                    value,
                    state_slots: decode_state_slots(state_slots)?,
                },
                slice_request::Kind::Push(pb::Push {
                    round,
                    step,
                    position,
                    weight,
                    pull,
                    update,
                    gradient,
                    form,
                    pull_codec,
                }) => {
                    let update = decode_update(required(update, "update")?, optimizers)?;
                    let pull_codec = decode_pull_codec(pull_codec)?;
                    let form = match form {
                        None => Form::Dense,
                        Some(push::Form::Rows(_)) => Form::Rows,
                        Some(push::Form::Codec(codec)) => Form::Coded(decode_some_codec(codec)?),
                    };
                    SliceOp::Push(Push {
                        round,
                        step,
                        position,
                        gradient,
                        form,
                        weight,
                        update,
                        pull,
                        pull_codec,
                    })
                }
                slice_request::Kind::Pull(pb::Pull { codec, before }) => {
                    SliceOp::Pull { codec: decode_pull_codec(codec)?, before }
                }
                slice_request::Kind::Survey(reach) => SliceOp::Survey { reach },
                slice_request::Kind::StageFirstRows(payload) => {
                    SliceOp::Rows { verb: RowVerb::Stage { is_first: true }, payload }
                }
                slice_request::Kind::PullRows(payload) => {
                    SliceOp::Rows { verb: RowVerb::Pull, payload }
                }
                slice_request::Kind::SeedRows(payload) => {
                    SliceOp::Rows { verb: RowVerb::Seed, payload }
                }
                slice_request::Kind::SetRows(payload) => {
                    SliceOp::Rows { verb: RowVerb::Set, payload }
                }
                slice_request::Kind::StageRows(payload) => {
                    SliceOp::Rows { verb: RowVerb::Stage { is_first: false }, payload }
                }
                slice_request::Kind::Remove(_) => SliceOp::Remove,
            };
            Request::Slice { slice: decode_slice(slice)?, ticket, priority, op }
        }
        request::Kind::Release(pb::Release { scale: Some(scale), .. })
            if !(0.0..=1.0).contains(&scale) =>
        {
            return Err(malformed(format_args!("{scale} is no clipping factor")));
        }
        request::Kind::Release(pb::Release { slice, round, scale }) => {
            Request::Release { slice: decode_slice(slice)?, round, scale }
        }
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

pub(super) fn encode_outcome(outcome: Outcome) -> Option<pb::Outcome> {
    let kind = match outcome {
        Outcome::Done => return None,
        Outcome::Clipped { squared_norm } => outcome::Kind::Clipped(squared_norm),
        Outcome::Dropped => outcome::Kind::Dropped(pb::Empty {}),
        Outcome::NotFinite { worker } => {
            outcome::Kind::NotFinite(outcome::NotFinite { rank: worker })
        }
        Outcome::Skipped(reason) => outcome::Kind::Skipped(reason),
        Outcome::Rejected(reason) => outcome::Kind::Rejected(reason),
    };
    Some(pb::Outcome { kind: Some(kind) })
}

pub(super) fn decode_outcome(outcome: Option<pb::Outcome>) -> Outcome {
    match outcome.and_then(|outcome| outcome.kind) {
        None => Outcome::Done,
        Some(outcome::Kind::Clipped(squared_norm)) => Outcome::Clipped { squared_norm },
        Some(outcome::Kind::Dropped(_)) => Outcome::Dropped,
        Some(outcome::Kind::NotFinite(culprit)) => Outcome::NotFinite { worker: culprit.rank },
        Some(outcome::Kind::Skipped(reason)) => Outcome::Skipped(reason),
        Some(outcome::Kind::Rejected(reason)) => Outcome::Rejected(reason),
    }
}

fn encode_reply(reply: Reply) -> reply::Kind {
    match reply {
        Reply::Slice { slice, ticket, outcome, value, priority: _ } => {
            let (slice, outcome) = (encode_slice(slice), encode_outcome(outcome));
            reply::Kind::Slice(pb::SliceReply { slice, ticket, outcome, value })
        }
        Reply::Held { slice, ticket, squared_norm } => {
            reply::Kind::Held(pb::Held { slice: encode_slice(slice), ticket, squared_norm })
        }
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
        reply::Kind::Slice(pb::SliceReply { slice, ticket, outcome, value }) => {
            let outcome = decode_outcome(outcome);
            Reply::Slice { slice: decode_slice(slice)?, ticket, priority: 0, outcome, value }
        }
        reply::Kind::Held(pb::Held { slice, ticket, squared_norm }) => {
            Reply::Held { slice: decode_slice(slice)?, ticket, squared_norm }
        }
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
