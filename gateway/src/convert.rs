//! Converts between the messages of `gradmill.v1` and the store's own types, and turns the store's
//! errors into gRPC statuses.

use std::sync::Arc;

use gradmill_common::device::Context;
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::key::{Key, KeySpec, Mode, Reduce};
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::Optimizer;
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::v1::{self as pb, DataType};
use gradmill_worker::InitOptions;
use tonic::{Code, Status};

/// Each wire type with its `DType`. `Unspecified` means f32, and is last so that f32 is encoded
/// under its own name.
const DATA_TYPES: [(DataType, DType); 7] = [
    (DataType::F32, DType::F32),
    (DataType::F64, DType::F64),
    (DataType::F16, DType::F16),
    (DataType::Bf16, DType::Bf16),
    (DataType::I32, DType::I32),
    (DataType::I64, DType::I64),
    (DataType::Unspecified, DType::F32),
];

/// An error on its way to the client, as a gRPC status. `kvstore.proto` lists the codes.
pub(crate) struct Refusal(Status);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) | Error::Mismatch { .. } | Error::Config { .. } => {
                Code::InvalidArgument
            }
            Error::UnknownKey { .. } | Error::NoSuchKey { .. } | Error::NoCheckpoint(_) => {
                Code::NotFound
            }
            Error::AlreadyInitialized { .. } => Code::AlreadyExists,
            Error::Conflict { .. }
            | Error::PartialGroup { .. }
            | Error::HalfPushed { .. }
            | Error::Checkpoint(_)
            | Error::Closed
            | Error::Expelled { .. }
            | Error::Finished => Code::FailedPrecondition,
            Error::NotCreated { .. }
            | Error::Rows { .. }
            | Error::TableFull { .. }
            | Error::OutOfMemory { .. } => Code::ResourceExhausted,
            Error::NotFinite { .. }
            | Error::Skipped { .. }
            | Error::StepNotFinite { .. }
            | Error::SnapshotGone { .. }
            | Error::StepSkipped { .. } => Code::Aborted,
            Error::OutOfRange { .. } => Code::OutOfRange,
            Error::SchedulerDown { .. } | Error::Unknowable { .. } => Code::Unavailable,
            _ => Code::Internal,
        };
        let Self(mut status) = Self::new(code, &error);
        // `MalformedAsInvalid` tells the gateway's errors from tonic's own by this source.
        status.set_source(Arc::new(error));
        Self(status)
    }
}

impl Refusal {
    /// Makes a status, and cuts the middle out of a long message. A status travels in a header, and
    /// stock clients drop the whole of one that is over 8 KiB.
    pub(crate) fn new(code: Code, message: impl ToString) -> Self {
        const MAX_BYTES: usize = 2000;
        let message = message.to_string();
        if message.len() <= MAX_BYTES {
            return Self(Status::new(code, message));
        }
        let head = &message[..message.floor_char_boundary(MAX_BYTES / 2)];
        let tail = &message[message.ceil_char_boundary(message.len() - MAX_BYTES / 2)..];
        Self(Status::new(code, format!("{head} ... {tail}")))
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        refusal.0
    }
}

pub(crate) fn decode_key(key: Option<&pb::Key>) -> Result<Key> {
    match key.and_then(|key| key.kind.as_ref()) {
        Some(pb::key::Kind::Name(name)) => Ok(name.into()),
        Some(pb::key::Kind::Number(number)) => Ok((*number).into()),
        None => invalid!("a key is missing: give its name or its number"),
    }
}

pub(crate) fn decode_keys(keys: &[pb::Key]) -> Result<Vec<Key>> {
    keys.iter().map(|key| decode_key(Some(key))).collect()
}

pub(crate) fn encode_keys(keys: Vec<Key>) -> Vec<pb::Key> {
    keys.iter().map(encode_key).collect()
}

fn encode_key(key: &Key) -> pb::Key {
    let kind = match key {
        Key::Name(name) => Some(pb::key::Kind::Name(name.to_string())),
        Key::Number(number) => Some(pb::key::Kind::Number(*number)),
        _ => None,
    };
    pb::Key { kind }
}

pub(crate) fn encode_spec(spec: &KeySpec) -> pb::KeyInfo {
    let (data_type, shape) = encode_layout(&spec.layout);
    pb::KeyInfo { key: Some(encode_key(&spec.key)), data_type, shape, is_table: spec.is_table() }
}

fn encode_layout(layout: &Layout) -> (i32, Vec<u64>) {
    let data_type = DATA_TYPES.into_iter().find(|(_, dtype)| *dtype == layout.dtype());
    (
        data_type.map_or(0, |(wire, _)| wire.into()),
        layout.shape().iter().map(|&size| size as u64).collect(),
    )
}

pub(crate) fn decode_dtype(data_type: i32) -> Result<DType> {
    match DATA_TYPES.into_iter().find(|(wire, _)| *wire as i32 == data_type) {
        Some((_, dtype)) => Ok(dtype),
        None => invalid!("{data_type} is no data type"),
    }
}

pub(crate) fn layout(tensor: &pb::Tensor) -> Result<Layout> {
    let dtype = decode_dtype(tensor.data_type)?;
    Layout::new(&Vec::from_iter(tensor.shape.iter().map(|&size| size as usize)), dtype)
}

/// Returns the key and the array of each tensor.
pub(crate) fn decode_tensors(tensors: &[pb::Tensor]) -> Result<(Vec<Key>, Vec<NDArray>)> {
    let decode = |tensor: &pb::Tensor| {
        let key = decode_key(tensor.key.as_ref())?;
        match decode_array(tensor) {
            Err(Error::Invalid(problem)) => invalid!("key {key}: {problem}"),
            array => Ok((key, array?)),
        }
    };
    tensors.iter().map(decode).collect()
}

/// Decodes a tensor whose elements come either as raw bytes in `data`, or as f64 in `values`.
pub(crate) fn decode_array(tensor: &pb::Tensor) -> Result<NDArray> {
    let pb::Tensor { data, values, .. } = tensor;
    let layout = layout(tensor)?;
    if values.is_empty() {
        if data.len() != layout.bytes() {
            invalid!("{layout} has {} bytes, but data has {}", layout.bytes(), data.len());
        }
        return NDArray::from_block(Arc::new(Context::Cpu.storage()?.copy_of(&data[..])?), layout);
    }
    if !data.is_empty() {
        invalid!("a tensor has either data or values, not both");
    }
    if values.len() != layout.elements() {
        invalid!("{layout} has {} elements, but values has {}", layout.elements(), values.len());
    }
    let array = NDArray::from_slice(values, layout.shape())?.cast(layout.dtype())?;
    if !layout.dtype().is_float() && *array.cast(DType::F64)?.read::<f64>()? != values[..] {
        invalid!("some of the values are no {}", layout.dtype());
    }
    Ok(array)
}

/// Encodes an array, with its elements in `values` if `as_values`, and otherwise in `data`.
pub(crate) fn encode_tensor(
    key: Option<pb::Key>,
    array: &NDArray,
    as_values: bool,
) -> Result<pb::Tensor> {
    let (data_type, shape) = encode_layout(array.layout());
    let mut tensor = pb::Tensor { key, data_type, shape, ..pb::Tensor::default() };
    if as_values {
        tensor.values = array.cast(DType::F64)?.to_vec()?;
    } else {
        tensor.data = array.snapshot()?.lend(Context::Cpu)?;
    }
    Ok(tensor)
}

/// Encodes each result with the key and the form (`data` or `values`) of the request's tensor at
/// the same index.
pub(crate) fn encode_like(
    requested: Vec<pb::Tensor>,
    arrays: &[NDArray],
) -> Result<Vec<pb::Tensor>> {
    let encode = |(requested, array): (pb::Tensor, _)| {
        encode_tensor(requested.key, array, !requested.values.is_empty())
    };
    requested.into_iter().zip(arrays).map(encode).collect()
}

pub(crate) fn decode_reduce(name: &str) -> Result<Reduce> {
    if name.is_empty() { Ok(Reduce::default()) } else { name.parse() }
}

pub(crate) fn decode_optimizer(message: pb::Optimizer) -> Result<Optimizer> {
    let Some(lr) = message.lr else { invalid!("the optimizer has no lr") };
    let convention = Some(&message.convention).filter(|name| !name.is_empty());
    let names = serde_json::json!({ "name": message.name, "convention": convention, "lr": 0 });
    let mut optimizer = Optimizer::from_json(&names.to_string())?.lr(lr);
    macro_rules! settings {
        ($($setting:ident),*) => {$(
            if let Some(value) = message.$setting {
                optimizer = optimizer.$setting(value);
            }
        )*};
    }
    settings!(momentum, dampening, eps, lr_decay, initial_accumulator_value, alpha, centered);
    settings!(clip_weights, beta, weight_decay, l1, rescale_grad, clip_value, clip_norm);
    settings!(lr_mult, wd_mult);
    match message.betas[..] {
        [] => Ok(optimizer),
        [first, second] => Ok(optimizer.betas((first, second))),
        _ => invalid!("betas has two numbers, not {}", message.betas.len()),
    }
}

/// Decodes the options for new keys. Fields that are not set keep their defaults.
pub(crate) fn decode_options(request: Option<pb::KeyOptions>) -> Result<InitOptions> {
    let request = request.unwrap_or_default();
    let mut options = InitOptions::new().reduce(decode_reduce(&request.reduce)?);
    let mode = Some(request.mode).filter(|mode| !mode.is_empty());
    options = match (mode.map(|mode| mode.parse::<Mode>()).transpose()?, request.grace_seconds) {
        (None, None) => options,
        (Some(mode), None) => options.mode(mode),
        (mode, Some(seconds)) => options.mode(mode.unwrap_or_default().with_grace(seconds)?),
    };
    options = match request.update {
        Some(pb::key_options::Update::Optimizer(own)) => options.optimizer(decode_optimizer(own)?),
        Some(pb::key_options::Update::NoOptimizer(true)) => options.optimizer(None),
        _ => options,
    };
    Ok(options)
}
