//! The basic verbs: push, pull and flush. Pushes and pulls are shorthands for a [`Transfer`] with
//! default options.

use gradmill_common::Result;
use gradmill_common::key::Key;
use gradmill_common::ndarray::NDArray;

use super::{Arrays, Keys, Pending, Transfer, Worker};
use crate::client::{Call, Delivery};

impl Worker {
    /// Returns a builder for a push or pull with options, such as a priority or a weight.
    pub fn transfer(&self) -> Transfer<'_> {
        Transfer::new(self)
    }

    /// Contributes `values` to the keys' next round, and returns without waiting for the round. The
    /// arrays may be reused at once. Several values for one key are summed first, and the sum is
    /// sent in the key's type.
    ///
    /// If the round fails, the next pull or flush of the key returns the error, or `close` does if
    /// there is none. Inside an iteration of [`steps`](Self::steps), the push goes to that step.
    pub fn push<'a>(&self, keys: impl Keys, values: impl Arrays<'a>) -> Result<()> {
        self.transfer().push(keys, values)
    }

    /// Takes part in the keys' next round without contributing a value, so that the round does not
    /// wait for this worker.
    pub fn abstain(&self, keys: impl Keys) -> Result<()> {
        self.transfer().abstain(keys)
    }

    /// Reads the keys into `outs`, after all of this worker's earlier pushes have taken effect.
    pub fn pull<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Delivery> {
        self.transfer().pull(keys, outs)
    }

    /// Like [`pull`](Self::pull), but returns without waiting. Reading `outs` blocks until the
    /// values have arrived.
    pub fn pull_async<'a>(&self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Pending> {
        self.transfer().pull_async(keys, outs)
    }

    /// Pulls one key into a new array.
    pub fn get(&self, key: impl Into<Key>) -> Result<NDArray> {
        let key = key.into();
        let layout = self.layout(&key)?;
        let out = NDArray::empty(layout.shape(), layout.dtype())?;
        self.without_delivery(self.pull(key, &out))?;
        Ok(out)
    }

    /// Pushes `values` and reads the result of that round into `outs`, in one round trip.
    pub fn pushpull<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Delivery> {
        self.transfer().pushpull(keys, values, outs)
    }

    /// Like [`pushpull`](Self::pushpull), but returns without waiting. Reading `outs` blocks until
    /// the values have arrived.
    pub fn pushpull_async<'a>(
        &self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        self.transfer().pushpull_async(keys, values, outs)
    }

    /// Waits until this worker's pushes of these keys have taken effect.
    pub fn flush(&self, keys: impl Keys) -> Result<Delivery> {
        let keys = keys.into_keys();
        self.check_not_in_step(&keys)?;
        let delivery = self.wait_for(&keys, Call::Flush)?.wait()?;
        self.unclaimed.raise()?;
        Ok(delivery)
    }

    /// Waits until all of this worker's pushes have taken effect.
    pub fn flush_all(&self) -> Result<Delivery> {
        self.flush(self.all_keys())
    }

    /// Like `flush_all`, but does not return the errors of the pushes. A later pull, flush or
    /// `close` reports them.
    #[doc(hidden)]
    pub fn drain(&self) -> Result<()> {
        self.wait_for(&self.all_keys(), Call::Drain)?.output().map(drop)
    }
}
