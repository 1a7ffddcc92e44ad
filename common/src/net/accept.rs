//! Takes a port's connections, up to the point where they speak HTTP.

use std::sync::Arc;
use std::time::Duration;

use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinHandle;
use tracing::instrument::WithSubscriber;

use super::access::Caller;
use super::places::Place;
use super::tls::{Accepted, Connection};
use super::{Access, Listener, socket};
use crate::{Error, Result};

const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

/// A connection that is ready for its first request.
pub(super) struct Arrival {
    pub(super) stream: Box<dyn Connection>,
    pub(super) caller: Caller,
    /// Tells it when the port closes.
    pub(super) watcher: Watcher,
}

impl Listener {
    /// Has `serve` see to each connection. After a `stop`, the task ends with the last of them.
    pub(super) fn accept<F: Future<Output = ()> + Send>(
        self,
        serve: impl Fn(Arrival) -> F + Clone + Send + Sync + 'static,
        mut stop: oneshot::Receiver<()>,
    ) -> Result<JoinHandle<()>> {
        let Self { socket, access, own_connections, .. } = self;
        let socket = TcpListener::from_std(socket).map_err(Error::io("listen"))?;
        let own = Arc::new(Semaphore::new(own_connections.min(Semaphore::MAX_PERMITS)));
        Ok(tokio::spawn(async move {
            let connections = GracefulShutdown::new();
            let accepting = async {
                loop {
                    let stream = next_connection(&socket).await;
                    let (access, serve, watcher) =
                        (access.clone(), serve.clone(), connections.watcher());
                    let (place, evicted) = Place::for_stranger();
                    let attend = async move |stream| {
                        let served = async {
                            let (stream, lacks_tls) = secure(&access, stream).await?;
                            serve(Arrival { stream, caller: Caller { place, lacks_tls }, watcher })
                                .await;
                            Some(())
                        };
                        tokio::select! {
                            _ = served => {}
                            Ok(()) = evicted => {}
                        }
                    };
                    match own.clone().try_acquire_owned() {
                        Ok(permit) => drop(tokio::spawn(async { (attend(stream).await, permit) })),
                        Err(_) => attend_elsewhere(stream, attend),
                    }
                    // So that one that is evicted has closed, and one that has spoken is admitted,
                    // before many more have come.
                    tokio::task::yield_now().await;
                }
            };
            tokio::select! {
                Ok(()) = &mut stop => {}
                () = accepting => {}
            }
            drop(socket);
            connections.shutdown().await;
        }))
    }
}

async fn next_connection(socket: &TcpListener) -> TcpStream {
    loop {
        match socket.accept().await {
            Ok((stream, _)) => {
                socket::tune(&stream);
                return stream;
            }
            // As when there are no more file descriptors.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Also returns whether it lacks the TLS that the port takes.
async fn secure(access: &Access, stream: TcpStream) -> Option<(Box<dyn Connection>, bool)> {
    match tokio::time::timeout(access.patience, access.tls.accept(stream)).await.ok()? {
        Ok(Accepted::AsRequired(stream)) => Some((stream, false)),
        Ok(Accepted::Unencrypted(stream)) => Some((Box::new(stream), true)),
        Err(error) => {
            tracing::debug!("a TLS handshake failed: {error}");
            None
        }
    }
}

/// If that fails, the connection is dropped, and its peer dials again.
fn attend_elsewhere<F>(stream: TcpStream, attend: impl FnOnce(TcpStream) -> F + Send + 'static)
where
    F: Future<Output = ()> + Send,
{
    let moved = async move {
        if let Ok(stream) = stream.into_std().and_then(TcpStream::from_std) {
            attend(stream).await;
        }
    };
    match crate::runtime::network_threads() {
        Ok(threads) => drop(threads.spawn(moved.with_current_subscriber())),
        Err(error) => tracing::warn!("{error}"),
    }
}
