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
//! [`KVStore`] opens and closes a store, and [`Worker`] has the store's operations, such as push
//! and pull. [`run_server`] runs a server or the scheduler inside your own program. A [`Reader`]
//! reads a running job from outside, or reads a checkpoint.
//!
//! # Options, tables and checkpoints
//!
//! ```
//! use gradmill::{Config, InitOptions, KVStore, Mode, NDArray, Optimizer, TableOptions};
//!
//! let folder = tempfile::tempdir()?;
//! let config = Config::from_env().with("GRADMILL_CHECKPOINT_DIR", folder.path().display());
//! let kv = KVStore::create_with("local", &config)?;
//! let options = InitOptions::new().mode(Mode::Async).optimizer(Optimizer::sgd(1.0));
//! kv.init_table("users", TableOptions::new(2).with(options))?;
//!
//! let gradient = NDArray::from_slice(&[1.0_f32, 2.0], &[1, 2])?;
//! kv.push_rows("users", &[42], &gradient)?;
//! kv.save("step-1", b"epoch 0")?;
//! kv.push_rows("users", &[42], &gradient)?;
//! assert_eq!(kv.load("latest")?, b"epoch 0");
//! assert_eq!(kv.get_rows("users", &[42, 7])?.to_vec::<f32>()?, [-1.0, -2.0, 0.0, 0.0]);
//! kv.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Arrays and the engine
//!
//! ```
//! use gradmill::engine::{Engine, Op};
//! use gradmill::NDArray;
//!
//! let squares = NDArray::from_slice(&[3.0_f32, 4.0], &[2])?;
//! squares.mul_assign(&squares)?;
//! let (done, is_done) = std::sync::mpsc::channel();
//! // The operation reads `squares`, so it runs after the multiplication has finished.
//! Engine::global().push(Op::new("notify").reads([squares.var()]), move || {
//!     done.send(()).ok();
//!     Ok(())
//! });
//! is_done.recv()?;
//! assert_eq!(squares.to_vec::<f32>()?, [9.0, 16.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Stability
//!
//! Everything in this documentation stays supported. Hidden items, the `serde` representations of
//! these types, and the other `gradmill-*` crates are internal.

#[doc(hidden)]
pub mod cli;
mod embedded;
mod kvstore;
mod node;
mod open_checkpoint;
mod reader;
mod store_type;

pub use gradmill_common::codec::{Codec, Compression};
pub use gradmill_common::device::Context;
pub use gradmill_common::dtype::{DType, Element, Layout, bf16, f16};
pub use gradmill_common::error::{Error, Failure, Result};
pub use gradmill_common::key::{Key, KeySpec, Mode, Reduce};
pub use gradmill_common::ndarray::{NDArray, Operand, Snapshot};
pub use gradmill_common::node::{NodeId, Nodes, Role};
pub use gradmill_common::optim::{Convention, Optimizer, Schedule};
pub use gradmill_common::table::{Expiry, RowInit};
pub use gradmill_common::{engine, storage};
pub use gradmill_net::config::Config;
pub use gradmill_net::member::Health;
pub use gradmill_server::{CommandCall, HookError, Hooks, UpdateCall};
pub use gradmill_worker::{
    Arrays, Delivery, Ids, InitOptions, Keys, Missing, Parts, Pending, RowBatch, Saving, Step,
    Steps, TableOptions, Totals, Transfer, Worker,
};
#[doc(hidden)]
pub use gradmill_worker::{
    CallName, CollectiveBuffers, Ended, Ending, InheritedState, Iteration, KeyList, Loop,
    PulledRows, Reduction, RowGradient, RowPlan, RowSums, Save, SaveState, Scalar, Selection,
    Series, Stage, StepWrite, Terms, Wish,
};

pub use self::kvstore::KVStore;
pub use self::node::{Node, run_server};
pub use self::reader::{Reader, Version};
pub use self::store_type::StoreType;
