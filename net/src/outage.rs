//! The reasons why a connection breaks or cannot be made.

use std::error::Error;
use std::io;

use gradmill_common::error::root_cause;
use tonic::{Code, Status};

/// Why there is no connection.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Outage {
    /// The host is there, but nothing listens on the port.
    #[error("connection refused")]
    Refused,
    /// The peer does not accept our token or certificate.
    #[error("{0}")]
    Denied(String),
    /// We do not accept the peer's certificate.
    #[error(
        "its certificate is not accepted here ({0}); see GRADMILL_TLS_CA and GRADMILL_TLS_NAME"
    )]
    Untrusted(String),
    /// The peer takes no more connections, or no message of that size.
    #[error("{0}")]
    OverLimit(String),
    /// The server is up, but will not serve this stream yet, because the two nodes have seen
    /// different epochs of the job.
    #[error("{0}")]
    NotServing(String),
    /// Any other failure, which may be temporary.
    #[error("{0}")]
    Broken(String),
}

impl Outage {
    pub(crate) fn from_error(error: impl Error + 'static) -> Self {
        Self::from_cause(&error)
    }

    fn from_cause(error: &(dyn Error + 'static)) -> Self {
        let cause = root_cause(error);
        match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionRefused) => Self::Refused,
            _ => Self::Broken(cause.to_string()),
        }
    }
}

impl From<tonic::transport::Error> for Outage {
    fn from(error: tonic::transport::Error) -> Self {
        Self::from_cause(&error)
    }
}

impl From<hyper::Error> for Outage {
    fn from(error: hyper::Error) -> Self {
        Self::from_error(error)
    }
}

impl From<Status> for Outage {
    fn from(status: Status) -> Self {
        match (status.code(), status.source()) {
            (Code::Unauthenticated, _) => Self::Denied(status.message().into()),
            (Code::ResourceExhausted, None) => Self::OverLimit(status.message().into()),
            (Code::Aborted, _) => Self::NotServing(status.message().into()),
            (_, Some(cause)) => Self::from_cause(cause),
            (code, None) if status.message().is_empty() => Self::Broken(code.description().into()),
            (_, None) => Self::Broken(status.message().into()),
        }
    }
}
