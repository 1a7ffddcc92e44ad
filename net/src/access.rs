//! Whom a port lets in.

use std::sync::Arc;
use std::time::Duration;

use tonic::Status;

use crate::places::Place;
use crate::{Tls, Token};

/// Whom a port lets in, and keeps.
#[derive(Debug, Clone)]
pub struct Access {
    /// The job's secret.
    pub token: Option<Token>,
    /// Whether and how its connections are encrypted.
    pub tls: Tls,
    /// Whether to listen beyond loopback without one.
    pub allow_anonymous: bool,
    /// How long a peer may be silent before it is pinged, and how long it then has to answer.
    pub patience: Duration,
}

/// The connection that a request came on.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) place: Arc<Place>,
    /// It is in plain text, on a port that takes TLS. Health checks, such as those of Kubernetes,
    /// may be.
    pub(crate) lacks_tls: bool,
}

impl Access {
    /// `offered` is the request's `authorization`.
    pub(crate) fn admit(
        &self,
        caller: Option<&Caller>,
        offered: Option<&[u8]>,
    ) -> Result<(), Status> {
        let Some(Caller { place, lacks_tls: false }) = caller else {
            return Err(Status::unauthenticated("the job needs TLS; set GRADMILL_TLS_CA"));
        };
        match (&self.token, offered) {
            (Some(_), None) => Err(Status::unauthenticated("the job needs a GRADMILL_TOKEN")),
            (Some(token), Some(offered)) if !token.matches(offered) => {
                Err(Status::unauthenticated("the job has another GRADMILL_TOKEN"))
            }
            _ => place.keep(),
        }
    }
}
