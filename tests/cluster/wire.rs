//! Tests the protocol with stock tonic clients. That shows that it is ordinary gRPC, and lets the
//! tests send messages that no gradmill node would.

use gradmill_proto::cluster::scheduler_client::SchedulerClient;
use gradmill_proto::cluster::server_client::ServerClient;
use gradmill_proto::cluster::*;
use tokio_stream::StreamExt;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::support::{self, DEADLINE, array, assert_mentions, first};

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

fn hello() -> Hello {
    Hello { version: VERSION, role: Role::Worker.into(), credential: 5, ..Default::default() }
}

async fn join(job: &support::Job, hello: Hello) -> Streaming<ToNode> {
    job.await_status(|status| status["members"][0]["state"] == "alive");
    let mut scheduler = SchedulerClient::new(dial(&format!("127.0.0.1:{}", job.port.number)).await);
    let session =
        scheduler.session(lasting([ToScheduler { kind: Some(to_scheduler::Kind::Hello(hello)) }]));
    session.await.unwrap().into_inner()
}

async fn refusal(job: &support::Job, hello: Hello) -> String {
    match next(&mut join(job, hello).await).await.kind {
        Some(to_node::Kind::Refusal(reason)) => reason,
        other => panic!("{other:?}"),
    }
}

async fn running(session: &mut Streaming<ToNode>) -> JobView {
    match next(session).await.kind {
        Some(to_node::Kind::View(View { phase: Some(view::Phase::Running(job)) })) => job,
        other => panic!("{other:?}"),
    }
}

const PRIMARY: Option<sender::Peer> = Some(sender::Peer::Primary(Empty {}));

fn worker(rank: u32) -> Option<sender::Peer> {
    Some(sender::Peer::Worker(rank))
}

fn pull() -> Request {
    request(1, bucket_request::Kind::Pull(Pull::default()))
}

fn request(ticket: u64, kind: bucket_request::Kind) -> Request {
    let request =
        BucketRequest { bucket: Some(Bucket::default()), ticket, priority: 0, kind: Some(kind) };
    Request { kind: Some(request::Kind::Bucket(request)) }
}

fn init(shape: Vec<u64>, value: Vec<u8>) -> Request {
    let (key, mode) = (Some(key_spec::Key::Number(0)), Some(key_spec::Mode::Sync(Empty {})));
    let spec = KeySpec { key, shape, data_type: DataType::F32.into(), mode, ..Default::default() };
    request(
        0,
        bucket_request::Kind::Init(Init { spec: Some(spec), value: value.into(), state_slots: 0 }),
    )
}

/// Sends one request on a stream of its own, and returns the reply.
async fn exchange(server: &str, sender: Sender, request: Request) -> Result<BucketReply, Status> {
    let mut client = ServerClient::new(dial(server).await);
    let message = Requests { sender: Some(sender), requests: vec![request], ..Default::default() };
    let mut replies = client.exchange(lasting([message])).await?.into_inner();
    loop {
        if let Some(Reply { kind: Some(reply::Kind::Bucket(reply)) }) =
            next(&mut replies).await.replies.pop()
        {
            return Ok(reply);
        }
    }
}

#[tokio::test]
async fn another_version_of_the_protocol_is_refused() {
    let job = support::Job::new(1, 1).start();
    let reason = refusal(&job, Hello { version: 99, ..hello() }).await;
    assert_mentions(reason, &["protocol 99", &format!("scheduler {VERSION}")]);
}

#[tokio::test]
async fn a_server_survives_bad_requests_and_serves_good_ones() {
    let job = support::Job::new(1, 1).with("PS_HEARTBEAT_TIMEOUT", 100).start();
    let mut session = join(&job, hello()).await;
    let job = running(&mut session).await;
    let server = &job.servers[0].address;
    let sender = Sender { job: job.id, credential: 5, peer: worker(0), ..Default::default() };

    for (sender, request, code) in [
        (Sender { credential: 6, ..sender }, pull(), Code::FailedPrecondition),
        (Sender { peer: worker(1), ..sender }, pull(), Code::FailedPrecondition),
        (Sender { job: !job.id, ..sender }, pull(), Code::FailedPrecondition),
        (Sender { shard: 1000, ..sender }, pull(), Code::FailedPrecondition),
        (Sender { peer: PRIMARY, ..sender }, pull(), Code::Aborted),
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

/// Starts a job with one worker, which has stored a key.
fn job_at_work(job: support::Job) -> (support::Job, gradmill::KVStore) {
    let job = job.start();
    let kv = job.worker(0, |kv| kv.init("w", &array(&[1.0])).map(|()| kv).unwrap()).join();
    (job, kv)
}

fn assert_unharmed(mut job: support::Job, kv: gradmill::KVStore) {
    kv.push("w", &array(&[2.0])).unwrap();
    assert_eq!(first(&kv, "w"), 2.0);
    kv.close().unwrap();
    job.expect_success();
}

#[tokio::test]
async fn what_a_reader_is_told_does_not_let_it_act_as_a_member() {
    let (job, kv) = job_at_work(support::Job::new(1, 2).with("GRADMILL_REPLICAS", 2));
    let view = running(&mut join(&job, Hello { reader: true, ..hello() }).await).await;
    let (member, primary) = (view.workers[0].incarnation, view.servers[0].incarnation);

    assert_mentions(refusal(&job, Hello { credential: member, ..hello() }).await, &["worker"]);
    let sender = Sender { job: view.id, credential: member, peer: worker(0), ..Default::default() };
    let error = exchange(&view.servers[0].address, sender, pull()).await.unwrap_err();
    assert_eq!(error.code(), Code::FailedPrecondition);
    let sender = Sender { peer: PRIMARY, term: view.shards[0].term, credential: primary, ..sender };
    let error = exchange(&view.servers[1].address, sender, pull()).await.unwrap_err();
    assert_eq!(error.code(), Code::Aborted);
    assert_unharmed(job, kv);
}

#[tokio::test]
async fn an_oversized_message_is_refused_with_the_limit() {
    let (job, kv) = job_at_work(support::Job::new(1, 1));
    let large = Hello { process: "x".repeat(17 << 20), ..hello() };
    assert_mentions(refusal(&job, large).await, &["16777216"]);

    let view = running(&mut join(&job, Hello { reader: true, ..hello() }).await).await;
    let sender = Some(Sender {
        job: view.id,
        peer: Some(sender::Peer::Reader(Empty {})),
        ..Default::default()
    });
    let second = Requests { requests: vec![init(vec![1], vec![0; 5 << 20])], ..Default::default() };
    let mut client = ServerClient::new(dial(&view.servers[0].address).await);
    let replies =
        client.exchange(lasting([Requests { sender, ..Default::default() }, second])).await;
    let mut errors = replies.unwrap().into_inner().filter_map(Result::err);
    let error = tokio::time::timeout(DEADLINE, errors.next()).await.unwrap().unwrap();
    assert_mentions(error.message(), &["at most 4194304 bytes"]);
    assert_unharmed(job, kv);
}

/// Shared memory is offered within `Exchange`, so this test also covers access to it.
#[tokio::test]
async fn a_server_gives_no_stream_without_the_token() {
    let (job, kv) = job_at_work(support::Job::new(1, 1).with("GRADMILL_TOKEN", "secret"));
    let status = job.await_status(|_| true);
    let mut client =
        ServerClient::new(dial(status["members"][0]["address"].as_str().unwrap()).await);
    for offered in [None, Some("Bearer guess"), Some("Bearer secret2"), Some("secret")] {
        let mut request = tonic::Request::new(lasting([Requests::default()]));
        offered.map(|value| request.metadata_mut().insert("authorization", value.parse().unwrap()));
        assert_eq!(client.exchange(request).await.unwrap_err().code(), Code::Unauthenticated);
    }
    assert_unharmed(job, kv);
}
