//! Converts the messages of `types.proto`.

use std::sync::Arc;
use std::time::Duration;

use gradmill_common::dtype::{DType, Layout};
use gradmill_common::error::Failure;
use gradmill_common::key::{Key, KeySpec, Mode, Reduce};
use gradmill_common::node::{NodeId, Role};
use gradmill_common::table::{Expiry, Retention, RowInit, TableSpec};
use tonic::Status;

use super::{Result, decode, malformed, micros, required, unlisted};
use crate::cluster::{self as pb, failure, key_spec};

/// Defines the functions `$encode` and `$decode`, which convert between an enum of ours and the
/// numbers of a protobuf enum.
macro_rules! enumeration {
    (
        $encode:ident, $decode:ident, $ours:ident, $wire:path,
        [$($variant:ident = $number:ident),*]
    ) => {
        pub(crate) fn $encode(value: $ours) -> i32 {
            #[allow(unreachable_patterns)]
            match value {
                $($ours::$variant => <$wire>::$number.into(),)*
                other => $crate::wire::unlisted(other),
            }
        }

        pub(crate) fn $decode(number: i32) -> $crate::wire::Result<$ours> {
            let known = [$($ours::$variant),*].into_iter().find(|&value| $encode(value) == number);
            known.ok_or_else(|| {
                $crate::wire::malformed(format_args!("{number} is no {}", stringify!($ours)))
            })
        }
    };
}
pub(crate) use enumeration;

enumeration!(
    encode_role,
    decode_role,
    Role,
    pb::Role,
    [Scheduler = Scheduler, Server = Server, Worker = Worker]
);
enumeration!(
    encode_dtype,
    decode_dtype,
    DType,
    pb::DataType,
    [F32 = F32, F64 = F64, F16 = F16, Bf16 = Bf16, I32 = I32, I64 = I64]
);

enumeration!(
    encode_init,
    decode_init,
    RowInit,
    pb::table::Init,
    [Zeros = Zeros, Normal = Normal, Uniform = Uniform]
);

impl From<NodeId> for pb::Node {
    fn from(node: NodeId) -> Self {
        Self { role: encode_role(node.role), rank: node.rank }
    }
}

impl TryFrom<pb::Node> for NodeId {
    type Error = Status;

    fn try_from(node: pb::Node) -> Result<Self> {
        Ok(Self { role: decode_role(node.role)?, rank: node.rank })
    }
}

pub(crate) fn encode_spec(spec: &KeySpec) -> pb::KeySpec {
    pb::KeySpec {
        key: Some(match &spec.key {
            Key::Number(number) => key_spec::Key::Number(*number),
            Key::Name(name) => key_spec::Key::Name(name.to_string()),
            other => unlisted(other),
        }),
        shape: spec.layout.shape().iter().map(|&size| size as u64).collect(),
        data_type: encode_dtype(spec.layout.dtype()),
        mode: Some(match spec.mode {
            Mode::Sync => key_spec::Mode::Sync(pb::Empty {}),
            Mode::Async => key_spec::Mode::Async(pb::Empty {}),
            Mode::Stale(rounds) => key_spec::Mode::Stale(rounds),
            Mode::Quorum { pushes, grace } => {
                key_spec::Mode::Quorum(pb::Quorum { pushes, grace_micros: micros(grace) })
            }
            other => unlisted(other),
        }),
        table: spec.table.map(encode_table),
        mean: spec.reduce == Reduce::Mean,
        for_save: spec.is_for_save,
    }
}

fn encode_table(table: TableSpec) -> pb::Table {
    let TableSpec { init, scale, seed, storage, retention, reserves_row_state } = table;
    let Retention { admit_after, max_candidates, expire_after, max_rows } = retention;
    let expire_after = expire_after.map(|expiry| match expiry {
        Expiry::Rounds(rounds) => pb::table::ExpireAfter::Rounds(rounds),
        Expiry::Time(time) => pb::table::ExpireAfter::Micros(micros(time)),
    });
    let init = encode_init(init);
    let storage = storage.map(encode_dtype);
    pb::Table {
        init,
        scale,
        seed,
        storage,
        reserves_row_state,
        admit_after,
        max_candidates,
        max_rows,
        expire_after,
    }
}

fn decode_table(table: pb::Table) -> Result<TableSpec> {
    let pb::Table {
        init,
        scale,
        seed,
        storage,
        reserves_row_state,
        admit_after,
        max_candidates,
        max_rows,
        expire_after,
    } = table;
    let expire_after = expire_after.map(|expiry| match expiry {
        pb::table::ExpireAfter::Rounds(rounds) => Expiry::Rounds(rounds),
        pb::table::ExpireAfter::Micros(micros) => Expiry::Time(Duration::from_micros(micros)),
    });
    let retention = Retention { admit_after, max_candidates, expire_after, max_rows };
    let init = decode_init(init)?;
    let storage = storage.map(decode_dtype).transpose()?;
    Ok(TableSpec { init, scale, seed, storage, retention, reserves_row_state })
}

pub(crate) fn decode_spec(spec: Option<pb::KeySpec>) -> Result<Arc<KeySpec>> {
    let spec = required(spec, "spec")?;
    let shape = spec.shape.iter().map(|&size| usize::try_from(size).map_err(malformed));
    let shape: Vec<_> = shape.collect::<Result<_>>()?;
    let key = match required(spec.key, "key")? {
        key_spec::Key::Number(number) => Key::Number(number),
        key_spec::Key::Name(name) => name.into(),
    };
    let mode = match required(spec.mode, "mode")? {
        key_spec::Mode::Sync(_) => Mode::Sync,
        key_spec::Mode::Async(_) => Mode::Async,
        key_spec::Mode::Stale(rounds) => Mode::Stale(rounds),
        key_spec::Mode::Quorum(pb::Quorum { pushes, grace_micros }) => {
            Mode::Quorum { pushes, grace: Duration::from_micros(grace_micros) }
        }
    };
    let layout = Layout::new(&shape, decode_dtype(spec.data_type)?).map_err(malformed)?;
    let reduce = if spec.mean { Reduce::Mean } else { Reduce::Sum };
    let mut decoded =
        KeySpec::new(key, layout, spec.table.map(decode_table).transpose()?, mode, reduce);
    decoded.is_for_save = spec.for_save;
    Ok(Arc::new(decoded))
}

impl From<Failure> for pb::Failure {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            Failure::Lost { node, cause } => {
                failure::Kind::Lost(failure::Lost { node: Some(node.into()), cause })
            }
            Failure::Stalled { after, waits } => {
                failure::Kind::Stalled(failure::Stalled { micros: micros(after), waits })
            }
            Failure::Deadlock { waits } => failure::Kind::Deadlock(waits),
            Failure::Aborted { node, reason } => {
                failure::Kind::Aborted(failure::Aborted { node: Some(node.into()), reason })
            }
            other => unlisted(other),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<pb::Failure> for Failure {
    type Error = Status;

    fn try_from(failure: pb::Failure) -> Result<Self> {
        Ok(match required(failure.kind, "failure")? {
            failure::Kind::Lost(lost) => {
                Self::Lost { node: decode(lost.node, "node")?, cause: lost.cause }
            }
            failure::Kind::Stalled(stalled) => {
                Self::Stalled { after: Duration::from_micros(stalled.micros), waits: stalled.waits }
            }
            failure::Kind::Deadlock(waits) => Self::Deadlock { waits },
            failure::Kind::Aborted(aborted) => {
                Self::Aborted { node: decode(aborted.node, "node")?, reason: aborted.reason }
            }
        })
    }
}
