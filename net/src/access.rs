//! Decides which requests a port admits, by their TLS and their token.

use std::sync::Arc;
use std::time::Duration;

use tonic::Status;

use crate::permits::Permit;
use crate::{Tls, Token};

/// The rules by which a port admits peers, and drops those that fall silent.
#[derive(Debug, Clone)]
pub struct Access {
    /// The job's secret.
    pub token: Option<Token>,
    /// Whether and how the port's connections are encrypted.
    pub tls: Tls,
    /// Whether the port may listen beyond loopback without a token.
    pub allow_anonymous: bool,
    /// How long a peer may be silent before it is pinged, and how long it then has to answer.
    pub timeout: Duration,
}

/// The connection that a request came on.
#[derive(Clone)]
pub(crate) struct Caller {
    /// The connection's permit under the process's limit on connections.
    pub(crate) permit: Arc<Permit>,
    /// Whether the connection is in plain text although the port takes TLS. Such a connection is
    /// good only for health checks, such as those of Kubernetes.
    pub(crate) lacks_tls: bool,
}

impl Access {
    /// Checks a request's TLS and token, and then counts its connection as admitted, which fails at
    /// the limit on connections. `offered` is the request's `authorization` header.
    pub(crate) fn admit(
        &self,
        caller: Option<&Caller>,
        offered: Option<&[u8]>,
    ) -> Result<(), Status> {
        let Some(Caller { permit, lacks_tls: false }) = caller else {
            return Err(Status::unauthenticated("the job needs TLS; set GRADMILL_TLS_CA"));
        };
        match (&self.token, offered) {
            (Some(_), None) => Err(Status::unauthenticated("the job needs a GRADMILL_TOKEN")),
            (Some(token), Some(offered)) if !token.matches(offered) => {
                Err(Status::unauthenticated("the job has another GRADMILL_TOKEN"))
            }
            _ => permit.admit(),
        }
    }
}
