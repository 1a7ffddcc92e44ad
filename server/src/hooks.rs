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

/// An error's text goes into a reply for every slice, so it is cut to this many characters.
const MAX_ERROR_CHARS: usize = 300;

/// Any error. Its text reaches the workers.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

type Updater = dyn FnMut(UpdateCall<'_>) -> Result<(), HookError> + Send;
type Controller = dyn FnMut(CommandCall<'_>) -> Result<Vec<u8>, HookError> + Send;

/// One round of one slice, for an updater.
///
/// A key of up to 1 MiB is one slice, in its own shape; a larger one comes as flat slices. The
/// arrays of a 16-bit key are f32. They are on the server's device.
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
    /// The number that the worker gave. None is reserved.
    pub id: i32,
    /// The bytes that the worker gave.
    pub body: &'a [u8],
    /// What this server knows of the other nodes.
    pub health: &'a Health,
}

/// The updater and controller of a server. They run one call at a time. A failure
/// or a panic is an error for the workers concerned, and the server goes on.
#[derive(Default)]
pub struct Hooks(Arc<Shared>);

#[derive(Default)]
struct Shared {
    functions: Mutex<Functions>,
    /// Readable while a hook is running.
    has_updater: AtomicBool,
}

#[derive(Default)]
struct Functions {
    updater: Option<Box<Updater>>,
    controller: Option<Box<Controller>>,
}

impl Hooks {
    /// No updater and no controller.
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

    /// Another handle. A hook that is set on either is set on both.
    #[doc(hidden)]
    pub fn share(&self) -> Self {
        Self(self.0.clone())
    }

    pub(crate) fn has_updater(&self) -> bool {
        self.0.has_updater.load(Ordering::Acquire)
    }

    pub(crate) fn update(&self, call: UpdateCall<'_>) -> Result<()> {
        self.0
            .functions
            .lock()
            .updater
            .as_mut()
            .map_or(Ok(()), |updater| guarded("updater", || updater(call)))
    }

    pub(crate) fn command(&self, call: CommandCall<'_>) -> Result<Bytes> {
        let Some(controller) = &mut self.0.functions.lock().controller else {
            invalid!("it has no controller; start it through run_server with one");
        };
        let reply = guarded("controller", || controller(call))?;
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

fn guarded<T>(name: &'static str, hook: impl FnOnce() -> Result<T, HookError>) -> Result<T> {
    let problem = match catch_panic(name, hook) {
        Ok(Ok(output)) => return Ok(output),
        Ok(Err(error)) => format!("failed: {error}"),
        Err(Error::Operation { problem, .. }) => problem,
        Err(other) => return Err(other),
    };
    Err(Error::Operation { name, problem: problem.chars().take(MAX_ERROR_CHARS).collect() })
}
