//! Keeps INTERNAL for a job that has failed.
//!
//! gRPC itself answers with that code when a request is cut short, missing or wrongly framed. A
//! client would then give up a job that is running.

use std::error::Error;
use std::task::{Context, Poll};

use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::NamedService;
use tonic::{Code, Status};

/// Wraps the gateway's service, whose own INTERNAL statuses have the job's failure as their source.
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
