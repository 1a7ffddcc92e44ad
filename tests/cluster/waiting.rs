//! Tests how deadlocks, timeouts and a lost scheduler are detected and reported.

use std::time::Duration;

use gradmill::{
    Error, Failure, Hooks, InitOptions, KVStore, Mode, Node, NodeId, Nodes, Reduce, Role,
};
use rustix::process::Signal;

use crate::support::*;

/// Both workers' stores, each with a key "w".
fn two_workers(job: &Job) -> [KVStore; 2] {
    [0, 1]
        .map(|rank| job.worker(rank, |kv| kv.init("w", &array(&[0.0])).map(|()| kv).unwrap()))
        .map(Running::join)
}

fn one_round(stores: &[KVStore; 2]) {
    for kv in stores {
        kv.push("w", &array(&[1.0])).unwrap();
    }
    assert_eq!(stores.each_ref().map(|kv| first(kv, "w")), [2.0, 2.0]);
}

#[test]
fn workers_that_wait_for_each_other_are_shown_logged_and_failed() {
    let mut job =
        Job::new(2, 1).with("GRADMILL_TIMEOUT", 8).with("PS_HEARTBEAT_INTERVAL", 0.2).start();
    // This worker process goes from its init to a barrier.
    let mut at_barrier = gradmill(&["bench", "tiny"], &job.worker_config(0));
    let in_round = job.worker(1, |kv| {
        let value = filled(256, 0.0);
        kv.init(0, &value).unwrap();
        // This thread has used the store but is not blocked in it. So no deadlock can be proved,
        // and only the timeout can end the wait.
        let pushpull = || kv.pushpull(0, &value, &value).unwrap_err();
        std::thread::scope(|scope| scope.spawn(pushpull).join().unwrap())
    });
    let both = [
        "worker 0 waits for worker 1 at barrier 0",
        "worker 1 waits for worker 0 at round 0 of key 0",
    ];
    job.await_status(|status| {
        status["waits"][1].is_object() && status["waits"].to_string().contains("round 0")
    });
    assert_mentions(gradmill(&["status"], &job.config).success(), &both);

    let error = in_round.join();
    assert!(matches!(error, Error::Job(Failure::Stalled { .. })));
    assert_mentions(error, &both);
    for process in [&mut at_barrier, &mut job.nodes[0]] {
        let log = process.failure();
        let (warnings, error) = log.split_once("error: ").unwrap();
        for text in [warnings, error] {
            assert_mentions(text, &both);
        }
    }
}

#[test]
fn a_deadlock_ends_without_the_timeout_and_names_the_users_calls() {
    type Call = fn(&KVStore) -> gradmill::Result<()>;
    fn pushpull(kv: &KVStore, key: &str) -> gradmill::Result<()> {
        kv.pushpull(key, &array(&[1.0]), &array(&[0.0])).map(drop)
    }
    let calls: [(&str, Call); 6] = [
        ("save", |kv| kv.save("a", b"")),
        ("barrier", |kv| kv.barrier()),
        ("allreduce", |kv| kv.allreduce(&array(&[1.0]), Reduce::Sum).map(drop)),
        ("init", |kv| kv.init("new", &array(&[1.0]))),
        ("pushpull", |kv| pushpull(kv, "v")),
        ("pull", |kv| {
            (0..3).try_for_each(|_| kv.push("stale", &array(&[1.0])))?;
            kv.get("stale").map(drop)
        }),
    ];
    let start = |(name, call): (&'static str, Call)| {
        let job = Job::new(3, 2).with("GRADMILL_TIMEOUT", "").start();
        let workers = [0, 1, 2].map(|rank| {
            job.worker(rank, move |kv| {
                kv.init(["v", "w"], [&array(&[0.0]), &array(&[0.0])]).unwrap();
                let stale = InitOptions::new().mode(Mode::Stale(1));
                kv.init_with("stale", &array(&[0.0]), stale).unwrap();
                if rank == 1 { call(&kv) } else { pushpull(&kv, "w") }.unwrap_err()
            })
        });
        (name, job, workers)
    };
    for (name, _job, workers) in calls.map(start) {
        for error in workers.map(Running::join) {
            assert!(matches!(error, Error::Job(Failure::Deadlock { .. })), "{error}");
            assert!(!error.to_string().contains('#'), "{error}");
            let call = match name {
                "pushpull" => "worker 0, worker 1 and worker 2 are in pushpull;".into(),
                _ => format!("are in pushpull, and worker 1 is in {name};"),
            };
            assert_mentions(error, &[&call, "round 0 of key \"w\"", "same order"]);
        }
    }
}

/// Each worker has a plain push that awaits the other, which looks like a circle to the server.
#[test]
fn a_slow_server_is_no_deadlock() {
    let job = Job::new(2, 1).with("PS_HEARTBEAT_INTERVAL", 0.2);
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let hooks = Hooks::new().controller(move |_| {
        let _until_it_is_dropped = released.lock().unwrap().recv();
        Ok(Vec::new())
    });
    let scheduler = gradmill(&["scheduler"], &job.config);
    let server = Node::start(&job.config.clone().with("DMLC_ROLE", "server"), hooks).unwrap();
    let workers = [0, 1].map(|rank| {
        job.worker(rank, move |kv| {
            kv.init([0, 1], [&array(&[0.0]), &array(&[0.0])])?;
            kv.push(rank, &array(&[1.0]))?;
            kv.send_command(0, b"")?;
            kv.push(1 - rank, &array(&[1.0]))?;
            kv.close()
        })
    });
    job.await_status(|status| status["idle_seconds"].as_f64() > Some(7.0));
    drop(release);
    for worker in workers {
        worker.join().unwrap();
    }
    server.wait().unwrap();
    drop(scheduler);
}

#[test]
fn a_wait_outlasts_the_timeout_while_others_make_progress() {
    let mut job =
        Job::new(2, 1).with("GRADMILL_TIMEOUT", 3).with("PS_HEARTBEAT_INTERVAL", 0.2).start();
    let [waiting, working] = two_workers(&job);
    let waiting = Running::start(move || waiting.barrier().and_then(|()| waiting.close()));
    job.await_status(|status| {
        working.get("w").is_ok() && status["waits"][0]["seconds"].as_f64() > Some(4.0)
    });
    working.barrier().and_then(|()| working.close()).unwrap();
    waiting.join().unwrap();
    job.expect_success();
}

#[test]
fn rounds_go_on_without_the_scheduler_and_what_needs_it_fails_by_name() {
    let mut job =
        Job::new(2, 2).with("PS_HEARTBEAT_TIMEOUT", 3).with("GRADMILL_TIMEOUT", 5).start();
    let stores = two_workers(&job);
    drop(job.nodes.remove(0));
    one_round(&stores);

    let named = format!("the scheduler at 127.0.0.1:{}", job.port.number);
    assert_refused(stores[0].barrier(), &[&named]);
    assert_refused(stores[1].init("new", &array(&[0.0])), &[&named]);
    let dead = |nodes: Nodes| stores[0].num_dead_nodes(nodes, Duration::from_secs(60));
    assert_eq!(dead(NodeId::SCHEDULER.into()).unwrap(), 1);
    assert_refused(dead(Role::Worker.into()), &["scheduler has been silent"]);
    one_round(&stores);

    for kv in stores {
        assert_refused(kv.close(), &[&named]);
    }
    for server in &mut job.nodes {
        assert_mentions(server.failure(), &[&named]);
    }
}

#[test]
fn a_worker_lost_while_the_scheduler_is_gone_still_ends_the_wait() {
    let mut job = Job::new(2, 1).with("PS_HEARTBEAT_TIMEOUT", 3).start();
    let [survivor, victim] = two_workers(&job);
    drop(job.nodes.remove(0));
    victim.abort("nobody hears this");
    let value = array(&[1.0]);
    assert_refused(survivor.pushpull("w", &value, &value), &["worker 1 was lost"]);
}

#[test]
fn every_node_counts_the_silent_ones_alike() {
    let job = Job::new(1, 2).with("PS_HEARTBEAT_INTERVAL", 0.1).with("PS_HEARTBEAT_TIMEOUT", 100);
    let start =
        |role| Node::start(&job.config.clone().with("DMLC_ROLE", role), Hooks::new()).unwrap();
    let (scheduler, server) = (start("scheduler"), start("server"));
    let mut sleeper = gradmill(&["server", "--server-id", "1"], &job.config);
    let kv = job.worker(0, |kv| kv).join();
    let await_dead = |nodes: Nodes, seconds, expected| {
        let timeout = Duration::from_secs(seconds);
        let counts = || {
            [
                scheduler.num_dead_nodes(nodes, timeout),
                server.num_dead_nodes(nodes, timeout),
                kv.num_dead_nodes(nodes, timeout),
            ]
        };
        eventually("the nodes to agree", || {
            (counts().map(Result::ok) == [Some(expected); 3]).then_some(())
        });
    };

    sleeper.signal(Signal::STOP);
    await_dead(Nodes::All, 1, 1);
    await_dead(Role::Server.into(), 1, 1);
    await_dead(NodeId::server(1).into(), 1, 1);
    await_dead(NodeId::server(0).into(), 1, 0);
    await_dead(Role::Worker.into(), 1, 0);
    await_dead(Nodes::All, 90, 0);
    sleeper.signal(Signal::CONT);
    await_dead(Nodes::All, 1, 0);

    kv.close().and(server.wait()).and(scheduler.wait()).unwrap();
    sleeper.success();
}
