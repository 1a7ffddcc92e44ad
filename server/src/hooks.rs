//! A user's own code in a server: the updater and the controller.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use gradmill_common::engine::catch_panic;
use gradmill_common::key::Key;
use gradmill_common::ndarray::NDArray;
use gradmill_common::{Error, Result, invalid};
use gradmill_net::member::Health;
use gradmill_proto::data::MAX_COMMAND_BYTES;
use parking_lot::Mutex;

/// A hook's error text goes into a reply for every slice, so it is cut to this many characters.
const MAX_ERROR_CHARS: usize = 300;

/// The error that a hook returns, which may be of any type. Its text reaches the workers.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

type Updater = dyn FnMut(UpdateCall<'_>) -> Result<(), HookError> + Send;
type Controller = dyn FnMut(CommandCall<'_>) -> Result<Vec<u8>, HookError> + Send;

/// The arguments of an updater: one round of one slice.
///
/// A key of up to 1 MiB is one slice, in its own shape; a larger key comes as flat slices. The
/// arrays are on the server's device, and are f32 if the key has a 16-bit type.
#[derive(Debug)]
#[non_exhaustive]
pub struct UpdateCall<'a> {
    /// The key.
    pub key: &'a Key,
    /// The round, counted from 0. In a mode without rounds, it counts the pusher's own pushes.
    pub round: u64,
    /// The position of the slice's first element in the flattened tensor.
    pub offset: usize,
    /// The sum or mean of the round's pushes. It is finite.
    pub gradient: &'a NDArray,
    /// The weights, to be changed in place. If the updater fails, its changes are dropped.
    pub weights: &'a NDArray,
}

/// A worker's command, for a controller.
#[derive(Debug)]
#[non_exhaustive]
pub struct CommandCall<'a> {
    /// The rank of this server, or of the one that it stands in for.
    pub server: u32,
    /// The rank of the worker that sent it.
    pub worker: u32,
    /// The number that the worker gave the command. No number is reserved.
    pub id: i32,
    /// The bytes that the worker gave.
    pub body: &'a [u8],
    /// What this server knows of the other nodes.
    pub health: &'a Health,
}

/// The updater and controller of a server. Only one call of either runs at a time. If a hook fails
/// or panics, the workers concerned get an error and the server goes on.
#[derive(Default)]
pub struct Hooks(Arc<SharedHooks>);

#[derive(Default)]
struct SharedHooks {
    functions: Mutex<Functions>,
    /// Kept outside the lock, so that it can be read while a hook is running.
    has_updater: AtomicBool,
}

#[derive(Default)]
struct Functions {
    updater: Option<Box<Updater>>,
    controller: Option<Box<Controller>>,
}

impl Hooks {
    /// Returns hooks with no updater and no controller.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the function that updates every key that has no optimizer and has not opted out.
    #[must_use]
    pub fn updater(
        self,
        updater: impl FnMut(UpdateCall<'_>) -> Result<(), HookError> + Send + 'static,
    ) -> Self {
        self.0.functions.lock().updater = Some(Box::new(updater));
        self.0.has_updater.store(true, Ordering::Release);
        self
    }

    /// Sets the function that answers `send_command`.
    #[must_use]
    pub fn controller(
        self,
        controller: impl FnMut(CommandCall<'_>) -> Result<Vec<u8>, HookError> + Send + 'static,
    ) -> Self {
        self.0.functions.lock().controller = Some(Box::new(controller));
        self
    }

    /// Returns another handle to the same hooks. A hook that is set on either is set on both.
    #[doc(hidden)]
    pub fn share(&self) -> Self {
        Self(self.0.clone())
    }

    pub(crate) fn has_updater(&self) -> bool {
        self.0.has_updater.load(Ordering::Acquire)
    }

    /// Calls the updater, if there is one.
    pub(crate) fn update(&self, call: UpdateCall<'_>) -> Result<()> {
        let Some(updater) = &mut self.0.functions.lock().updater else { return Ok(()) };
        call_hook("updater", || updater(call))
    }

    /// Calls the controller, and returns its reply.
    pub(crate) fn command(&self, call: CommandCall<'_>) -> Result<Bytes> {
        let Some(controller) = &mut self.0.functions.lock().controller else {
            invalid!("it has no controller; start it through run_server with one");
        };
        let reply = call_hook("controller", || controller(call))?;
        if reply.len() > MAX_COMMAND_BYTES {
            invalid!(
                "a controller's reply has at most {MAX_COMMAND_BYTES} bytes, not {}",
                reply.len()
            );
        }
        Ok(reply.into())
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}

/// Calls a hook, and turns its failure or panic into an error with a text of bounded length.
fn call_hook<T>(name: &'static str, hook: impl FnOnce() -> Result<T, HookError>) -> Result<T> {
    let problem = match catch_panic(name, hook) {
        Ok(Ok(output)) => return Ok(output),
        Ok(Err(error)) => format!("failed: {error}"),
        Err(Error::Operation { problem, .. }) => problem,
        Err(other) => return Err(other),
    };
    Err(Error::Operation { name, problem: problem.chars().take(MAX_ERROR_CHARS).collect() })
}
