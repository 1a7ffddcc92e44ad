//! Tests that broken connections change no result.

use gradmill::{InitOptions, KVStore, Mode, Optimizer};

use crate::support::*;

const ROUNDS: u64 = 1000;

/// Returns the bits of every key.
fn train(kv: &KVStore) -> Vec<Vec<u32>> {
    let (keys, lengths) = (["adam", "clipped a", "clipped b"], [10_000, 300, 7]);
    let weights = lengths.map(|length| filled(length, 1.0));
    kv.init(keys, &weights).unwrap();
    kv.init_with(
        "count",
        &array(&[0.0]),
        InitOptions::new().mode(Mode::Async).optimizer(Optimizer::sgd(1.0)),
    )
    .unwrap();
    kv.set_optimizer(Optimizer::sgd(0.01).momentum(0.9).clip_norm(10.0)).unwrap();
    kv.set_optimizer_for("adam", Optimizer::adam(0.01)).unwrap();
    for round in 0..ROUNDS {
        // Each gradient depends on the weights, so one wrong reply would change the final result.
        let gradient = |key: usize| {
            array(&noise(lengths[key], 2 * round + u64::from(kv.rank())))
                .add(&weights[key])
                .unwrap()
        };
        kv.push("count", &array(&[-1.0])).unwrap();
        kv.pushpull(keys, &[0, 1, 2].map(gradient), &weights).unwrap();
        if round % 4 == 3 {
            kv.barrier().unwrap();
        }
    }
    assert_eq!(first(kv, "count"), 2.0 * ROUNDS as f32);
    weights.iter().map(|array| values(array).into_iter().map(f32::to_bits).collect()).collect()
}

#[test]
fn random_cuts_during_a_thousand_rounds_change_no_bit() {
    let mut job = Job::new(2, 2).with("GRADMILL_TRANSPORT", "grpc").with("GRADMILL_CONNECTIONS", 2);
    job.nodes.push(gradmill(&["scheduler"], &job.config));
    let control = Proxy::start(job.port.number, 300..900, 0);
    let mut job = job.with("DMLC_PS_ROOT_PORT", control.port);
    let ports = [Port::reserve(), Port::reserve()];
    let data = [0, 1].map(|rank| {
        let proxy = Proxy::start(ports[rank].number, 100..[800_000, 4_000][rank], 1 + rank as u64);
        let config =
            job.config.clone().with("DMLC_SERVER_ID", rank).with("PORT", ports[rank].number);
        job.nodes.push(gradmill(
            &["server"],
            &config.with("DMLC_NODE_HOST", format!("127.0.0.1:{}", proxy.port)),
        ));
        proxy
    });

    assert!(job.run(train) == Job::new(2, 1).start().run(train));
    let cuts = [&control, &data[0], &data[1]].map(Proxy::cuts);
    println!("cuts: {cuts:?}");
    assert!(cuts[0] >= 10 && cuts[1] >= 50 && cuts[2] >= 50, "{cuts:?}");
}
