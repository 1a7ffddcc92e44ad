//! The protocol as stock tonic clients see it, which shows that it is ordinary gRPC, and lets the
//! tests say what no gradmill node would.

use gradmill_proto::cluster::scheduler_client::SchedulerClient;
use gradmill_proto::cluster::server_client::ServerClient;
use gradmill_proto::cluster::*;
use tokio_stream::StreamExt;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::support::{self, DEADLINE, assert_mentions};

/// A stream that stays open after `messages`.
fn lasting<T>(messages: impl IntoIterator<Item = T>) -> impl tokio_stream::Stream<Item = T> {
    tokio_stream::iter(Vec::from_iter(messages)).chain(tokio_stream::pending())
}

async fn dial(address: &str) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap()
}

async fn next<T>(stream: &mut Streaming<T>) -> T {
    tokio::time::timeout(DEADLINE, stream.message()).await.unwrap().unwrap().unwrap()
}

async fn join(job: &support::Job, version: u32) -> Streaming<ToNode> {
    job.await_status(|status| status["members"][0]["state"] == "alive");
    let hello = Hello { version, role: Role::Worker.into(), incarnation: 5, ..Default::default() };
    let mut scheduler = SchedulerClient::new(dial(&format!("127.0.0.1:{}", job.port.number)).await);
    let session =
        scheduler.session(lasting([ToScheduler { kind: Some(to_scheduler::Kind::Hello(hello)) }]));
    session.await.unwrap().into_inner()
}

fn request(ticket: u64, kind: slice_request::Kind) -> Request {
    let request =
        SliceRequest { slice: Some(Slice::default()), ticket, priority: 0, kind: Some(kind) };
    Request { kind: Some(request::Kind::Slice(request)) }
}

fn init(shape: Vec<u64>, value: Vec<u8>) -> Request {
    let (key, mode) = (Some(key_spec::Key::Number(0)), Some(key_spec::Mode::Sync(Empty {})));
    let spec =
        KeySpec { key, shape, data_type: DataType::F32.into(), mode, mean: false, table: None };
    request(
        0,
        slice_request::Kind::Init(Init { spec: Some(spec), value: value.into(), state_slots: 0 }),
    )
}

/// Sends one request on a stream of its own, and returns the reply.
async fn exchange(server: &str, sender: Sender, request: Request) -> Result<SliceReply, Status> {
    let mut client = ServerClient::new(dial(server).await);
    let message = Requests { sender: Some(sender), requests: vec![request], ..Default::default() };
    let mut replies = client.exchange(lasting([message])).await?.into_inner();
    loop {
        if let Some(Reply { kind: Some(reply::Kind::Slice(reply)) }) =
            next(&mut replies).await.replies.pop()
        {
            return Ok(reply);
        }
    }
}

#[tokio::test]
async fn another_version_of_the_protocol_is_refused() {
    let job = support::Job::new(1, 1).start();
    let Some(to_node::Kind::Refusal(reason)) = next(&mut join(&job, 99).await).await.kind else {
        panic!()
    };
    assert_mentions(reason, &["protocol 99", &format!("scheduler {VERSION}")]);
}

#[tokio::test]
async fn a_server_survives_bad_requests_and_serves_good_ones() {
    let job = support::Job::new(1, 1).with("PS_HEARTBEAT_TIMEOUT", 100).start();
    let mut session = join(&job, VERSION).await;
    let Some(to_node::Kind::View(View { phase: Some(view::Phase::Running(job)) })) =
        next(&mut session).await.kind
    else {
        panic!()
    };
    let (server, sender) =
        (&job.servers[0].address, Sender { job: job.id, incarnation: 5, ..Default::default() });
    let pull = || request(1, slice_request::Kind::Pull(Pull::default()));

    for (sender, request, code) in [
        (Sender { incarnation: 6, ..sender }, pull(), Code::FailedPrecondition),
        (Sender { rank: 1, ..sender }, pull(), Code::FailedPrecondition),
        (Sender { job: !job.id, ..sender }, pull(), Code::FailedPrecondition),
        (Sender { share: 1, ..sender }, pull(), Code::FailedPrecondition),
        (Sender { rank: u32::MAX - 1, ..sender }, pull(), Code::Aborted),
        (sender, Request::default(), Code::InvalidArgument),
        (sender, init(vec![u64::MAX, 9], vec![]), Code::InvalidArgument),
        (sender, init(vec![1 << 20], vec![0; 4 << 20]), Code::ResourceExhausted),
    ] {
        assert_eq!(exchange(server, sender, request).await.unwrap_err().code(), code);
    }
    for request in [pull(), init(vec![2], vec![0; 7]), init(vec![1 << 60], vec![0; 1 << 20])] {
        let reply = exchange(server, sender, request).await.unwrap();
        assert!(
            matches!(reply.outcome, Some(Outcome { kind: Some(outcome::Kind::Rejected(_)) })),
            "{reply:?}"
        );
    }

    let value: Vec<_> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
    assert_eq!(
        exchange(server, sender, init(vec![1 << 18], value.clone())).await.unwrap().outcome,
        None
    );
    assert!(exchange(server, sender, pull()).await.unwrap().value.unwrap() == value);
}
