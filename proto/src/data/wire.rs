//! Converts the messages of an exchange in `server.proto`.

use crate::Credential;
use crate::bucket::wire::{
    Optimizers, decode_bucket, decode_form, decode_magnitude, decode_outcome, decode_pull_codec,
    decode_state_slots, encode_bucket, encode_codec, encode_form, encode_outcome,
};
use crate::cluster::{
    self as pb, SharedMemory, attend, bucket_request, command_reply, pull, reply, request, sender,
};
use crate::collective::wire as collective;
use crate::data::*;
use crate::log::wire as log;
use crate::magnitude::Magnitude;
use crate::step::wire::{self as step, decode_count, decode_series, encode_series};
use crate::wire::types::{decode_spec, encode_spec};
use crate::wire::{Result, malformed, required};

/// What the first message of a stream says.
#[derive(Debug, Clone)]
pub struct Opening {
    /// Who opens the stream.
    pub sender: Sender,
    /// The index of this stream among its sender's streams to the shard.
    pub stream: usize,
    /// How many streams the sender has to the shard.
    pub streams: usize,
    /// The shared memory that the sender offers, if any.
    pub offer: Option<SharedMemory>,
}

/// Encodes a message to a shard. The first message of a stream also carries `opening` and the
/// credential.
pub fn encode_requests(
    batch: Batch<Request>,
    opening: &Opening,
    Credential(credential): Credential,
) -> pb::Requests {
    let mut optimizers = Optimizers::default();
    let encode = |request| pb::Request { kind: Some(encode_request(request, &mut optimizers)) };
    let requests = batch.parcels.into_iter().map(encode).collect();
    let optimizers = optimizers.into_list();
    let mut message = pb::Requests { requests, optimizers, ..Default::default() };
    if batch.is_first {
        let Sender { job, term, shard, peer, incarnation: _ } = opening.sender;
        let peer = Some(match peer {
            Peer::Worker(rank) => sender::Peer::Worker(rank),
            Peer::Reader(_) => sender::Peer::Reader(pb::Empty {}),
            Peer::Primary => sender::Peer::Primary(pb::Empty {}),
        });
        message.sender = Some(pb::Sender { job, term, shard, peer, credential });
        message.stream = opening.stream as u32;
        message.streams = opening.streams as u32;
        message.shared_memory.clone_from(&opening.offer);
    }
    message
}

/// Decodes the first message of a stream, apart from its requests.
pub fn decode_opening(message: &pb::Requests) -> Result<Opening> {
    let pb::Sender { job, term, shard, peer, credential } = required(message.sender, "sender")?;
    let peer = match required(peer, "peer")? {
        sender::Peer::Worker(rank) => Peer::Worker(rank),
        sender::Peer::Reader(_) => Peer::Reader(0),
        sender::Peer::Primary(_) => Peer::Primary,
    };
    let stream = message.stream as usize;
    let streams = message.streams.max(1) as usize;
    if stream >= streams || streams > MAX_STREAMS {
        return Err(malformed(format_args!("there is no stream {stream} of {streams}")));
    }
    let sender =
        Sender { job, term, shard, peer, incarnation: Credential(credential).incarnation() };
    Ok(Opening { sender, stream, streams, offer: message.shared_memory.clone() })
}

/// Decodes the requests of a message to a shard.
pub fn decode_requests(message: pb::Requests) -> Result<Vec<Request>> {
    let optimizers = Optimizers::from_list(message.optimizers)?;
    let decode =
        |request: pb::Request| decode_request(required(request.kind, "request")?, &optimizers);
    message.requests.into_iter().map(decode).collect()
}

/// Encodes a message from a shard.
pub fn encode_replies(batch: Batch<Reply>) -> pb::Replies {
    let mut optimizers = Optimizers::default();
    let encode = |reply| pb::Reply { kind: Some(encode_reply(reply, &mut optimizers)) };
    pb::Replies {
        received_bytes: batch.received_bytes,
        replies: batch.parcels.into_iter().map(encode).collect(),
        stowed: None,
        optimizers: optimizers.into_list(),
    }
}

/// Decodes a message from a shard into its receipt and its replies.
pub fn decode_replies(message: pb::Replies) -> Result<(u64, Vec<Reply>)> {
    let optimizers = Optimizers::from_list(message.optimizers)?;
    let decode = |reply: pb::Reply| decode_reply(required(reply.kind, "reply")?, &optimizers);
    let replies = message.replies.into_iter().map(decode).collect::<Result<_>>()?;
    Ok((message.received_bytes, replies))
}

fn encode_fragment(Fragment { bucket, ticket, bytes }: Fragment) -> pb::Fragment {
    pb::Fragment { bucket: encode_bucket(bucket, 1), ticket, bytes }
}

fn decode_fragment(pb::Fragment { bucket, ticket, bytes }: pb::Fragment) -> Result<Fragment> {
    Ok(Fragment { bucket: decode_bucket(bucket)?.0, ticket, bytes })
}

fn encode_operation(op: Operation, optimizers: &mut Optimizers) -> bucket_request::Kind {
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
            update: Some(optimizers.encode(push.update)),
            gradient: push.gradient,
            form: encode_form(push.form),
            magnitude: push.magnitude.as_ref().map(Magnitude::get),
            pull_codec: encode_codec(push.pull_codec),
        }),
        Operation::Pull { codec, when } => {
            Kind::Pull(pb::Pull { codec: encode_codec(codec), when: encode_when(when, optimizers) })
        }
        Operation::Survey { min_rounds } => Kind::Survey(min_rounds),
        Operation::Rows { verb, payload, magnitude, when } => {
            let earlier =
                encode_when(when, optimizers).map(|when| pb::Pull { codec: 0, when: Some(when) });
            Kind::Rows(pb::RowRequest { verb: verb.into(), payload, magnitude, earlier })
        }
        Operation::Remove => Kind::Remove(pb::Empty {}),
    }
}

fn decode_operation(kind: bucket_request::Kind, optimizers: &Optimizers) -> Result<Operation> {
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
            form: decode_form(push.form)?,
            magnitude: push.magnitude.map(decode_magnitude).transpose()?.map(Magnitude::Known),
            weight: push.weight,
            update: optimizers.decode(required(push.update, "update")?)?,
            pull: push.pull,
            pull_codec: decode_pull_codec(push.pull_codec)?,
        }),
        Kind::Pull(pb::Pull { codec, when }) => Operation::Pull {
            codec: decode_pull_codec(codec)?,
            when: decode_when(when, optimizers)?,
        },
        Kind::Survey(min_rounds) => Operation::Survey { min_rounds },
        Kind::Rows(request) => {
            let verb = Some(request.verb()).filter(|&verb| verb != RowVerb::Unspecified);
            let pb::RowRequest { payload, magnitude, earlier, .. } = request;
            let when = decode_when(earlier.and_then(|pull| pull.when), optimizers)?;
            Operation::Rows { verb: required(verb, "verb")?, payload, magnitude, when }
        }
        Kind::Remove(_) => Operation::Remove,
    })
}

fn encode_when(when: When, optimizers: &mut Optimizers) -> Option<pull::When> {
    Some(match when {
        When::Now => return None,
        When::Held(hold) => pull::When::Held(hold),
        When::BeforeRound(round) => pull::When::BeforeRound(round),
        When::BeforeSteps(steps) => {
            pull::When::BeforeSteps(pull::Steps { steps: steps.into_iter().collect() })
        }
        When::After { series, attempt, assumed } => pull::When::After(pull::AfterAttempt {
            series: encode_series(series),
            attempt,
            assumed: assumed.map(|update| optimizers.encode(update)),
        }),
    })
}

fn decode_when(when: Option<pull::When>, optimizers: &Optimizers) -> Result<When> {
    Ok(match when {
        None => When::Now,
        Some(pull::When::Held(hold)) => When::Held(hold),
        Some(pull::When::BeforeRound(round)) => When::BeforeRound(round),
        Some(pull::When::BeforeSteps(pull::Steps { steps })) => {
            When::BeforeSteps(steps.into_iter().collect())
        }
        Some(pull::When::After(pull::AfterAttempt { series, attempt, assumed })) => When::After {
            series: decode_series(series)?,
            attempt,
            assumed: assumed.map(|update| optimizers.decode(update)).transpose()?,
        },
    })
}

fn encode_request(request: Request, optimizers: &mut Optimizers) -> request::Kind {
    match request {
        Request::Bucket { bucket, keys, ticket, priority, op } => {
            let bucket = encode_bucket(bucket, keys);
            let kind = Some(encode_operation(op, optimizers));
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
        Request::Step { series, attempt, request } => request::Kind::Step(pb::StepRequest {
            series: encode_series(series),
            attempt,
            kind: Some(step::encode_request(request, optimizers)),
        }),
        Request::Segment(request) => request::Kind::Segment(collective::encode_request(request)),
        Request::Journal(request) => request::Kind::Journal(*request),
        Request::Version(request) => request::Kind::Version(*request),
        Request::Finished { group, below } => {
            request::Kind::Finished(pb::Finished { group, below })
        }
        Request::Linger => request::Kind::Linger(pb::Empty {}),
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

fn decode_request(request: request::Kind, optimizers: &Optimizers) -> Result<Request> {
    Ok(match request {
        request::Kind::Bucket(pb::BucketRequest { bucket, ticket, priority, kind }) => {
            let (bucket, keys) = decode_bucket(bucket)?;
            let op = decode_operation(required(kind, "operation")?, optimizers)?;
            if keys > 1 && !op.supports_runs() {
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
        request::Kind::Step(pb::StepRequest { series, attempt, kind }) => Request::Step {
            series: decode_series(series)?,
            attempt,
            request: step::decode_request(required(kind, "request")?, optimizers)?,
        },
        request::Kind::Segment(request) => Request::Segment(collective::decode_request(request)?),
        request::Kind::Journal(request) => Request::Journal(Box::new(request)),
        request::Kind::Version(request) => Request::Version(Box::new(request)),
        request::Kind::Finished(pb::Finished { group, below }) => {
            Request::Finished { group, below }
        }
        request::Kind::Linger(_) => Request::Linger,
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
        request::Kind::Log(message) => Request::Log {
            term: message.term,
            sequence: message.sequence,
            entry: Box::new(log::decode(message, optimizers)?),
        },
        request::Kind::Command(pb::Command { sequence, id, body }) => {
            let recipient = id.map_or(Recipient::Checkpoints, Recipient::Controller);
            Request::Command { sequence, recipient, body }
        }
    })
}

fn encode_reply(reply: Reply, optimizers: &mut Optimizers) -> reply::Kind {
    match reply {
        Reply::Bucket { bucket, keys, ticket, outcome, value, priority: _ } => {
            let bucket = encode_bucket(bucket, keys);
            let outcome = encode_outcome(outcome);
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
        Reply::Step { series, attempt, reply } => reply::Kind::Step(pb::StepReply {
            series: encode_series(series),
            attempt,
            kind: Some(step::encode_reply(reply, optimizers)),
        }),
        Reply::Journal(reply) => reply::Kind::Journal(*reply),
        Reply::Version(reply) => reply::Kind::Version(*reply),
        Reply::Segment(id, reply) => reply::Kind::Segment(collective::encode_reply(id, reply)),
        Reply::AllLeaving => reply::Kind::AllLeaving(pb::Empty {}),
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

fn decode_reply(reply: reply::Kind, optimizers: &Optimizers) -> Result<Reply> {
    Ok(match reply {
        reply::Kind::Bucket(pb::BucketReply { bucket, ticket, outcome, value, .. }) => {
            let (bucket, keys) = decode_bucket(bucket)?;
            let outcome = decode_outcome(outcome);
            Reply::Bucket { bucket, keys, ticket, priority: 0, outcome, value }
        }
        reply::Kind::Prepared(pb::Prepared { bucket, ticket, squared_norms, bound }) => {
            Reply::Prepared {
                bucket: decode_bucket(bucket)?.0,
                ticket,
                vote: Vote { squared_norms, bound },
            }
        }
        reply::Kind::Step(pb::StepReply { series, attempt, kind }) => Reply::Step {
            series: decode_series(series)?,
            attempt: decode_count(attempt)?,
            reply: step::decode_reply(required(kind, "reply")?, optimizers)?,
        },
        reply::Kind::Journal(reply) => Reply::Journal(Box::new(reply)),
        reply::Kind::Version(reply) => Reply::Version(Box::new(reply)),
        reply::Kind::Segment(reply) => {
            let (id, reply) = collective::decode_reply(reply)?;
            Reply::Segment(id, reply)
        }
        reply::Kind::AllLeaving(_) => Reply::AllLeaving,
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
