//! The tensors of one bucket of dense keys, and the arithmetic of its rounds.
//!
//! A round's sum is made in a fresh buffer from the pool, and then turned into the new weights in
//! place. The old weights are never written, so replies can lend them out with no copy, and a round
//! that fails at any point has changed nothing.
//!
//! Arithmetic runs in a key's *wide* type, which is `f32` for a 16-bit key. A *slot* is one tensor
//! of optimizer state.

mod batch;
mod capture;
mod change;
mod lazy;
mod plan;
mod regroup;
mod snapshot;
mod steps;
mod task;
mod tensors;
mod trial;

use std::ops::Range;
use std::sync::Arc;

use gradmill_common::Result;
use gradmill_common::dtype::DType;
use gradmill_common::key::KeySpec;
use gradmill_common::storage::Storage;
use parking_lot::Mutex;

pub(crate) use self::batch::run_all;
pub(crate) use self::capture::Capture;
pub(crate) use self::snapshot::RestoredTensors;
use self::tensors::Tensors;
use crate::budget::Account;
use crate::resources::Resources;

/// The store of a dense bucket: a slice of one key, or several small keys side by side. The update
/// kernels work element by element, so they treat those keys as one tensor.
pub(crate) struct Dense {
    resources: Arc<Resources>,
    /// The spec of the bucket's first key.
    pub(crate) spec: Arc<KeySpec>,
    /// The index of the slice within its key.
    pub(crate) index: usize,
    /// The size of the bucket's value on the wire.
    pub(crate) bytes: usize,
    /// The offset at which each of the bucket's keys ends, in elements.
    ends: Vec<usize>,
    pub(crate) account: Arc<Account>,
    tensors: Mutex<Tensors>,
}

impl Dense {
    pub(crate) fn new(resources: Arc<Resources>, spec: Arc<KeySpec>, index: usize) -> Self {
        let bytes = spec.slice_bytes(index).len();
        Self {
            account: resources.open_account(),
            bytes,
            ends: vec![bytes / spec.layout.dtype().size()],
            tensors: Mutex::default(),
            resources,
            spec,
            index,
        }
    }

    fn storage(&self) -> &Storage {
        self.resources.weights()
    }

    /// Books host memory in the budget for the weights and for `slots` tensors of optimizer state.
    fn book(&self, slots: usize) -> Result<()> {
        self.account.resize(self.host_bytes(slots))
    }

    /// The host memory that counts against the budget, with `slots` tensors of optimizer state.
    fn host_bytes(&self, slots: usize) -> usize {
        // A GPU's memory has a limit of its own, so with a GPU only the pinned copy on the host
        // counts, from which replies are served.
        let (value, state) = if self.storage().context().is_host() {
            (self.wide_bytes(), slots * self.wide_bytes())
        } else {
            (self.bytes, 0)
        };
        if self.spec.is_outside_memory_limit() { state } else { value + state }
    }

    fn has_several_keys(&self) -> bool {
        self.ends.len() > 1
    }

    /// The bytes of a wide tensor that belong to `members`, which are indices among the bucket's
    /// keys.
    fn wide_bytes_of(&self, members: Range<usize>) -> Range<usize> {
        let start = |member: usize| member.checked_sub(1).map_or(0, |before| self.ends[before]);
        let size = self.dtype().wide().size();
        start(members.start) * size..start(members.end) * size
    }

    fn dtype(&self) -> DType {
        self.spec.layout.dtype()
    }

    fn elements(&self) -> usize {
        self.bytes / self.dtype().size()
    }

    fn wide_bytes(&self) -> usize {
        self.elements() * self.dtype().wide().size()
    }
}
