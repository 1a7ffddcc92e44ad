//! Measures what one push costs a server as the number of workers grows, with no network.
//!
//! `cargo run --release -p gradmill-server --example scaling`

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::Context;
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::key::{KeySpec, Mode, Reduce};
use gradmill_common::node::Role;
use gradmill_common::optim::Optimizer;
use gradmill_net::config::Config;
use gradmill_proto::data::{
    BucketId, Form, Operation, Outcome, Peer, Push, Reply, Request, Update,
};
use gradmill_proto::job::{Holder, JobView, Replicas};
use gradmill_server::{Action, Event, Pools, Server, ShardEvent};

const ELEMENTS: usize = 256;
const PUSHES: u64 = 1 << 20;

/// Hands the server one request, and runs all the work that follows from it. Panics if the
/// server refuses a request, because a refusal would be timed in place of the work.
fn serve(server: &mut Server, rank: u32, ticket: u64, op: Operation) {
    let request = Request::Bucket { bucket: BucketId::of_key(0), keys: 1, ticket, priority: 0, op };
    let mut events = VecDeque::from([ShardEvent::Request(Peer::Worker(rank), request)]);
    while let Some(event) = events.pop_front() {
        for (_, action) in server.step(Instant::now(), Event::Shard(0, event)) {
            match action {
                Action::Compute { bucket, store, work } => {
                    let report = store.run(work, None);
                    events.extend(report.map(|report| ShardEvent::Computed(bucket, report)));
                }
                Action::Reply(_, Reply::Bucket { outcome, .. }) => {
                    assert_eq!(outcome, Outcome::Done)
                }
                _ => {}
            }
        }
    }
}

fn nanoseconds_for_a_push(mode: Mode, workers: u32, pushes: u64) -> Result<f64> {
    let config = Config::default().for_one_host(1, workers, 1).for_role(Role::Server)?;
    let job = JobView {
        first_workers: workers,
        first_servers: 1,
        workers: vec![Holder::default(); workers as usize],
        servers: vec![Holder::default()],
        shards: vec![Replicas::default()],
        ..JobView::default()
    };
    let mut server = Server::for_threads(
        &config,
        &job,
        Context::Cpu.device()?,
        &[Pools::default()],
        Instant::now(),
    )
    .remove(0);
    let spec =
        KeySpec::new("w".into(), Layout::new(&[ELEMENTS], DType::F32)?, None, mode, Reduce::Sum);
    let ones = Bytes::from(1_f32.to_le_bytes().repeat(ELEMENTS));
    serve(
        &mut server,
        0,
        0,
        Operation::Init { spec: Arc::new(spec), value: ones.clone(), state_slots: 0 },
    );

    let update = Update::Optimizer(Arc::new(Optimizer::sgd(1e-3).settings(0)?));
    let start = Instant::now();
    for round in 0..pushes / u64::from(workers) {
        // The number of workers is a power of two, so an odd stride visits every rank, out of
        // order.
        for rank in (0..workers).map(|turn| turn * 389 % workers) {
            let push = Push {
                round,
                step: round + 1,
                position: None,
                gradient: Some(ones.clone()),
                form: Form::Dense,
                magnitude: None,
                weight: 1.0,
                update: update.clone(),
                pull: true,
                pull_codec: None,
            };
            serve(&mut server, rank, round + 1, Operation::Push(push));
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e9 / pushes as f64)
}

fn main() -> Result<()> {
    compare(PUSHES)
}

fn compare(pushes: u64) -> Result<()> {
    for mode in [Mode::Sync, Mode::Async, Mode::Stale(1), Mode::quorum(8)] {
        let few = nanoseconds_for_a_push(mode, 8, pushes)?;
        let many = nanoseconds_for_a_push(mode, 1024, pushes)?;
        println!(
            "{mode}: {few:.0} ns with 8 workers, {many:.0} ns with 1,024: {:.2} times",
            many / few
        );
    }
    Ok(())
}

#[test]
fn the_server_takes_every_push() -> Result<()> {
    compare(2048)
}
