//! Serves the status page and the metrics over HTTP/1, behind the job's token and TLS.

use std::convert::Infallible;

use base64::prelude::{BASE64_STANDARD, Engine};
use gradmill_common::Result;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::oneshot;
use tonic::Code;

use crate::accept::Arrival;
use crate::access::Caller;
use crate::exposition::Exposition;
use crate::{Access, Listener};

const MAX_HEADER_BYTES: usize = 32 << 10;

/// A page can load nothing from elsewhere, and cannot turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    img-src data:; connect-src 'self'; require-trusted-types-for 'script'";

/// What is at one path.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Resource {
    Html(&'static str),
    Json(String),
    Metrics(Exposition),
}

impl Listener {
    /// That of its root, for a browser.
    pub fn url(&self) -> String {
        format!(
            "{}://{}/",
            if self.access.tls.is_served() { "https" } else { "http" },
            self.advertised
        )
    }

    /// Serves, in a task of the present runtime, what `find` has at each path.
    pub fn serve_http<F>(
        mut self,
        find: impl Fn(&str) -> F + Clone + Send + Sync + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Option<Resource>> + Send + 'static,
    {
        self.access.tls = self.access.tls.for_http1();
        let access = self.access.clone();
        let serve = move |Arrival { stream, caller, .. }| {
            let (access, find) = (access.clone(), find.clone());
            let service = service_fn(move |request: Request<Incoming>| {
                let found = refusal(&access, &caller, &request)
                    .map_or_else(|| Ok(find(request.uri().path())), Err);
                async {
                    Ok::<_, Infallible>(match found {
                        Ok(resource) => offer(resource.await),
                        Err((status, reason)) => plain(status, &reason),
                    })
                }
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .max_buf_size(MAX_HEADER_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            async { drop(connection.await) }
        };
        self.accept(serve, oneshot::channel().1).map(drop)
    }
}

fn refusal(
    access: &Access,
    caller: &Caller,
    request: &Request<Incoming>,
) -> Option<(StatusCode, String)> {
    let offered = request.headers().get(header::AUTHORIZATION).map(as_bearer);
    match access.admit(Some(caller), offered.as_deref()) {
        // No challenge, or a browser would send the token in the clear.
        Err(_) if caller.lacks_tls => {
            Some((StatusCode::BAD_REQUEST, "the job needs TLS; use https".into()))
        }
        Err(status) if status.code() == Code::Unauthenticated => {
            Some((StatusCode::UNAUTHORIZED, status.message().into()))
        }
        Err(status) => Some((StatusCode::SERVICE_UNAVAILABLE, status.message().into())),
        Ok(()) if [Method::GET, Method::HEAD].contains(request.method()) => None,
        Ok(()) => Some((StatusCode::METHOD_NOT_ALLOWED, "this port only answers GET".into())),
    }
}

/// A browser sends the token as the password of any user.
fn as_bearer(authorization: &HeaderValue) -> Vec<u8> {
    let from_password = || {
        let pair =
            BASE64_STANDARD.decode(authorization.as_bytes().strip_prefix(b"Basic ")?).ok()?;
        Some([b"Bearer ", pair.splitn(2, |&byte| byte == b':').nth(1)?].concat())
    };
    from_password().unwrap_or_else(|| authorization.as_bytes().into())
}

fn offer(resource: Option<Resource>) -> Response<String> {
    match resource {
        Some(Resource::Html(page)) => respond("text/html; charset=utf-8", page.into()),
        Some(Resource::Json(text)) => respond("application/json", text),
        Some(Resource::Metrics(metrics)) => respond(prometheus::TEXT_FORMAT, metrics.into_text()),
        None => {
            plain(StatusCode::NOT_FOUND, "every node has /metrics, and the scheduler a page at /")
        }
    }
}

fn plain(status: StatusCode, reason: &str) -> Response<String> {
    let mut response = respond("text/plain; charset=utf-8", format!("{reason}\n"));
    *response.status_mut() = status;
    if status == StatusCode::UNAUTHORIZED {
        let challenge = HeaderValue::from_static(r#"Basic realm="gradmill", charset="UTF-8""#);
        response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
    }
    response
}

fn respond(content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
