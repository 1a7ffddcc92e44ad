//! Takes a port's connections, up to the point where they speak HTTP.

use std::time::Duration;

use gradmill_common::{Error, Result};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::access::Caller;
use crate::migration::{Migration, Socket};
use crate::places::Place;
use crate::tls::{Accepted, Connection};
use crate::{Access, Listener, socket};

const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

/// A connection that is ready for its first request.
pub(crate) struct Arrival {
    pub(crate) stream: Box<dyn Connection>,
    pub(crate) caller: Caller,
    pub(crate) migration: Migration,
    /// Tells it when the port closes.
    pub(crate) watcher: Watcher,
}

impl Listener {
    /// Has `serve` see to each connection. After a `stop`, the task ends with the last of them.
    pub(crate) fn accept<F: Future<Output = ()> + Send>(
        self,
        serve: impl Fn(Arrival) -> F + Clone + Send + Sync + 'static,
        mut stop: oneshot::Receiver<()>,
    ) -> Result<JoinHandle<()>> {
        let Self { socket, access, .. } = self;
        let socket = TcpListener::from_std(socket).map_err(Error::io("listen"))?;
        Ok(tokio::spawn(async move {
            let connections = GracefulShutdown::new();
            let accepting = async {
                loop {
                    let stream = next_connection(&socket).await;
                    let (access, serve, watcher) =
                        (access.clone(), serve.clone(), connections.watcher());
                    let (place, evicted) = Place::for_stranger();
                    let migration = Migration::default();
                    migration.clone().spawn(async move {
                        let served = async {
                            let socket = Socket::new(stream, migration.clone());
                            let (stream, lacks_tls) = secure(&access, socket).await?;
                            let caller = Caller { place, lacks_tls };
                            serve(Arrival { stream, caller, migration, watcher }).await;
                            Some(())
                        };
                        tokio::select! {
                            _ = served => {}
                            Ok(()) = evicted => {}
                        }
                    });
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
async fn secure(access: &Access, stream: Socket) -> Option<(Box<dyn Connection>, bool)> {
    match tokio::time::timeout(access.patience, access.tls.accept(stream)).await.ok()? {
        Ok(Accepted::AsRequired(stream)) => Some((stream, false)),
        Ok(Accepted::Unencrypted(stream)) => Some((Box::new(stream), true)),
        Err(error) => {
            tracing::debug!("a TLS handshake failed: {error}");
            None
        }
    }
}
