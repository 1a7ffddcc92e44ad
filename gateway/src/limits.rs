//! Limits the size of replies, because a small request could ask for any amount of memory.

use gradmill_common::dtype::Layout;
use tonic::Code;

use crate::convert::Refusal;

/// Roughly how many bytes a tensor takes in a reply, besides its key's name and its elements.
const TENSOR_OVERHEAD_BYTES: usize = 64;

/// Counts the bytes of a reply before anything is allocated for it.
pub(crate) struct ReplyLimit {
    is_stream: bool,
    bytes: usize,
}

impl ReplyLimit {
    const UNARY_BYTES: usize = 256 << 20;
    const STREAM_BYTES: usize = 1 << 30;

    pub(crate) fn unary() -> Self {
        Self { is_stream: false, bytes: 0 }
    }

    pub(crate) fn stream() -> Self {
        Self { is_stream: true, bytes: 0 }
    }

    /// Counts the pull of a whole key. In a stream only repeats of a key count: the job has room
    /// for each key once, however large it is.
    pub(crate) fn add_key(
        &mut self,
        layout: &Layout,
        as_values: bool,
        is_repeat: bool,
    ) -> Result<(), Refusal> {
        if self.is_stream && !is_repeat { Ok(()) } else { self.add(layout, as_values) }
    }

    /// Counts one tensor, and fails if the reply is then over its limit.
    pub(crate) fn add(&mut self, layout: &Layout, as_values: bool) -> Result<(), Refusal> {
        let size = if as_values { size_of::<f64>() } else { layout.dtype().size() };
        let bytes = layout.elements().saturating_mul(size).saturating_add(TENSOR_OVERHEAD_BYTES);
        self.bytes = self.bytes.saturating_add(bytes);
        let problem = if !self.is_stream && self.bytes > Self::UNARY_BYTES {
            "a reply has at most 256 MiB; ask for less at a time, or use Transfer"
        } else if self.is_stream && self.bytes > Self::STREAM_BYTES {
            "a Transfer gives at most 1 GiB of rows and repeated keys; ask for less at a time"
        } else {
            return Ok(());
        };
        Err(Refusal::new(Code::ResourceExhausted, problem))
    }
}
