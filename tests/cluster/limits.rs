//! Tests the documented limits on connections, keys and memory. `wire` tests those on messages.

use std::net::TcpStream;

use gradmill::{Optimizer, Reader};

use crate::support::*;

/// Starts a job whose scheduler has room for 48 admitted connections, and 16 that are not yet
/// admitted.
fn job_with_few_descriptors() -> Job {
    let mut job = Job::new(1, 1).with("GRADMILL_TOKEN", "secret");
    let script = ["-c", "ulimit -n 128 && exec \"$0\" scheduler", env!("CARGO_BIN_EXE_gradmill")];
    job.nodes
        .extend([Process::start("sh", &script, &job.config), gradmill(&["server"], &job.config)]);
    job.await_status(|_| true);
    job
}

#[test]
fn idle_connections_keep_no_node_out() {
    let mut job = job_with_few_descriptors();
    let _idle = Vec::from_iter(
        (0..200).map(|_| TcpStream::connect(("127.0.0.1", job.port.number)).unwrap()),
    );
    assert_eq!(job.run(|kv| kv.barrier().is_ok()), [true]);
    assert!(!job.nodes[0].stderr().contains("cannot accept"));
}

#[test]
fn past_the_limit_on_connections_a_newcomer_is_refused_until_one_closes() {
    let mut job = job_with_few_descriptors();
    let kv = job.worker(0, |kv| kv).join();
    let connect = || Reader::connect_with(&job.config.clone().with("GRADMILL_TRANSPORT", "grpc"));
    let mut readers = Vec::from_iter((0..100).map_while(|_| connect().ok()));
    assert_eq!(readers.len(), 48 - 2);
    assert_refused(connect(), &["48 connections", "ulimit -n"]);
    kv.barrier().unwrap();

    readers.clear();
    eventually("a free place", || connect().ok());
    kv.close().unwrap();
    job.expect_success();
}

#[test]
fn too_many_keys_are_refused_before_any_is_made() {
    let (kv, one) = (local(), array(&[1.0]));
    let keys = Vec::from_iter(0..=1_i64 << 20);
    assert_refused(kv.init(&keys[..], &vec![&one; keys.len()][..]), &["at most 1048576 keys"]);
    kv.init(0, &one).and_then(|()| kv.close()).unwrap();
}

#[test]
fn the_memory_limit_counts_weights_and_state_and_what_is_refused_takes_none() {
    const MIB: usize = 1 << 18;
    Job::new(1, 1)
        .with("GRADMILL_MEMORY_LIMIT", "8MiB")
        .with("GRADMILL_DEVICE", "cpu")
        .start()
        .run(|kv| {
            assert_refused(
                kv.init("w", &filled(9 * MIB, 1.0)),
                &["\"w\"", "GRADMILL_MEMORY_LIMIT", "8388608"],
            );
            let ones = filled(8 * MIB, 1.0);
            kv.init("w", &ones).unwrap();

            kv.set_optimizer(Optimizer::adam(0.5)).unwrap();
            assert_refused(
                kv.push("w", &ones).and_then(|()| kv.flush("w")),
                &["GRADMILL_MEMORY_LIMIT"],
            );
            kv.set_optimizer(Optimizer::sgd(0.25)).unwrap();
            kv.push("w", &ones).unwrap();
            assert_eq!(values(&kv.get("w").unwrap()), vec![0.75; 8 * MIB]);
        });
}

#[test]
fn a_server_whose_tables_have_filled_it_shows_that_and_still_saves() {
    let folder = tempfile::tempdir().unwrap();
    let job =
        crate::checkpoints::job_in(&folder, 1, 1).with("GRADMILL_MEMORY_LIMIT", "4MiB").start();
    let kv = job.worker(0, |kv| kv).join();
    kv.init_table("t", gradmill::TableOptions::new(16)).unwrap();
    let rows = filled(1600, 1.0).reshape(&[100, 16]).unwrap();
    let is_refused =
        |start: &u64| kv.set_rows("t", &Vec::from_iter(*start..start + 100), &rows).is_err();
    assert_eq!((0..100_000).step_by(100).filter(is_refused).take(50).count(), 50);
    // Keys of decreasing size use up the remaining memory, to the last byte.
    for (key, length) in (0..).zip((0..20).rev().map(|power| 1 << power)) {
        let _most_do_not_fit = kv.init(key, &filled(length, 0.0));
    }
    assert_refused(kv.init("more", &filled(1, 0.0)), &["GRADMILL_MEMORY_LIMIT"]);

    kv.save("rescue", b"").unwrap();
    job.await_status(|status| status["members"][0]["bytes"].as_u64() > Some(4_000_000));
    kv.close().unwrap();
}

#[test]
fn the_pinned_copy_of_weights_on_a_gpu_counts() {
    with_stand_in(&[], || {
        let job = Job::new(1, 1).with("GRADMILL_DEVICE", "cuda:0");
        job.with("GRADMILL_MEMORY_LIMIT", "5MiB").start().run(|kv| {
            // The optimizer's state is on the device alone.
            kv.set_optimizer(gradmill::Optimizer::adam(0.1)).unwrap();
            kv.init("fits", &filled(1 << 20, 0.0)).unwrap();
            assert_refused(kv.init("more", &filled(1 << 20, 0.0)), &["GRADMILL_MEMORY_LIMIT"]);
        });
    });
}
