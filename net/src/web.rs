//! Serves the status page and the metrics over HTTP/1, behind the job's token and TLS.

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use gradmill_common::Result;
use headers::authorization::Basic;
use headers::{Authorization, HeaderMapExt};
use http::{HeaderMap, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::sync::oneshot;
use tonic::Code;

use crate::accept::Arrival;
use crate::access::Caller;
use crate::exposition::Exposition;
use crate::{Access, Listener};

const MAX_HEADER_BYTES: usize = 32 << 10;

/// Forbids the page to load anything from elsewhere, and to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    img-src data:; connect-src 'self'; require-trusted-types-for 'script'";

impl Listener {
    /// Returns the URL at which a browser reaches this listener.
    pub fn url(&self) -> String {
        let scheme = if self.access.tls.is_served() { "https" } else { "http" };
        format!("{scheme}://{}/", self.advertised)
    }

    /// Serves `routes` in a task of the current runtime.
    pub fn serve_http(mut self, routes: Router) -> Result<()> {
        self.access.tls = self.access.tls.for_http1();
        let access = self.access.clone();
        let not_found = "every node has /metrics, and the scheduler a page at /\n";
        let routes = routes.fallback((StatusCode::NOT_FOUND, not_found));
        let serve = move |Arrival { stream, caller, .. }| {
            let guard = middleware::from_fn_with_state((access.clone(), caller), guard);
            let service = TowerToHyperService::new(routes.clone().layer(guard));
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .max_buf_size(MAX_HEADER_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            async { drop(connection.await) }
        };
        self.accept(serve, oneshot::channel().1).map(drop)
    }
}

impl IntoResponse for Exposition {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], self.into_text()).into_response()
    }
}

/// Lets a request through only if the job admits its caller, and adds the security headers.
async fn guard(
    State((access, caller)): State<(Access, Caller)>,
    request: Request,
    next: Next,
) -> impl IntoResponse {
    let response = match access.admit(Some(&caller), offered_token(request.headers()).as_deref()) {
        Ok(()) => next.run(request).await,
        // This must not ask for a password, or a browser would send the token in the clear.
        Err(_) if caller.lacks_tls => {
            (StatusCode::BAD_REQUEST, "the job needs TLS; use https\n").into_response()
        }
        Err(status) if status.code() == Code::Unauthenticated => {
            let ask = [(header::WWW_AUTHENTICATE, r#"Basic realm="gradmill", charset="UTF-8""#)];
            (StatusCode::UNAUTHORIZED, ask, format!("{}\n", status.message())).into_response()
        }
        Err(status) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", status.message())).into_response()
        }
    };
    let security = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (security, response)
}

/// Returns the request's credentials in the form `Bearer TOKEN`. A browser sends the token as the
/// password of any user.
fn offered_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    match headers.typed_get::<Authorization<Basic>>() {
        Some(login) => Some(format!("Bearer {}", login.password()).into()),
        None => Some(headers.get(header::AUTHORIZATION)?.as_bytes().into()),
    }
}
