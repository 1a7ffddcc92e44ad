//! The HTTP paths of the scheduler.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use gradmill_net::exposition::Exposition;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

/// What an HTTP handler asks of the scheduler's event loop, with the channel for the answer.
pub(crate) enum Query {
    Metrics(oneshot::Sender<Exposition>),
    /// Asks for the JSON that the status page displays.
    Overview(oneshot::Sender<String>),
    /// Asks for the same after a second, or as soon as the job ends. Plain polling would miss the
    /// end, because the scheduler then exits.
    NextOverview(oneshot::Sender<String>),
}

type Queries = UnboundedSender<Query>;

pub(crate) fn routes(queries: Queries) -> Router {
    Router::new()
        .route("/", get(Html(include_str!("page.html"))))
        .route("/metrics", get(|queries| ask(queries, Query::Metrics)))
        .route("/page.json", get(|queries| ask_for_json(queries, Query::Overview)))
        .route("/next.json", get(|queries| ask_for_json(queries, Query::NextOverview)))
        .with_state(queries)
}

async fn ask<T>(
    State(queries): State<Queries>,
    query: fn(oneshot::Sender<T>) -> Query,
) -> Result<T, StatusCode> {
    let (reply, answer) = oneshot::channel();
    let _exiting = queries.send(query(reply));
    answer.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn ask_for_json(
    queries: State<Queries>,
    query: fn(oneshot::Sender<String>) -> Query,
) -> impl IntoResponse {
    ask(queries, query).await.map(|json| ([(header::CONTENT_TYPE, "application/json")], json))
}
