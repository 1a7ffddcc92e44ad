//! The streaming method `Transfer`, for tensors that are too large for one message.
//!
//! A request stream has one call whose tensors are empty, followed by their bytes in pieces. The
//! reply stream has the same shape.

use bytes::{Bytes, BytesMut};
use gradmill_common::{Result, invalid};
use gradmill_proto::v1 as pb;
use gradmill_proto::v1::transfer_request::Kind;
use tonic::{Status, Streaming};

use crate::convert::{Refusal, layout};
use crate::limits::ReplyLimit;
use crate::verbs::Verbs;

const PIECE_BYTES: usize = 1 << 20;

/// Reads a request stream to its end, and returns its call with the tensors' data filled in.
pub(crate) async fn receive(mut requests: Streaming<pb::TransferRequest>) -> Result<Kind, Status> {
    let mut call = match requests.message().await?.and_then(|request| request.kind) {
        None | Some(Kind::Data(_)) => {
            return Err(Status::invalid_argument("a transfer starts with its call"));
        }
        Some(call) => call,
    };
    let sizes = sizes(&tensors(&mut call)).map_err(Refusal::from)?;
    let expected = sizes.iter().fold(0_usize, |total, &size| total.saturating_add(size));
    // The buffer grows with what arrives, so a client cannot allocate memory by announcing a size.
    let mut data = BytesMut::new();
    while data.len() <= expected
        && let Some(request) = requests.message().await?
    {
        match request.kind {
            Some(Kind::Data(piece)) => data.extend_from_slice(&piece),
            _ => {
                return Err(Status::invalid_argument(
                    "a transfer has one call, and then only data",
                ));
            }
        }
    }
    if data.len() != expected {
        let problem = format!("the tensors have {expected} bytes, but {} came", data.len());
        return Err(Status::invalid_argument(problem));
    }
    for (tensor, size) in tensors(&mut call).into_iter().zip(sizes) {
        tensor.data = data.split_to(size).freeze();
    }
    Ok(call)
}

/// Runs a call that `receive` has returned, and cuts its reply into pieces.
pub(crate) fn run(verbs: &Verbs, call: Kind) -> Result<Vec<pb::TransferResponse>, Refusal> {
    let (mut tensors, dropped) = match call {
        Kind::Init(request) => verbs.init(request).map(|_| Default::default())?,
        Kind::Push(request) => verbs.push(request).map(|_| Default::default())?,
        Kind::Pull(request) => {
            let pulled = verbs
                .pull(pb::PullRequest { as_values: false, ..request }, ReplyLimit::stream())?;
            (pulled.tensors, pulled.dropped)
        }
        Kind::PushPull(request) => {
            verbs.push_pull(request).map(|done| (done.tensors, done.dropped))?
        }
        Kind::Broadcast(request) => (verbs.broadcast(request)?.tensors, Vec::new()),
        Kind::AllReduce(request) => (Vec::from_iter(verbs.all_reduce(request)?.tensor), Vec::new()),
        Kind::PullRows(request) => {
            let pulled = verbs.pull_rows(
                pb::PullRowsRequest { as_values: false, ..request },
                ReplyLimit::stream(),
            )?;
            (pulled.tensors, pulled.dropped)
        }
        Kind::PushRows(request) => verbs.push_rows(request).map(|_| Default::default())?,
        Kind::SetRows(request) => verbs.set_rows(request).map(|_| Default::default())?,
        Kind::Data(_) => Default::default(),
    };
    let mut pieces = Vec::new();
    for data in tensors.iter_mut().map(|tensor| std::mem::take(&mut tensor.data)) {
        let piece =
            |piece| pb::TransferResponse { data: data.slice_ref(piece), ..Default::default() };
        pieces.extend(data.chunks(PIECE_BYTES).map(piece));
    }
    pieces.insert(0, pb::TransferResponse { tensors, dropped, data: Bytes::new() });
    Ok(pieces)
}

/// Returns the tensors that a call carries, in the order in which their bytes arrive.
fn tensors(call: &mut Kind) -> Vec<&mut pb::Tensor> {
    match call {
        Kind::Init(pb::InitRequest { tensors, .. })
        | Kind::Push(pb::PushRequest { tensors, .. })
        | Kind::PushPull(pb::PushPullRequest { tensors, .. })
        | Kind::Broadcast(pb::BroadcastRequest { tensors }) => tensors.iter_mut().collect(),
        Kind::PushRows(pb::PushRowsRequest { tables, .. })
        | Kind::SetRows(pb::SetRowsRequest { tables }) => {
            tables.iter_mut().filter_map(|rows| rows.tensor.as_mut()).collect()
        }
        Kind::AllReduce(request) => request.tensor.iter_mut().collect(),
        Kind::Pull(_) | Kind::PullRows(_) | Kind::Data(_) => Vec::new(),
    }
}

/// Returns how many bytes each tensor announces.
fn sizes(tensors: &[&mut pb::Tensor]) -> Result<Vec<usize>> {
    if tensors.iter().any(|tensor| !tensor.data.is_empty() || !tensor.values.is_empty()) {
        invalid!("in a transfer the tensors have no data or values; their bytes follow the call");
    }
    tensors.iter().map(|tensor| Ok(layout(tensor)?.bytes())).collect()
}
