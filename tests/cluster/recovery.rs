//! A restarted scheduler takes its job over.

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
        (0..5).for_each(|index| {
            assert_eq!(before["members"][index][field], after["members"][index][field])
        });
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
    closing.into_iter().for_each(|worker| worker.join().unwrap());
    job.expect_success();
}

#[test]
fn a_restart_with_a_wrong_setting_can_be_put_right() {
    let mut job = Job::new(1, 1).start();
    let kv = job.worker(0, |kv| kv.barrier().map(|()| kv).unwrap()).join();
    job.nodes[0].kill();
    let mistaken = gradmill(&["scheduler", "--on-worker-loss=wait"], &job.config);
    ["refused a server", "refused a worker"].iter().for_each(|text| mistaken.await_log(text));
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
