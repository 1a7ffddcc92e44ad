//! Reports malformed requests as `INVALID_ARGUMENT`, so that they are not mistaken for a failed
//! job.
//!
//! tonic answers with `INTERNAL` when a request is cut short, missing or wrongly framed. The
//! gateway uses that code for a job that has failed, so a client would give up a job that is still
//! running.

use std::error::Error;
use std::task::{Context, Poll};

use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::NamedService;
use tonic::{Code, Status};

/// Wraps the gateway's service, and rewrites each `INTERNAL` status that has no source. The
/// service's own statuses have the job's failure as their source, and so pass unchanged.
#[derive(Clone)]
pub(crate) struct MalformedAsInvalid<S>(pub(crate) S);

impl<S: NamedService> NamedService for MalformedAsInvalid<S> {
    const NAME: &'static str = S::NAME;
}

impl<S, R, B> Service<R> for MalformedAsInvalid<S>
where
    S: Service<R, Response = http::Response<B>, Future: Send + 'static>,
    B: Default,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<S::Response, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let response = self.0.call(request);
        Box::pin(async move {
            let response = response.await?;
            Ok(match response.extensions().get::<Status>() {
                Some(status) if status.code() == Code::Internal && status.source().is_none() => {
                    let problem = format!("the request is malformed: {}", status.message());
                    Status::invalid_argument(problem).into_http()
                }
                _ => response,
            })
        })
    }
}
