//! Tests shared memory, multiple connections to a server, and the priority of requests on the wire.

use gradmill::{Config, KVStore, Optimizer};
use rustix::process::Signal;

use crate::support::*;

const MIB: usize = 1 << 20;

/// Returns the transport that the worker has used, and the bits of its weights.
fn train(kv: &KVStore) -> (&'static str, Vec<u32>) {
    let lengths = [3 * MIB / 2, 5000, 5000, 70_001, 3];
    let weights = lengths.map(|length| filled(length, 1.0));
    kv.init(0..5, &weights).unwrap();
    kv.set_optimizer(Optimizer::adam(0.1)).unwrap();
    let mine = lengths.map(|length| array(&noise(length, kv.rank().into())));
    for _ in 0..8 {
        let gradients = [0, 1, 2, 3, 4].map(|key| mine[key].add(&weights[key]).unwrap());
        kv.pushpull(0..5, &gradients, &weights).unwrap();
    }
    (kv.transport(), weights.iter().flat_map(values).map(f32::to_bits).collect())
}

#[test]
fn every_path_gives_the_same_bits() {
    let run = |transport, connections| {
        let job = Job::new(3, 2).with("GRADMILL_TRANSPORT", transport);
        job.with("GRADMILL_CONNECTIONS", connections).start().run(train).remove(0)
    };
    let (path, expected) = run("grpc", 1);
    assert_eq!(path, "grpc");
    for (transport, connections, path) in
        [("grpc", 3, "grpc"), ("auto", 1, "shm"), ("auto", 3, "shm")]
    {
        assert!(run(transport, connections) == (path, expected.clone()), "{path} on {connections}");
    }

    let mut job = Job::new(3, 2);
    job.nodes.push(gradmill(&["scheduler"], &job.config));
    for transport in ["auto", "grpc"] {
        job.nodes.push(gradmill(&["server", "--transport", transport], &job.config));
    }
    assert!(job.run(train)[0] == ("mixed", expected));
}

#[test]
fn shared_memory_spares_the_socket_and_survives_its_cuts() {
    let server = Port::reserve();
    let proxy = Proxy::start(server.number, 100_000..200_000, 3);
    let job = Job::new(1, 1).through(&proxy).with("GRADMILL_TRANSPORT", "auto");
    job.with("GRADMILL_CONNECTIONS", 1).start().run(move |kv| {
        let (weights, gradient) = (filled(5000, 0.0), filled(5000, -1.0));
        kv.init("w", &weights).unwrap();
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        let mut rounds = 0;
        while proxy.cuts() < 2 {
            kv.pushpull("w", &gradient, &weights).unwrap();
            rounds += 1;
            assert!(values(&weights) == [rounds as f32; 5000]);
        }
        assert!(proxy.bytes().iter().all(|&bytes| bytes < 1000 * rounds), "{rounds}");
    });
}

#[test]
fn shared_memory_has_no_name_and_is_let_go_when_its_peer_is_killed() {
    let job = Job::new(1, 1).with("GRADMILL_CONNECTIONS", 1).with("GRADMILL_THREADS", 1).start();
    let reader_config = job.config.clone().with("GRADMILL_LISTEN", "127.0.0.1:0");
    let mappings = || job.nodes[1].read_proc("maps").matches("/memfd:gradmill (deleted)").count();
    let kv = job.worker(0, |kv| kv).join();
    kv.init("w", &array(&[0.0])).unwrap();
    // The mappings are the worker's file for this connection, its arena, and the server's arena.
    assert_eq!(mappings(), 3);

    let reader = gradmill(&["worker", "--read-only"], &reader_config);
    eventually("the reader's memory", || (mappings() > 3).then_some(()));
    assert!(!reader.read_proc("maps").contains("/dev/shm"));
    reader.signal(Signal::KILL);
    eventually("it to be unmapped", || (mappings() == 3).then_some(()));
    kv.close().unwrap();
}

#[test]
fn a_small_urgent_key_passes_a_large_one_on_a_slow_link() {
    for connections in [1, 2] {
        let server = Port::reserve();
        let proxy = Proxy::slow(server.number);
        let job = Job::new(1, 1).through(&proxy).with("GRADMILL_CONNECTIONS", connections);
        job.with("GRADMILL_THREADS", connections).start().run(move |kv| {
            let large = filled(10 * MIB, 1.0);
            let small = array(&[1.0]);
            let sent = || proxy.bytes()[0];
            kv.init(["large", "small"], [&large, &small]).unwrap();
            let start = sent();
            kv.push("large", &large).unwrap();
            eventually("the link to fill", || (sent() > start + 4 * MIB).then_some(()));
            let bytes_ahead = |priority| {
                let before = sent();
                kv.transfer().priority(priority).pushpull("small", &small, &small).unwrap();
                sent() - before
            };
            // The best of three tries counts, because the link keeps sending while a busy machine
            // delays this thread.
            let urgent = [1; 3].map(bytes_ahead);
            assert!(urgent.iter().any(|&bytes| bytes < 3 * connections * MIB), "{urgent:?}");
            assert!(sent() < start + 36 * MIB, "the large key was all but through");
            assert_eq!(proxy.connections(), connections);
        });
    }
}

#[test]
fn a_long_link_is_filled_before_anything_comes_back() {
    let server = Port::reserve();
    let proxy = Proxy::slow(server.number);
    Job::new(1, 1).through(&proxy).with("GRADMILL_CONNECTIONS", 1).start().run(move |kv| {
        let large = filled(8 * MIB, 1.0);
        kv.init("large", &large).unwrap();
        let (held, start) = (proxy.hold_replies(), proxy.bytes()[0]);
        kv.push("large", &large).unwrap();
        eventually("a full window", || (proxy.bytes()[0] > start + 28 * MIB).then_some(()));
        drop(held);
    });
}

#[test]
fn a_process_under_limits_keeps_to_grpc() {
    for (limit, path) in [("-c 0", "shm"), ("-f 100000", "grpc"), ("-v 64000000", "grpc")] {
        let script = format!("ulimit {limit}; exec \"$0\" bench tiny --steps 3 --json");
        let arguments = ["-c", &script, env!("CARGO_BIN_EXE_gradmill")];
        let config = Config::from_vars([("GRADMILL_DEVICE", "cpu")]);
        assert_eq!(Process::start("sh", &arguments, &config).json()["transport"], path);
    }
}

#[test]
fn memory_that_a_server_has_refused_is_let_go() {
    let job = Job::new(1, 1).with("GRADMILL_TRANSPORT", "grpc").start();
    let kv = job.worker(0, |kv| kv).join();
    kv.init("w", &array(&[0.0])).unwrap();
    let config = job.config.clone().with("GRADMILL_LISTEN", "127.0.0.1:0").with("PS_VERBOSE", 1);
    let reader = gradmill(&["worker", "--read-only", "--transport=auto"], &config);
    reader.await_log("shard 0 has answered");
    assert!(!reader.read_proc("maps").contains("/memfd:gradmill"));
    kv.close().unwrap();
}
