//! Tests that a restarted scheduler takes over its running job.

use gradmill::{NodeId, Reader};

use crate::support::*;

#[test]
fn members_keys_and_barriers_survive_restarts() {
    let mut job = Job::new(3, 2).start();
    let workers = [0, 1, 2].map(|rank| {
        job.worker(rank, |kv| {
            kv.init(["a", "b"], [&filled(300_000, 1.0), &array(&[2.0])])
                .and_then(|()| kv.barrier())
                .map(|()| kv)
                .unwrap()
        })
    });
    let [early, late, leaver] = workers.map(Running::join);
    let reader = Reader::connect_with(&job.config).unwrap();
    leaver.set_barrier_before_exit(false);
    leaver.close().unwrap();
    let barrier = early.barrier_async();
    let before = job.await_status(|status| status["waits"][0]["what"] == "barrier 1");

    job.restart(NodeId::SCHEDULER);
    let after = job.await_status(|status| status["waits"][0]["what"] == "barrier 1");
    assert_eq!(after["waits"][0]["awaited"], serde_json::json!([{"role": "worker", "rank": 1}]));
    for field in ["state", "address", "bytes"] {
        for index in 0..5 {
            assert_eq!(before["members"][index][field], after["members"][index][field]);
        }
    }
    late.barrier().and(barrier.wait()).unwrap();

    job.restart(NodeId::SCHEDULER);
    assert_refused(late.init("a", &array(&[0.0])), &["already initialised"]);
    for kv in [&early, &late] {
        kv.init("new", &array(&[3.0])).unwrap();
    }
    assert_eq!(["a", "b", "new"].map(|key| values(&reader.get(key).unwrap())[0]), [1.0, 2.0, 3.0]);

    job.restart(NodeId::SCHEDULER);
    let closing = [early, late].map(|kv| Running::start(move || kv.close()));
    for worker in closing {
        worker.join().unwrap();
    }
    job.expect_success();
}

#[test]
fn a_restart_with_a_wrong_setting_can_be_put_right() {
    let mut job = Job::new(1, 1).start();
    let kv = job.worker(0, |kv| kv.barrier().map(|()| kv).unwrap()).join();
    job.nodes[0].kill();
    let mistaken = gradmill(&["scheduler", "--on-worker-loss=wait"], &job.config);
    for text in ["refused a server", "refused a worker"] {
        mistaken.await_log(text);
    }
    drop(mistaken);
    job.restart(NodeId::SCHEDULER);
    kv.close().unwrap();
    job.expect_success();
}

#[test]
fn a_server_that_does_not_report_is_not_failed_over() {
    let mut job =
        Job::new(1, 2).with("GRADMILL_REPLICAS", 2).with("PS_HEARTBEAT_TIMEOUT", 3).start();
    let kv = job.worker(0, |kv| kv.barrier().map(|()| kv).unwrap()).join();
    job.nodes[0].kill();
    job.nodes[2].kill();
    job.restart(NodeId::SCHEDULER);
    assert_refused(
        kv.barrier(),
        &["server 1 was lost", "did not report to the restarted scheduler"],
    );
}

/// Kills a job's scheduler and its one worker, and returns the server that is left.
fn leave_a_server_behind(job: &mut Job) -> Process {
    let mut worker = gradmill(&["train", "--epochs=1000000"], &job.config);
    worker.await_log("epoch 1/");
    job.nodes.remove(0).kill();
    worker.kill();
    job.nodes.remove(0)
}

#[test]
fn a_new_job_does_not_take_over_the_server_that_an_old_one_left() {
    for (old, new, reason) in [
        ("", "", "left from an earlier job"),
        ("monday", "tuesday", "GRADMILL_JOB is \"monday\", but the scheduler's is \"tuesday\""),
        ("monday", "", "but the scheduler's is not set"),
    ] {
        let job = Job::new(1, 1).with("GRADMILL_ON_WORKER_LOSS", "wait");
        let mut job = job.with("GRADMILL_JOB", old).start();
        let _stray = leave_a_server_behind(&mut job);

        let mut job = job.with("GRADMILL_JOB", new);
        job.nodes.push(gradmill(&["scheduler"], &job.config));
        job.nodes[0].await_log(reason);
        job.nodes.push(gradmill(&["server"], &job.config));
        assert_eq!(job.run(|kv| kv.is_replacement()), [false]);
    }
}

#[test]
fn a_job_with_a_name_is_recovered_from_its_servers_alone() {
    let job =
        Job::new(1, 1).with("GRADMILL_ON_WORKER_LOSS", "wait").with("PS_HEARTBEAT_TIMEOUT", 3);
    let mut job = job.with("GRADMILL_JOB", "monday").start();
    let server = leave_a_server_behind(&mut job);
    job.nodes.extend([gradmill(&["scheduler"], &job.config), server]);
    job.nodes[0].await_log("recovered the job");
    assert_eq!(job.run(|kv| kv.is_replacement()), [true]);
}
