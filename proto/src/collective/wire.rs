//! Converts the messages of `collective.proto`.

use std::sync::Arc;

use super::{SegmentId, SegmentReply, SegmentRequest, Terms};
use crate::cluster as pb;
use crate::cluster::segment_reply::Kind;
use crate::wire::{Result, malformed, required};

fn encode_id(SegmentId { group, sequence, leg, slice }: SegmentId) -> Option<pb::SegmentId> {
    Some(pb::SegmentId { group, sequence, leg, slice })
}

fn decode_id(id: Option<pb::SegmentId>) -> Result<SegmentId> {
    let pb::SegmentId { group, sequence, leg, slice } = required(id, "segment")?;
    Ok(SegmentId { group, sequence, leg, slice })
}

pub(crate) fn encode_request(request: SegmentRequest) -> pb::SegmentRequest {
    let SegmentRequest { id, terms, payload, is_answered } = request;
    let Terms { members, source, destination, scalar, reduction, bytes, call } =
        Terms::clone(&terms);
    let scalar = scalar.into();
    let reduction = reduction.into();
    let bytes = bytes as u64;
    let terms = Some(pb::Terms { members, source, destination, scalar, reduction, bytes, call });
    pb::SegmentRequest { id: encode_id(id), terms, payload, lent: None, is_answered }
}

pub(crate) fn decode_request(request: pb::SegmentRequest) -> Result<SegmentRequest> {
    let pb::SegmentRequest { id, terms, payload, is_answered, .. } = request;
    let terms = required(terms, "terms")?;
    let scalar = terms.scalar();
    let reduction = terms.reduction();
    let pb::Terms { members, source, destination, bytes, call, .. } = terms;
    let terms =
        Terms { members, source, destination, scalar, reduction, bytes: bytes as usize, call };
    terms.check().map_err(|problem| malformed(format_args!("a collective, as {problem}")))?;
    Ok(SegmentRequest { id: decode_id(id)?, terms: Arc::new(terms), payload, is_answered })
}

pub(crate) fn encode_reply(id: SegmentId, reply: SegmentReply) -> pb::SegmentReply {
    let of_kind = |kind: Kind| pb::SegmentReply {
        id: encode_id(id),
        kind: kind.into(),
        ..Default::default()
    };
    match reply {
        SegmentReply::Result(result) => pb::SegmentReply { result, ..of_kind(Kind::Result) },
        SegmentReply::Failed(reason) => pb::SegmentReply { reason, ..of_kind(Kind::Failed) },
        SegmentReply::Released => of_kind(Kind::Released),
    }
}

pub(crate) fn decode_reply(reply: pb::SegmentReply) -> Result<(SegmentId, SegmentReply)> {
    let id = decode_id(reply.id)?;
    let kind = reply.kind();
    let reply = match kind {
        Kind::Result => SegmentReply::Result(reply.result),
        Kind::Failed => SegmentReply::Failed(reply.reason),
        Kind::Released => SegmentReply::Released,
        Kind::Unspecified => return Err(malformed("a segment's reply is of no kind")),
    };
    Ok((id, reply))
}
