//! The gRPC methods. Most of them only pass their request to the matching method of `Verbs`, under
//! the client's deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gradmill_proto::v1 as pb;
use gradmill_proto::v1::kv_store_server::KvStore;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::convert::Refusal;
use crate::deadline::Deadline;
use crate::limits::ReplyLimit;
use crate::verbs::Verbs;
use crate::{Gateway, pieces, snapshots};

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub(crate) Arc<Gateway>);

impl Service {
    /// Runs a verb on the current store, and waits for it until the deadline.
    async fn answer<T: Send + 'static>(
        &self,
        deadline: Deadline,
        verb: impl FnOnce(&Gateway, &Verbs) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        Ok(Response::new(deadline.limit(self.0.call(0, verb)).await??))
    }

    /// Like `forward`, but for a read, which runs on a snapshot unless `snapshot` is 0.
    async fn read<R: Send + 'static, T: Send + 'static>(
        &self,
        snapshot: u64,
        request: Request<R>,
        verb: fn(&Verbs, R) -> Result<T, Refusal>,
    ) -> Reply<T> {
        let deadline = Deadline::of(&request);
        let call = self.0.call(snapshot, move |_, verbs| verb(verbs, request.into_inner()));
        Ok(Response::new(deadline.limit(call).await??))
    }

    /// If `request` repeats a `PushPull`, waits for the original call to end. This wait holds no
    /// thread, since a client may give up and repeat any number of times.
    async fn await_first_call(
        &self,
        deadline: Deadline,
        request: &pb::PushPullRequest,
    ) -> Result<(), Status> {
        let wait = async {
            let endings =
                self.0.joined().await.map(|verbs| verbs.first_calls(request)).unwrap_or_default();
            for ending in endings {
                ending.wait().await;
            }
        };
        deadline.limit(wait).await
    }

    /// Passes a request to a verb on the current store.
    async fn forward<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<R>,
        verb: fn(&Verbs, R) -> Result<T, Refusal>,
    ) -> Reply<T> {
        self.answer(Deadline::of(&request), move |_, verbs| verb(verbs, request.into_inner())).await
    }
}

/// Serves an `Attach` stream, which ties the gateway to its client. The stream stays open until the
/// gateway ends, and losing it before a `Close` aborts the gateway.
async fn serve_attachment(
    gateway: Arc<Gateway>,
    stream: mpsc::Sender<Result<pb::AttachResponse, Status>>,
) {
    let follow = async {
        let info = gateway.joined().await?.info();
        let _found_closed_below = stream.send(Ok(pb::AttachResponse { info })).await;
        gateway.end.wait().await.result.clone()
    };
    tokio::select! {
        biased;
        result = follow => if let Err(error) = result {
            let _nobody_listens = stream.send(Err(Refusal::from(error).into())).await;
        },
        () = stream.closed() => if !gateway.is_closing() {
            gateway.clone().abort("its client went away without calling Close".into()).await;
        },
    }
}

#[tonic::async_trait]
impl KvStore for Service {
    type AttachStream = ReceiverStream<Result<pb::AttachResponse, Status>>;
    type SnapshotStream = ReceiverStream<Result<pb::SnapshotResponse, Status>>;
    type TransferStream =
        tokio_stream::Iter<std::vec::IntoIter<Result<pb::TransferResponse, Status>>>;

    async fn attach(&self, _: Request<pb::AttachRequest>) -> Reply<Self::AttachStream> {
        if self.0.purpose.ends_with_client() && self.0.is_attached.swap(true, Ordering::Relaxed) {
            return Err(Status::already_exists(
                "a client is attached; each needs a gateway of its own",
            ));
        }
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(serve_attachment(self.0.clone(), sender));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn get_info(&self, request: Request<pb::GetInfoRequest>) -> Reply<pb::GetInfoResponse> {
        self.answer(Deadline::of(&request), |_, verbs| {
            Ok(pb::GetInfoResponse { info: verbs.info() })
        })
        .await
    }

    async fn transfer(
        &self,
        requests: Request<Streaming<pb::TransferRequest>>,
    ) -> Reply<Self::TransferStream> {
        let deadline = Deadline::of(&requests);
        let call = deadline.limit(pieces::receive(requests.into_inner())).await??;
        if let pb::transfer_request::Kind::PushPull(request) = &call {
            self.await_first_call(deadline, request).await?;
        }
        let snapshot = match &call {
            pb::transfer_request::Kind::Pull(request) => request.snapshot,
            pb::transfer_request::Kind::PullRows(request) => request.snapshot,
            _ => 0,
        };
        let call = self.0.call(snapshot, |_, verbs| pieces::run(verbs, call));
        let pieces = deadline.limit(call).await??;
        Ok(Response::new(tokio_stream::iter(Vec::from_iter(pieces.into_iter().map(Ok)))))
    }

    async fn snapshot(&self, request: Request<pb::SnapshotRequest>) -> Reply<Self::SnapshotStream> {
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(snapshots::hold(self.0.clone(), request.into_inner().after, sender));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn close(&self, request: Request<pb::CloseRequest>) -> Reply<pb::CloseResponse> {
        let skip_barrier = request.get_ref().skip_barrier;
        self.answer(Deadline::of(&request), move |gateway, verbs| {
            Ok(gateway.close(verbs, skip_barrier).map(|()| pb::CloseResponse {})?)
        })
        .await
    }

    async fn abort(&self, request: Request<pb::AbortRequest>) -> Reply<pb::AbortResponse> {
        self.0.clone().abort(request.into_inner().reason).await;
        Ok(Response::new(pb::AbortResponse {}))
    }

    async fn list_keys(
        &self,
        request: Request<pb::ListKeysRequest>,
    ) -> Reply<pb::ListKeysResponse> {
        self.forward(request, Verbs::list_keys).await
    }

    async fn init(&self, request: Request<pb::InitRequest>) -> Reply<pb::InitResponse> {
        self.forward(request, Verbs::init).await
    }

    async fn push(&self, request: Request<pb::PushRequest>) -> Reply<pb::PushResponse> {
        self.forward(request, Verbs::push).await
    }

    async fn pull(&self, request: Request<pb::PullRequest>) -> Reply<pb::PullResponse> {
        self.read(request.get_ref().snapshot, request, |verbs, request| {
            verbs.pull(request, ReplyLimit::unary())
        })
        .await
    }

    async fn push_pull(
        &self,
        request: Request<pb::PushPullRequest>,
    ) -> Reply<pb::PushPullResponse> {
        self.await_first_call(Deadline::of(&request), request.get_ref()).await?;
        self.forward(request, Verbs::push_pull).await
    }

    async fn abstain(&self, request: Request<pb::AbstainRequest>) -> Reply<pb::AbstainResponse> {
        self.forward(request, Verbs::abstain).await
    }

    async fn broadcast(
        &self,
        request: Request<pb::BroadcastRequest>,
    ) -> Reply<pb::BroadcastResponse> {
        self.forward(request, Verbs::broadcast).await
    }

    async fn all_reduce(
        &self,
        request: Request<pb::AllReduceRequest>,
    ) -> Reply<pb::AllReduceResponse> {
        self.forward(request, Verbs::all_reduce).await
    }

    async fn begin_step(
        &self,
        request: Request<pb::BeginStepRequest>,
    ) -> Reply<pb::BeginStepResponse> {
        self.forward(request, Verbs::begin_step).await
    }

    async fn next_part(
        &self,
        request: Request<pb::NextPartRequest>,
    ) -> Reply<pb::NextPartResponse> {
        self.forward(request, Verbs::next_part).await
    }

    async fn commit_step(
        &self,
        request: Request<pb::CommitStepRequest>,
    ) -> Reply<pb::CommitStepResponse> {
        self.forward(request, Verbs::commit_step).await
    }

    async fn discard_step(
        &self,
        request: Request<pb::DiscardStepRequest>,
    ) -> Reply<pb::DiscardStepResponse> {
        self.forward(request, Verbs::discard_step).await
    }

    async fn flush(&self, request: Request<pb::FlushRequest>) -> Reply<pb::FlushResponse> {
        self.forward(request, Verbs::flush).await
    }

    async fn set_optimizer(
        &self,
        request: Request<pb::SetOptimizerRequest>,
    ) -> Reply<pb::SetOptimizerResponse> {
        self.forward(request, Verbs::set_optimizer).await
    }

    async fn set_learning_rate(
        &self,
        request: Request<pb::SetLearningRateRequest>,
    ) -> Reply<pb::SetLearningRateResponse> {
        self.forward(request, Verbs::set_learning_rate).await
    }

    async fn set_compression(
        &self,
        request: Request<pb::SetCompressionRequest>,
    ) -> Reply<pb::SetCompressionResponse> {
        self.forward(request, Verbs::set_compression).await
    }

    async fn barrier(&self, request: Request<pb::BarrierRequest>) -> Reply<pb::BarrierResponse> {
        self.forward(request, Verbs::barrier).await
    }

    async fn resume_round(
        &self,
        request: Request<pb::ResumeRoundRequest>,
    ) -> Reply<pb::ResumeRoundResponse> {
        self.forward(request, Verbs::resume_round).await
    }

    async fn save(&self, request: Request<pb::SaveRequest>) -> Reply<pb::SaveResponse> {
        self.forward(request, Verbs::save).await
    }

    async fn await_save(
        &self,
        request: Request<pb::AwaitSaveRequest>,
    ) -> Reply<pb::AwaitSaveResponse> {
        self.forward(request, Verbs::await_save).await
    }

    async fn load(&self, request: Request<pb::LoadRequest>) -> Reply<pb::LoadResponse> {
        self.forward(request, Verbs::load).await
    }

    async fn send_command(
        &self,
        request: Request<pb::SendCommandRequest>,
    ) -> Reply<pb::SendCommandResponse> {
        self.forward(request, Verbs::send_command).await
    }

    async fn count_dead_nodes(
        &self,
        request: Request<pb::CountDeadNodesRequest>,
    ) -> Reply<pb::CountDeadNodesResponse> {
        self.forward(request, Verbs::count_dead_nodes).await
    }

    async fn init_table(
        &self,
        request: Request<pb::InitTableRequest>,
    ) -> Reply<pb::InitTableResponse> {
        self.forward(request, Verbs::init_table).await
    }

    async fn pull_rows(
        &self,
        request: Request<pb::PullRowsRequest>,
    ) -> Reply<pb::PullRowsResponse> {
        self.read(request.get_ref().snapshot, request, |verbs, request| {
            verbs.pull_rows(request, ReplyLimit::unary())
        })
        .await
    }

    async fn push_rows(
        &self,
        request: Request<pb::PushRowsRequest>,
    ) -> Reply<pb::PushRowsResponse> {
        self.forward(request, Verbs::push_rows).await
    }

    async fn set_rows(&self, request: Request<pb::SetRowsRequest>) -> Reply<pb::SetRowsResponse> {
        self.forward(request, Verbs::set_rows).await
    }

    async fn delete_rows(
        &self,
        request: Request<pb::DeleteRowsRequest>,
    ) -> Reply<pb::DeleteRowsResponse> {
        self.forward(request, Verbs::delete_rows).await
    }

    async fn count_rows(
        &self,
        request: Request<pb::CountRowsRequest>,
    ) -> Reply<pb::CountRowsResponse> {
        self.read(request.get_ref().snapshot, request, Verbs::count_rows).await
    }

    async fn scan_rows(
        &self,
        request: Request<pb::ScanRowsRequest>,
    ) -> Reply<pb::ScanRowsResponse> {
        self.read(request.get_ref().snapshot, request, Verbs::scan_rows).await
    }
}
