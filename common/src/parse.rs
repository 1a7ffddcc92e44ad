//! Parses the names that users give to devices, nodes, modes, reductions, codecs and initial rows.

use std::str::FromStr;

use crate::codec::{Codec, Compression};
use crate::context::Context;
use crate::key::{Mode, Reduce};
use crate::node::{NodeId, Nodes, Role};
use crate::table::RowInit;
use crate::{Error, Result, invalid};

impl FromStr for Context {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let context = match text.split_once(':') {
            None if text == "cpu" => Some(Self::Cpu),
            None if text == "pinned" => Some(Self::Pinned),
            Some(("cuda", index)) => index.parse().ok().map(Self::Cuda),
            Some(("opencl", index)) => index.parse().ok().map(Self::OpenCl),
            _ => None,
        };
        context.ok_or_else(|| {
            Error::Invalid(format!("unknown device {text:?}; use cpu, pinned, cuda:N or opencl:N"))
        })
    }
}

impl FromStr for Nodes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let nodes = match (text, text.split_once(':')) {
            ("all", _) => Some(Self::All),
            ("scheduler", _) => Some(Role::Scheduler.into()),
            ("servers", _) => Some(Role::Server.into()),
            ("workers", _) => Some(Role::Worker.into()),
            (_, Some(("server", rank))) => {
                rank.parse().ok().map(|rank| NodeId::server(rank).into())
            }
            (_, Some(("worker", rank))) => {
                rank.parse().ok().map(|rank| NodeId::worker(rank).into())
            }
            _ => None,
        };
        nodes.ok_or_else(|| {
            Error::Invalid(format!(
                "unknown nodes {text:?}; use all, scheduler, servers, workers, server:N or worker:N"
            ))
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mode = match text.split_once(':') {
            None if text == "sync" => Some(Self::Sync),
            None if text == "async" => Some(Self::Async),
            Some(("stale", rounds)) => rounds.parse().ok().map(Self::Stale),
            Some(("quorum", pushes)) => pushes.parse().ok().map(Self::quorum),
            _ => None,
        };
        mode.ok_or_else(|| {
            Error::Invalid(format!("unknown mode {text:?}; use sync, async, stale:N or quorum:K"))
        })
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "fp16" => Ok(Self::Fp16),
            "bf16" => Ok(Self::Bf16),
            "int8" => Ok(Self::Int8),
            "2bit" => Ok(Self::TwoBit),
            "1bit" => Ok(Self::OneBit),
            _ => invalid!("unknown codec {text:?}; use fp16, bf16, int8, 2bit or 1bit"),
        }
    }
}

impl FromStr for Reduce {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "sum" => Ok(Self::Sum),
            "mean" => Ok(Self::Mean),
            _ => invalid!("unknown reduction {text:?}; use sum or mean"),
        }
    }
}

impl FromStr for RowInit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "zeros" => Ok(Self::Zeros),
            "normal" => Ok(Self::Normal),
            "uniform" => Ok(Self::Uniform),
            _ => invalid!("unknown init {text:?}; use zeros, normal or uniform"),
        }
    }
}

/// Implements `TryFrom<&str>` by way of `FromStr`.
macro_rules! try_from_str {
    ($($type:ty),*) => {$(
        impl TryFrom<&str> for $type {
            type Error = Error;

            fn try_from(text: &str) -> Result<Self> {
                text.parse()
            }
        }
    )*};
}

try_from_str!(Codec, Reduce, RowInit);

#[doc(hidden)]
impl Compression {
    /// Parses and checks the names of the two codecs. `none` or an empty name means no compression.
    pub fn parse(push: &str, pull: &str, threshold: Option<f64>) -> Result<Self> {
        let parse_codec = |name: &str| match name {
            "" | "none" => Ok(None),
            _ => name.parse().map(Some),
        };
        let compression = Self { push: parse_codec(push)?, pull: parse_codec(pull)?, threshold };
        compression.check()?;
        Ok(compression)
    }
}
