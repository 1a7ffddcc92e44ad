//! Tests how a job forms, and which nodes it refuses.

use gradmill::{Config, KVStore};

use crate::support::*;

#[test]
fn roles_start_in_any_order_and_say_who_is_missing() {
    let job = Job::new(2, 1).with("GRADMILL_TIMEOUT", 60);
    let mut first = gradmill(&["bench", "tiny", "--steps", "1"], &job.worker_config(0));
    let mut server = gradmill(&["server"], &job.config);
    let absent =
        format!("waiting for the scheduler at 127.0.0.1:{}: connection refused", job.port.number);
    first.await_log(&absent);
    server.await_log(&absent);

    let mut scheduler = gradmill(&["scheduler"], &job.config);
    scheduler.await_log("waiting for worker 1 to join");
    let mut second = gradmill(&["bench", "tiny", "--steps", "1"], &job.config);
    assert_mentions(first.success(), &["median step"]);
    for node in [&mut second, &mut server, &mut scheduler] {
        node.success();
    }
}

#[test]
fn a_job_that_never_forms_ends_by_naming_who_is_missing() {
    let mut job = Job::new(2, 1).with("GRADMILL_TIMEOUT", 3).start();
    assert_refused(
        KVStore::create_with("dist_sync", &job.config),
        &["GRADMILL_TIMEOUT", "worker 1 to join"],
    );
    for node in &mut job.nodes {
        assert_mentions(node.failure(), &["the job waits for worker 1 to join"]);
    }
}

#[test]
fn a_node_with_other_counts_is_refused_with_both_numbers() {
    let mut job = Job::new(2, 1).start();
    let error = gradmill(&["server"], &job.config.clone().with("DMLC_NUM_WORKER", 3)).failure();
    assert_mentions(error, &["DMLC_NUM_WORKER is 3", "the scheduler's is 2"]);
    assert_eq!(job.run(|kv| (kv.rank(), kv.num_workers())), [(0, 2), (1, 2)]);
}

#[test]
fn a_missing_or_malformed_port_is_named() {
    let config = Job::new(1, 1).config;
    for role in ["scheduler", "server", "worker"] {
        for (port, problem) in [("", "not set"), ("90x1", "\"90x1\"")] {
            let config = config.clone().with("DMLC_ROLE", role).with("DMLC_PS_ROOT_PORT", port);
            assert_mentions(
                gradmill(&["train"], &config).failure(),
                &["DMLC_PS_ROOT_PORT", problem],
            );
        }
    }
    assert_mentions(
        gradmill(&[], &Config::from_vars([("DMLC_ROLE", "boss")])).failure(),
        &["DMLC_ROLE", "boss"],
    );
}

#[test]
fn a_newcomer_to_a_full_job_is_refused_and_does_no_harm() {
    let mut job = Job::new(2, 1).start();
    let config = job.config.clone();
    let sums = job.run(move |kv| {
        let join = |rank: &str| {
            KVStore::create_with("dist_sync", &config.clone().with("DMLC_WORKER_ID", rank))
        };
        assert_refused(join(""), &["already has all of its 2 workers"]);
        assert_refused(join("1"), &["worker 1, which is taken"]);
        assert_refused(join("2"), &["ranks go from 0 to 1"]);
        assert_mentions(gradmill(&["server"], &config).failure(), &["already has all"]);
        values(&kv.allreduce(&array(&[1.0]), gradmill::Reduce::Sum).unwrap())
    });
    assert_eq!(sums, [[2.0], [2.0]]);
}

#[test]
fn the_role_binaries_start_from_flags_alone() {
    let port = Port::reserve();
    let flags = format!("--root-uri localhost --root-port {} -n 1 -s 1", port.number);
    let start = |program, more: &str| {
        let line = format!("{more} {flags}");
        Process::start(program, &line.split_whitespace().collect::<Vec<_>>(), &Config::default())
    };
    let mut nodes = [
        start(env!("CARGO_BIN_EXE_gradmill-scheduler"), ""),
        start(env!("CARGO_BIN_EXE_gradmill-server"), ""),
    ];
    let report = start(env!("CARGO_BIN_EXE_gradmill-worker"), "train --epochs 1 --json").json();
    assert_eq!(report["rounds"], 12);
    for node in &mut nodes {
        node.success();
    }
}

#[test]
fn a_node_or_reader_of_another_job_is_refused() {
    let mut job = Job::new(1, 1).with("GRADMILL_JOB", "ours").start();
    let theirs = job.config.clone().with("GRADMILL_JOB", "theirs");
    let both = ["GRADMILL_JOB", "\"theirs\"", "\"ours\""];
    assert_refused(gradmill::KVStore::create_with("dist_sync", &theirs), &both);
    assert_refused(gradmill::Reader::connect_with(&theirs), &both);
    job.run(|_| ());
}
