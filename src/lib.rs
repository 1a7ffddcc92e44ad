//! A parameter server. Workers push gradients and pull weights; servers hold the weights and run
//! the optimizer; a scheduler keeps the membership.
//!
//! ```
//! use gradmill::{KVStore, NDArray, Optimizer};
//!
//! // "dist_sync" joins the job that the DMLC_* variables describe.
//! let kv = KVStore::create("local")?;
//! let weights = NDArray::from_slice(&[1.0_f32, 2.0], &[2])?;
//! kv.init("w", &weights)?;
//! kv.set_optimizer(Optimizer::sgd(0.5))?;
//!
//! let gradient = NDArray::from_slice(&[1.0_f32, 1.0], &[2])?;
//! kv.pushpull("w", &gradient, &weights)?;
//! assert_eq!(weights.to_vec::<f32>()?, [0.5, 1.5]);
//! kv.close()?;
//! # Ok::<(), gradmill::Error>(())
//! ```
//!
//! [`KVStore`] opens and closes a store, and [`Worker`] has its verbs. [`run_server`] runs the
//! other roles inside your own program, and a [`Reader`] reads a job from outside.

#[doc(hidden)]
pub mod cli;
mod embedded;
mod kvstore;
mod node;
mod reader;

pub use gradmill_common::codec::{Codec, Compression};
pub use gradmill_common::config::Config;
pub use gradmill_common::device::Context;
pub use gradmill_common::dtype::{DType, Element, Layout, bf16, f16};
pub use gradmill_common::error::{Error, Failure, Result};
pub use gradmill_common::key::{Key, KeySpec, Mode, Reduce};
pub use gradmill_common::member::Health;
pub use gradmill_common::ndarray::{NDArray, Operand, Snapshot};
pub use gradmill_common::node::{NodeId, Nodes, Role};
pub use gradmill_common::optim::{Convention, Optimizer, Schedule};
pub use gradmill_common::table::RowInit;
pub use gradmill_common::{engine, storage};
pub use gradmill_server::{CommandCall, HookError, Hooks, UpdateCall};
#[doc(hidden)]
pub use gradmill_worker::Notes;
pub use gradmill_worker::{
    Arrays, Delivery, Ids, InitOptions, Keys, Pending, TableOptions, Transfer, Worker,
};

pub use self::kvstore::KVStore;
pub use self::node::{Node, run_server};
pub use self::reader::Reader;
