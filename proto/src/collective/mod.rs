//! The messages of collectives, between a worker and a shard: `collective.proto`.

pub(crate) mod wire;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::key::SLICE_BYTES;

pub use crate::cluster::{Reduction, Scalar};

/// The longest description of a call.
pub const MAX_CALL_BYTES: usize = 256;

/// Names a segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    pub group: u64,
    pub sequence: u64,
    pub part: u32,
    pub slice: u32,
}

impl SegmentId {
    /// The segments of a call take the shards in turn, and so do calls.
    pub fn shard(self, num_shards: u32) -> u32 {
        let turn = [self.sequence, self.part.into(), self.slice.into()]
            .into_iter()
            .fold(self.group, u64::wrapping_add);
        (turn % u64::from(num_shards)) as u32
    }

    /// All the ids of a group's calls below `sequence`.
    pub fn below(group: u64, sequence: u64) -> Range<Self> {
        let first = |sequence| Self { group, sequence, part: 0, slice: 0 };
        first(0)..first(sequence)
    }
}

/// What the members of a part agree on.
#[derive(Debug, Clone, PartialEq)]
pub struct Terms {
    pub members: Vec<u32>,
    pub source: Option<u32>,
    pub destination: Option<u32>,
    pub scalar: Scalar,
    pub reduction: Reduction,
    pub bytes: usize,
    pub call: String,
}

impl Terms {
    /// `Err` says why they make no sense.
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
        problems.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, problem)| Err(problem))
    }

    /// Whether the request of this member has a payload.
    pub fn gives(&self, rank: u32) -> bool {
        self.source.is_none_or(|source| source == rank)
    }

    /// Whether its reply has the result.
    pub fn takes(&self, rank: u32) -> bool {
        self.destination.is_none_or(|destination| destination == rank) && self.source != Some(rank)
    }

    /// An empty part has one, so that its members still wait for each other.
    pub fn slices(&self) -> usize {
        self.bytes.div_ceil(SLICE_BYTES).max(1)
    }

    /// Those of the part that one segment is for.
    pub fn slice_bytes(&self, slice: u32) -> Range<usize> {
        let start = slice as usize * SLICE_BYTES;
        start.min(self.bytes)..(start + SLICE_BYTES).min(self.bytes)
    }
}

impl Scalar {
    /// In bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Unspecified | Self::U8 | Self::I8 => 1,
            Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }
}

/// One member's part in a segment.
#[derive(Debug, Clone, PartialEq)]
pub struct SegmentRequest {
    pub id: SegmentId,
    pub terms: Arc<Terms>,
    pub payload: Bytes,
    pub is_answered: bool,
}

/// What a shard says of a segment.
#[derive(Debug, Clone, PartialEq)]
pub enum SegmentReply {
    /// It is empty for a member that takes none.
    Result(Bytes),
    Failed(String),
    Released,
}
