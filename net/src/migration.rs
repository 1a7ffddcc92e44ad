//! Moves a connection to the thread that owns its shard.
//!
//! A server has one port, and learns which shard a connection is for only from its first message.
//! From then on the connection's tasks run, and its socket is polled, on that shard's thread alone.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::Handle;

/// A thread with a single-threaded runtime, to which connections can be moved.
#[derive(Debug, Clone)]
pub struct Thread {
    runtime: Handle,
    id: std::thread::ThreadId,
}

impl Thread {
    /// Returns the calling thread. Must be called inside the thread's runtime.
    pub fn current() -> Self {
        Self { runtime: Handle::current(), id: std::thread::current().id() }
    }
}

/// The thread that one connection is to move to, once that is known. Each request on the connection
/// has a clone among its extensions.
#[derive(Debug, Clone, Default)]
pub struct Migration(Arc<OnceLock<Thread>>);

impl Migration {
    /// Moves the connection to `thread`. Each of its tasks moves when it is next woken. Only the
    /// first call has an effect.
    pub fn move_to(&self, thread: Thread) {
        self.0.get_or_init(|| thread);
    }

    /// Spawns a task that moves with the connection.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let migration = self.clone();
        let mut task = Some(Box::pin(task));
        tokio::spawn(std::future::poll_fn(move |context| {
            match (migration.0.get(), task.as_mut()) {
                (Some(thread), _) if !migration.has_arrived() => {
                    if let Some(task) = task.take() {
                        thread.runtime.spawn(task);
                    }
                    Poll::Ready(())
                }
                (_, Some(task)) => task.as_mut().poll(context),
                (_, None) => Poll::Ready(()),
            }
        }));
    }

    /// Returns whether the caller is running on the connection's destination thread.
    fn has_arrived(&self) -> bool {
        self.0.get().is_some_and(|thread| thread.id == std::thread::current().id())
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Migration {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}

/// A TCP socket that registers itself with the new thread's runtime once its task has moved.
pub(crate) struct Socket {
    /// `None` if registering with the new runtime has failed.
    stream: Option<TcpStream>,
    /// `None` once the socket has moved.
    migration: Option<Migration>,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, migration: Migration) -> Self {
        Self { stream: Some(stream), migration: Some(migration) }
    }

    /// Returns the stream, after registering it with this thread's runtime if its task has just
    /// moved here.
    pub(crate) fn stream(&mut self) -> io::Result<&mut TcpStream> {
        if self.migration.take_if(|migration| migration.has_arrived()).is_some()
            && let Some(stream) = self.stream.take()
        {
            self.stream = Some(TcpStream::from_std(stream.into_std()?)?);
        }
        self.stream.as_mut().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(self.get_mut().stream()?).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(self.get_mut().stream()?).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(self.get_mut().stream()?).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.get_mut().stream()?).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.get_mut().stream()?).poll_shutdown(context)
    }
}
