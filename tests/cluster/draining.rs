//! Tests that results stay bit-identical while servers join and leave a running job.

use gradmill::{InitOptions, Optimizer, Reader};
use rustix::process::Signal;

use crate::replicas::train;
use crate::support::*;

/// Trains on two workers while `change` adds and removes servers, and compares the result with that
/// of an undisturbed job.
fn keeps_its_bits(job: Job, change: impl FnOnce(&mut Job, &RoundLoop)) {
    let mut job = job.with("GRADMILL_MAX_SERVERS", 4).start();
    let round_loop = RoundLoop::until(u64::MAX);
    let workers = [0, 1].map(|rank| {
        let round_loop = round_loop.clone();
        job.worker(rank, move |kv| {
            let result = train(&kv, &round_loop);
            kv.close().unwrap();
            result
        })
    });
    round_loop.await_rounds();
    change(&mut job, &round_loop);
    let rounds = round_loop.finish();
    let results = Vec::from(workers.map(Running::join));
    job.expect_success();
    assert!(results == Job::new(2, 1).start().run(move |kv| train(kv, &RoundLoop::until(rounds))));
}

fn drain(job: &Job, rank: u32) -> Process {
    gradmill(&["drain", "--server", &rank.to_string()], &job.config)
}

#[test]
fn a_job_grows_to_three_servers_and_ends_on_one_that_it_did_not_start_with() {
    keeps_its_bits(Job::new(2, 1), |job, round_loop| {
        job.add_server();
        job.add_server();
        drain(job, 0).success();
        job.nodes[1].success();
        round_loop.await_rounds();
        job.nodes[2].signal(Signal::TERM);
        job.nodes[2].success();
        assert_mentions(drain(job, 2).failure(), &["no other server would be left"]);
        assert_mentions(drain(job, 3).failure(), &["server 3 is not in a running job"]);
    });
}

#[test]
fn backups_are_made_again_without_the_lost_server() {
    keeps_its_bits(Job::new(2, 2).with("GRADMILL_REPLICAS", 2), |job, round_loop| {
        job.add_server();
        job.await_repair();
        drop(job.nodes.remove(1));
        job.await_status(|status| status["members"][0]["state"] == "lost");
        job.await_repair();
        round_loop.await_rounds();
        drop(job.nodes.remove(1));
    });
}

#[test]
fn a_reader_follows_the_shards() {
    let mut job = Job::new(1, 1).with("GRADMILL_MAX_SERVERS", 2).start();
    let kv = job.worker(0, |kv| kv).join();
    kv.init_with("w", &filled(600_000, 0.0), InitOptions::new().optimizer(Optimizer::sgd(1.0)))
        .unwrap();
    let reader = Reader::connect_with(&job.config).unwrap();
    assert_eq!(values(&reader.get("w").unwrap()), vec![0.0; 600_000]);
    job.add_server();
    assert_mentions(gradmill(&["server"], &job.config).failure(), &["server"]);
    drain(&job, 0).success();
    kv.pushpull("w", &filled(600_000, -1.0), &filled(600_000, 0.0)).unwrap();
    assert_eq!(values(&reader.get("w").unwrap()), vec![1.0; 600_000]);
    kv.close().unwrap();
    job.expect_success();
}
