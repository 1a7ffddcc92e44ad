//! Accepts a port's connections, gives each a permit under the connection limit, and does the TLS
//! handshake. The gRPC server and the status page take over from there.

use std::time::Duration;

use gradmill_common::{Error, Result};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::access::Caller;
use crate::migration::{Migration, Socket};
use crate::permits::Permit;
use crate::tls::{Accepted, Connection};
use crate::{Access, Listener, socket};

/// How long to wait before trying again after `accept` has failed.
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

/// A connection that is ready for its first request.
pub(crate) struct Arrival {
    pub(crate) stream: Box<dyn Connection>,
    pub(crate) caller: Caller,
    pub(crate) migration: Migration,
    /// Tells the connection to shut down gracefully when the port closes.
    pub(crate) watcher: Watcher,
}

impl Listener {
    /// Spawns a task that accepts connections and runs `serve` on each. Once `stop` fires, the task
    /// closes the port, and ends when the last connection has ended.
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
                    let access = access.clone();
                    let serve = serve.clone();
                    let watcher = connections.watcher();
                    let (permit, evicted) = Permit::for_stranger();
                    let migration = Migration::default();
                    migration.clone().spawn(async move {
                        let served = async {
                            let socket = Socket::new(stream, migration.clone());
                            let (stream, lacks_tls) = secure(&access, socket).await?;
                            let caller = Caller { permit, lacks_tls };
                            serve(Arrival { stream, caller, migration, watcher }).await;
                            Some(())
                        };
                        tokio::select! {
                            _ = served => {}
                            Ok(()) = evicted => {}
                        }
                    });
                    // Yield, so that an evicted connection gets to close, and a connection that has
                    // sent a request gets admitted, before many more are accepted.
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
            // This happens, for example, when the process has run out of file descriptors.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Does the TLS handshake, if there is one. Returns the connection and whether it is in plain text
/// on a port that takes TLS, or `None` if the handshake fails or times out.
async fn secure(access: &Access, stream: Socket) -> Option<(Box<dyn Connection>, bool)> {
    match tokio::time::timeout(access.timeout, access.tls.accept(stream)).await.ok()? {
        Ok(Accepted::AsRequired(stream)) => Some((stream, false)),
        Ok(Accepted::Unencrypted(stream)) => Some((Box::new(stream), true)),
        Err(error) => {
            tracing::debug!("a TLS handshake failed: {error}");
            None
        }
    }
}
