//! The messages of collectives, between a worker and a shard. See `collective.proto`.

pub(crate) mod wire;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::SLICE_BYTES;

pub use crate::cluster::{Reduction, Scalar};

/// The limit on the length of [`Terms::call`].
pub const MAX_CALL_BYTES: usize = 256;

/// Names a segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    /// Identifies the process group.
    pub group: u64,
    /// How many calls the group has made before this one.
    pub sequence: u64,
    /// Which leg of the call the segment belongs to.
    pub leg: u32,
    /// Which segment of that leg this is.
    pub slice: u32,
}

impl SegmentId {
    /// Returns the shard that reduces this segment. Consecutive segments, legs and calls go to the
    /// shards in turn.
    pub fn shard(self, num_shards: u32) -> u32 {
        let offset = [self.sequence, self.leg.into(), self.slice.into()]
            .into_iter()
            .fold(self.group, u64::wrapping_add);
        (offset % u64::from(num_shards)) as u32
    }

    /// Returns the range of the ids of all calls of `group` before `sequence`.
    pub fn below(group: u64, sequence: u64) -> Range<Self> {
        let first = |sequence| Self { group, sequence, leg: 0, slice: 0 };
        first(0)..first(sequence)
    }
}

/// What all members of a leg must agree on.
#[derive(Debug, Clone, PartialEq)]
pub struct Terms {
    /// The members' ranks, in ascending order.
    pub members: Vec<u32>,
    /// The only member that sends a payload. If `None`, all members do.
    pub source: Option<u32>,
    /// The only member that gets the result. If `None`, all members but the `source` do.
    pub destination: Option<u32>,
    /// The type of the elements.
    pub scalar: Scalar,
    /// How the payloads are combined.
    pub reduction: Reduction,
    /// The size of the whole leg.
    pub bytes: usize,
    /// A description of the user's call.
    pub call: String,
}

impl Terms {
    /// Checks that the terms are valid. The error says what is wrong.
    pub fn check(&self) -> Result<(), &'static str> {
        let is_member = |rank: &u32| self.members.binary_search(rank).is_ok();
        let is_bitwise = matches!(self.reduction, Reduction::And | Reduction::Or | Reduction::Xor);
        let is_float =
            matches!(self.scalar, Scalar::F16 | Scalar::Bf16 | Scalar::F32 | Scalar::F64);
        let problems = [
            (
                !self.members.is_sorted_by(|a, b| a < b) || self.members.is_empty(),
                "its ranks are not distinct",
            ),
            (
                !self.source.iter().chain(&self.destination).all(is_member),
                "its root is not one of its ranks",
            ),
            (
                self.scalar == Scalar::Unspecified || self.reduction == Reduction::Unspecified,
                "it has no type or reduction",
            ),
            (!self.bytes.is_multiple_of(self.scalar.size()), "its size does not suit its type"),
            (
                self.slices() > u32::MAX as usize || self.call.len() > MAX_CALL_BYTES,
                "it is too large",
            ),
            (is_bitwise && is_float, "a bitwise reduction needs integers"),
        ];
        for (applies, problem) in problems {
            if applies {
                return Err(problem);
            }
        }
        Ok(())
    }

    /// Whether the member of this rank sends a payload.
    pub fn gives(&self, rank: u32) -> bool {
        self.source.is_none_or(|source| source == rank)
    }

    /// Whether the member of this rank gets the result.
    pub fn takes(&self, rank: u32) -> bool {
        self.destination.is_none_or(|destination| destination == rank) && self.source != Some(rank)
    }

    /// Returns the number of segments. An empty leg has one segment, so that its members still
    /// wait for each other.
    pub fn slices(&self) -> usize {
        self.bytes.div_ceil(SLICE_BYTES).max(1)
    }

    /// Returns the range of the leg's bytes that one segment covers.
    pub fn slice_bytes(&self, slice: u32) -> Range<usize> {
        let start = slice as usize * SLICE_BYTES;
        start.min(self.bytes)..(start + SLICE_BYTES).min(self.bytes)
    }
}

impl Scalar {
    /// Returns the size of one element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Unspecified | Self::U8 | Self::I8 => 1,
            Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }
}

/// One member's request for a segment.
#[derive(Debug, Clone, PartialEq)]
pub struct SegmentRequest {
    /// The segment.
    pub id: SegmentId,
    /// The terms of the segment's leg.
    pub terms: Arc<Terms>,
    /// The member's bytes for this segment, or empty if it gives none.
    pub payload: Bytes,
    /// The worker already has its answer, and resends this only in case other members do not.
    pub is_answered: bool,
}

/// A shard's reply about a segment.
#[derive(Debug, Clone, PartialEq)]
pub enum SegmentReply {
    /// The reduced bytes. They are empty for a member that does not take the result.
    Result(Bytes),
    /// The segment cannot be completed, for this reason.
    Failed(String),
    /// Every member has finished the segment, so the worker need not keep its request.
    Released,
}
