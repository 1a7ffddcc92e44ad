//! Tests that finite input never gives a NaN, an infinity or a weight that stops learning, and that
//! a round is applied wholly or not at all.

use gradmill::{
    Codec, Compression, DType, Error, InitOptions, Mode, NDArray, Optimizer, TableOptions,
};

use crate::support::*;

/// A length that makes three slices.
const LARGE: usize = 600_000;

/// Returns optimizers, each with a finite gradient that makes its update overflow.
fn optimizers() -> [(Optimizer, f32); 5] {
    [
        (Optimizer::adam(0.1), 1e21),
        (Optimizer::ftrl(0.5), 1e21),
        (Optimizer::adagrad(0.1), 1e21),
        (Optimizer::rmsprop(0.1), 1e21),
        (Optimizer::sgd(10.0).momentum(0.9), 1e38),
    ]
}

fn with_last(length: usize, value: f32) -> NDArray {
    array(&[vec![1.0; length - 1], vec![value]].concat())
}

fn assert_not_finite<T: std::fmt::Debug>(result: gradmill::Result<T>) {
    assert!(matches!(result, Err(Error::NotFinite { .. })), "{result:?}");
}

#[test]
fn a_round_that_would_overflow_changes_nothing_of_its_key() {
    Job::new(1, 3).start().run(|kv| {
        let cases = [(Mode::Sync, 2), (Mode::Sync, LARGE), (Mode::Async, LARGE)];
        for (number, (optimizer, huge)) in optimizers().into_iter().enumerate() {
            for (mode, length) in cases {
                let [hit, clean] =
                    ["hit", "clean"].map(|name| format!("{name} {number} {mode} {length}"));
                let ones = filled(length, 1.0);
                let outs = [(); 2].map(|()| filled(length, 0.0));
                kv.init_with(
                    [&hit, &clean],
                    [&ones; 2],
                    InitOptions::new().mode(mode).optimizer(optimizer.clone()),
                )
                .unwrap();
                // The overflow is tried in the key's first round, and again in a later one.
                for _ in 0..2 {
                    assert_not_finite(kv.pushpull(&hit, &with_last(length, huge), &outs[0]));
                    kv.pushpull([&hit, &clean], [&ones; 2], &outs).unwrap();
                    assert!(values(&outs[0]) == values(&outs[1]), "{hit}");
                }
            }
        }
    });
}

#[test]
fn a_round_that_would_overflow_changes_no_row_of_its_table() {
    Job::new(2, 3).start().run(|kv| {
        let ids = Vec::from_iter(0..500);
        let rows = |last| {
            with_last(500, if kv.rank() == 1 { last } else { 1.0 }).reshape(&[500, 1]).unwrap()
        };
        for (number, (optimizer, huge)) in optimizers().into_iter().enumerate() {
            let [hit, clean] = ["hit", "clean"].map(|name| format!("{name} {number}"));
            kv.init_table(
                [&hit, &clean],
                TableOptions::new(1).with(InitOptions::new().optimizer(optimizer)),
            )
            .unwrap();
            for bad in [huge, f32::NAN] {
                kv.push_rows(&hit, &ids, &rows(bad)).unwrap();
                assert_not_finite(kv.flush(&hit));
                kv.push_rows([&hit, &clean], [&ids[..]; 2], [&rows(1.0); 2]).unwrap();
                assert_eq!(
                    values(&kv.get_rows(&hit, &ids).unwrap()),
                    values(&kv.get_rows(&clean, &ids).unwrap())
                );
            }
        }
    });
}

#[test]
fn a_huge_gradient_that_fits_is_applied_and_one_that_is_clipped_too() {
    Job::new(1, 2).start().run(|kv| {
        let (weights, gradient) = (filled(LARGE, 0.0), with_last(LARGE, -1e30));
        kv.init_with("plain", &weights, InitOptions::new().optimizer(Optimizer::sgd(1.0))).unwrap();
        kv.init_with(
            "clipped",
            &weights,
            InitOptions::new().optimizer(Optimizer::adam(1.0).clip_norm(1.0)),
        )
        .unwrap();
        for (key, step) in [("plain", 1e30), ("clipped", 1.0)] {
            for round in 1..=2 {
                kv.pushpull(key, &gradient, &weights).unwrap();
                assert!((values(&weights)[LARGE - 1] / step - round as f32).abs() < 1e-3, "{key}");
            }
        }
    });
}

#[test]
fn a_key_of_f16_stops_short_of_its_largest_value() {
    Job::new(1, 2).start().run(|kv| {
        let half = |array: NDArray| array.cast(DType::F16).unwrap();
        let (weights, gradient) = (half(filled(LARGE, 0.0)), half(with_last(LARGE, -20_000.0)));
        kv.init_with("w", &weights, InitOptions::new().optimizer(Optimizer::sgd(1.0))).unwrap();
        for _ in 0..3 {
            kv.pushpull("w", &gradient, &weights).unwrap();
        }
        assert_not_finite(kv.pushpull("w", &gradient, &weights));
        let weights = values(&weights.cast(DType::F32).unwrap());
        assert_eq!((weights[0], weights[LARGE - 1]), (-3.0, 60_000.0));
    });
}

#[test]
fn a_value_that_fp16_cannot_hold_is_no_infinity() {
    let (kv, out) = (local(), array(&[0.0, 0.0]));
    kv.init("w", &out).unwrap();
    kv.set_compression(Compression::new().push(Codec::Fp16)).unwrap();
    kv.pushpull("w", &array(&[7e4, 1.0]), &out).unwrap();
    assert_eq!(values(&out), [7e4, 1.0]);
    kv.set_compression(Compression::new().pull(Codec::Fp16)).unwrap();
    assert_refused(kv.get("w"), &["key \"w\"", "fp16 cannot hold", "uncompressed"]);
}

#[test]
fn state_that_does_not_fit_on_one_server_skips_the_round_on_all() {
    let mut job = Job::new(1, 2);
    job.nodes.push(gradmill(&["scheduler"], &job.config));
    for limit in ["2MiB", "1GiB"] {
        job.nodes
            .push(gradmill(&["server"], &job.config.clone().with("GRADMILL_MEMORY_LIMIT", limit)));
    }
    job.run(|kv| {
        let (weights, ones) = (filled(1 << 19, 0.0), filled(1 << 19, 1.0));
        kv.init_with("w", &weights, InitOptions::new().optimizer(Optimizer::sgd(1.0))).unwrap();
        kv.pushpull("w", &ones, &weights).unwrap();
        kv.set_optimizer_for("w", Optimizer::adam(1.0)).unwrap();
        assert_refused(kv.pushpull("w", &ones, &weights), &["round 1", "GRADMILL_MEMORY_LIMIT"]);
        assert!(values(&weights).iter().all(|&weight| weight == -1.0));
    });
}

#[test]
fn a_row_that_was_set_near_the_limit_stops_the_round_on_every_server() {
    Job::new(1, 3).start().run(|kv| {
        let ids = Vec::from_iter(0..500);
        let column = |array: NDArray| array.reshape(&[500, 1]).unwrap();
        kv.init_table(
            "t",
            TableOptions::new(1).with(InitOptions::new().optimizer(Optimizer::sgd(1.0))),
        )
        .unwrap();
        kv.push_rows("t", &ids, &column(filled(500, 0.0))).unwrap();
        kv.set_rows("t", &[499], &array(&[3.4e38]).reshape(&[1, 1]).unwrap()).unwrap();
        kv.push_rows("t", &ids, &column(filled(500, -1e36))).unwrap();
        assert_not_finite(kv.flush("t"));
        assert!(
            values(&kv.get_rows("t", &ids[..499]).unwrap()).iter().all(|&weight| weight == 0.0)
        );
    });
}

#[test]
fn a_rate_that_rises_cannot_take_the_momentum_past_the_limit() {
    Job::new(1, 2).start().run(|kv| {
        let (weights, rule) = (filled(LARGE, 0.0), Optimizer::sgd(1e-30).momentum(0.9));
        kv.init_with("w", &weights, InitOptions::new().optimizer(rule)).unwrap();
        kv.pushpull("w", &with_last(LARGE, 1e30), &weights).unwrap();
        let before = values(&weights);
        kv.set_learning_rate_for("w", 1e10).unwrap();
        assert_not_finite(kv.pushpull("w", &filled(LARGE, 1.0), &weights));
        assert!(values(&weights) == before);
    });
}

#[test]
fn asynchronous_pushes_that_fit_only_one_by_one_give_no_infinity() {
    Job::new(4, 2).start().run(|kv| {
        let options = InitOptions::new().mode(Mode::Async).optimizer(Optimizer::sgd(1.0));
        let keys = Vec::from_iter((0..10).map(|number| format!("w{number}")));
        for key in &keys {
            kv.init_with(key, &filled(LARGE, 0.0), options.clone()).unwrap();
            kv.barrier().unwrap();
            let result = kv.pushpull(key, &filled(LARGE, -2e38), &filled(LARGE, 0.0));
            assert!(matches!(result, Ok(_) | Err(Error::NotFinite { .. })), "{result:?}");
            kv.barrier().unwrap();
            assert!(values(&kv.get(key).unwrap()).iter().all(|weight| weight.is_finite()));
        }
    });
}

#[test]
fn an_updater_cannot_take_a_key_of_f16_past_its_largest_value() {
    let kv = local();
    let half = |value| array(&[value]).cast(DType::F16).unwrap();
    kv.set_updater(|call| Ok(call.weights.add_assign(call.gradient)?)).unwrap();
    kv.init("w", &half(60_000.0)).unwrap();
    assert!(kv.pushpull("w", &half(60_000.0), &half(0.0)).is_err());
    assert_eq!(values(&kv.get("w").unwrap().cast(DType::F32).unwrap()), [60_000.0]);
}
