//! The largest magnitude in a whole push. Each bucket of the push is told it, so that all of them
//! judge the round alike.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gradmill_common::byte_ranges::{self, Content};
use gradmill_common::codec::Codec;
use gradmill_common::device::magnitude;
use gradmill_common::dtype::DType;
use gradmill_common::key::{KeySpec, SLICE_BYTES};
use gradmill_common::table::split_records;

use super::bucket::Form;

/// The largest magnitude in a push.
///
/// It is computed when it is first needed, which on a worker is just before the push's first bucket
/// is sent. The copy that sends the gradient then finds it in the cache.
#[derive(Debug, Clone)]
pub enum Magnitude {
    /// A magnitude that is already known, for example from a message.
    Known(f64),
    /// A magnitude that is computed on first use.
    Lazy(Arc<LazyMagnitude>),
}

/// The payloads whose magnitude is to be found, and the result once it has been.
#[derive(Debug)]
pub struct LazyMagnitude {
    spec: Arc<KeySpec>,
    form: Form,
    payloads: Vec<Bytes>,
    result: OnceLock<f64>,
}

impl Magnitude {
    /// Returns the lazy magnitude of a push of this key. `payloads` has the gradient of each
    /// bucket.
    pub fn of(spec: Arc<KeySpec>, form: Form, payloads: Vec<Bytes>) -> Self {
        Self::Lazy(Arc::new(LazyMagnitude { spec, form, payloads, result: OnceLock::new() }))
    }

    /// Returns the magnitude, which is infinite if any element is not finite.
    pub fn get(&self) -> f64 {
        match self {
            Self::Known(magnitude) => *magnitude,
            Self::Lazy(lazy) => *lazy.result.get_or_init(|| {
                let magnitudes =
                    lazy.payloads.iter().map(|payload| of_payload(&lazy.spec, lazy.form, payload));
                magnitudes.fold(0.0, f64::max)
            }),
        }
    }
}

impl PartialEq for Magnitude {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

/// Returns the largest magnitude in one well-formed payload. A compressed payload must cover the
/// whole key.
pub fn of_payload(spec: &KeySpec, form: Form, payload: &[u8]) -> f64 {
    let dtype = spec.layout.dtype();
    match form {
        Form::Dense => magnitude(dtype, [payload]),
        Form::Rows if spec.is_table() => {
            magnitude(dtype, [split_records(payload, spec.layout.bytes()).0])
        }
        Form::Rows => {
            magnitude(dtype, byte_ranges::read(payload, Content::Data).map(|(_, data)| data))
        }
        Form::Coded(Codec::Fp16) => magnitude(DType::F16, [payload]),
        Form::Coded(Codec::Bf16) => magnitude(DType::Bf16, [payload]),
        Form::Coded(codec) => {
            let mut decoded = Vec::new();
            let slices = payload.chunks(codec.bytes(SLICE_BYTES / dtype.size())).enumerate();
            let of_slice = |(index, coded): (usize, &[u8])| {
                decoded.resize(spec.slice_bytes(index).len(), 0);
                codec.decode(dtype, coded, &mut decoded);
                magnitude(dtype, [&decoded[..]])
            };
            slices.map(of_slice).fold(0.0, f64::max)
        }
    }
}
