//! A gradient in the form in which both rounds and steps hand it to a store.

use bytes::Bytes;
use gradmill_proto::data::Form;

/// One worker's gradient.
#[derive(Debug, Clone)]
pub struct Addend {
    pub(crate) rank: u32,
    pub(crate) bytes: Bytes,
    pub(crate) form: Form,
    /// The factor by which this gradient is multiplied in the sum.
    pub(crate) weight: f64,
    /// The largest magnitude in the worker's gradient for the whole key. If it is `None`, the store
    /// finds the magnitude by scanning `bytes`.
    pub(crate) magnitude: Option<f64>,
}
