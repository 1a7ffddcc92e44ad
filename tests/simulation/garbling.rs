//! Fuzzes the protocol. A message of a running job is encoded, mutated and decoded again, so a bad
//! message that passes the decoder's checks reaches a node in a realistic state.

use std::time::Duration;

use gradmill_net::member;
use gradmill_proto::control::{ToScheduler, encode_to_scheduler};
use gradmill_proto::data::{
    Batch, Opening, Reply, Request, Sender, decode_replies, decode_requests, encode_replies,
    encode_requests,
};
use gradmill_proto::job::JobView;
use gradmill_proto::{Credential, cluster as pb};
use gradmill_scheduler as scheduler;
use gradmill_server::{self as server, ShardEvent};
use gradmill_worker::client;
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};

use crate::world::Input;

/// How long a garbled job is simulated. It may stall, and there is no need to wait for its timeout.
pub const GARBLED_TIME: Duration = Duration::from_secs(12);

/// Boundary values to put in numeric fields.
const EDGES: [u64; 12] = [
    0,
    1,
    2,
    5,
    1 << 20,
    1 << 31,
    u32::MAX as u64 - 1,
    u32::MAX as u64,
    1 << 62,
    f64::INFINITY.to_bits(),
    u64::MAX - 1,
    u64::MAX,
];

/// Mutates the message in `input`. Returns `None` if the decoder refuses the result as malformed.
pub fn garble(input: Input, rng: &mut impl Rng) -> Option<Input> {
    Some(match input {
        Input::Scheduler(scheduler::Event::Received(link, sent)) => {
            let encoded = encode_to_scheduler(sent.clone(), Credential(0));
            let mut received = mutated(encoded, rng)?.try_into().ok()?;
            if let (ToScheduler::Hello(sent), ToScheduler::Hello(received)) = (sent, &mut received)
            {
                received.incarnation = sent.incarnation;
            }
            Input::Scheduler(scheduler::Event::Received(link, received))
        }
        Input::Member(member::Event::Received(sent)) => Input::Member(member::Event::Received(
            mutated(pb::ToNode::from(sent), rng)?.try_into().ok()?,
        )),
        Input::Server(server::Event::Shard(shard, ShardEvent::Request(rank, sent))) => {
            Input::shard(shard, ShardEvent::Request(rank, request(sent, rng)?))
        }
        Input::Server(server::Event::Shard(shard, ShardEvent::BackupReplied(backup, sent))) => {
            Input::shard(shard, ShardEvent::BackupReplied(backup, reply(sent, rng)?))
        }
        Input::Client(client::Event::Reply(shard, sent)) => {
            Input::Client(client::Event::Reply(shard, reply(sent, rng)?))
        }
        other => other,
    })
}

fn batch<P>(parcel: P) -> Batch<P> {
    Batch { parcels: vec![parcel], received_bytes: 0, is_first: false }
}

fn request(sent: Request, rng: &mut impl Rng) -> Option<Request> {
    let opening = Opening {
        sender: Sender::worker(&JobView::default(), 0),
        stream: 0,
        streams: 1,
        offer: None,
    };
    let encoded = encode_requests(batch(sent), &opening, Credential(0));
    decode_requests(mutated(encoded, rng)?).ok()?.pop()
}

fn reply(sent: Reply, rng: &mut impl Rng) -> Option<Reply> {
    decode_replies(mutated(encode_replies(batch(sent)), rng)?).ok()?.1.pop()
}

fn mutated<M: Message + Default>(message: M, rng: &mut impl Rng) -> Option<M> {
    M::decode(&mutate(&message.encode_to_vec(), rng)[..]).ok()
}

/// A protobuf field: its tag, and its value without the length prefix.
type Field = (u64, Vec<u8>);
const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const SIZED: u64 = 2;

fn parse(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let tag = decode_varint(&mut bytes).ok().filter(|tag| tag >> 3 > 0)?;
        let length = match tag & 7 {
            VARINT => 1 + bytes.iter().position(|byte| *byte < 128)?,
            FIXED64 => 8,
            SIZED => decode_varint(&mut bytes).ok()? as usize,
            _ => return None,
        };
        fields.push((tag, bytes.split_off(..length)?.to_vec()));
    }
    Some(fields)
}

/// Mutates one field, at any depth. Bytes that are no protobuf message are truncated, or get one
/// byte replaced.
fn mutate(bytes: &[u8], rng: &mut impl Rng) -> Vec<u8> {
    let Some(mut fields) = parse(bytes) else {
        let mut bytes = bytes.to_vec();
        let at = rng.random_range(0..bytes.len());
        if rng.random() {
            bytes[at] = rng.random();
        } else {
            bytes.truncate(at);
        }
        return bytes;
    };
    let at = rng.random_range(0..fields.len().max(1));
    let edge = *EDGES.choose(rng).unwrap();
    let number = if rng.random() { edge } else { rng.random_range(0..8) };
    let mut varint = Vec::new();
    let other_field = rng.random_range(1..12) << 3;
    encode_varint(number, &mut varint);
    match (rng.random_range(0..20), fields.get(at).cloned()) {
        (0 | 1, _) | (_, None) => fields.push((other_field | VARINT, varint)),
        (2, _) => drop(fields.remove(at)),
        (3, Some(field)) => fields.push(field),
        (4, Some((tag, _))) => fields[at].0 = other_field | tag & 7,
        (_, Some((tag, value))) => {
            fields[at].1 = match tag & 7 {
                VARINT => varint,
                FIXED64 => edge.to_le_bytes().into(),
                _ => mutate(&value, rng),
            }
        }
    }
    let mut encoded = Vec::new();
    for (tag, value) in fields {
        encode_varint(tag, &mut encoded);
        if tag & 7 == SIZED {
            encode_varint(value.len() as u64, &mut encoded);
        }
        encoded.extend(value);
    }
    encoded
}
