//! Tests the creation of keys, and calls whose arguments do not match their keys.

use gradmill::{DType, Error, NDArray, Optimizer, f16};

use crate::support::*;

#[test]
fn an_unknown_key_is_an_error_for_its_caller_alone() {
    Job::new(2, 1).start().run(|kv| {
        let value = array(&[1.0]);
        kv.init("w", &value).unwrap();
        if kv.rank() == 1 {
            assert!(matches!(kv.push("typo", &value), Err(Error::UnknownKey { .. })));
            assert_refused(kv.pull(7, &value), &["key 7 is not initialised"]);
            assert_refused(
                kv.pushpull(["w", "typo"], [&value, &value], [&value, &value]),
                &["\"typo\""],
            );
        }
        kv.pushpull("w", &value, &value).unwrap();
        assert_eq!(values(&value), [2.0]);
    });
}

#[test]
fn a_wrong_shape_or_type_is_an_error_and_a_corrected_push_completes_the_round() {
    Job::new(2, 1).start().run(|kv| {
        let (weights, gradient) = (filled(4, 0.0), filled(4, 1.0));
        kv.init("w", &weights).unwrap();
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        if kv.rank() == 1 {
            let square = gradient.reshape(&[2, 2]).unwrap();
            assert_refused(kv.push("w", &square), &["key \"w\"", "shape [4]", "shape [2, 2]"]);
            assert_refused(kv.pushpull("w", &gradient, &square), &["shape [4]", "shape [2, 2]"]);
            let halves = NDArray::from_slice(&[f16::ONE; 4], &[4]).unwrap();
            assert_refused(kv.push("w", &halves), &["expected f32", "got f16"]);
            assert_refused(
                kv.push("w", &NDArray::empty(&[4], DType::F32).unwrap()),
                &["read before it is written"],
            );
            assert_refused(
                kv.push(["w", "w", "w"], [&gradient, &gradient]),
                &["3 keys and 2 arrays"],
            );
        }
        kv.pushpull("w", &gradient, &weights).unwrap();
        assert_eq!(values(&weights), [-2.0; 4]);
    });
}

#[test]
fn keys_mean_the_same_whatever_the_order_of_init() {
    let seen = Job::new(2, 2).start().run(|kv| {
        let order =
            if kv.rank() == 0 { [("a", 1.0), ("b", 2.0)] } else { [("b", 8.0), ("a", 9.0)] };
        for (key, value) in order {
            kv.init(key, &array(&[value])).unwrap();
        }
        ["a", "b"].map(|key| values(&kv.get(key).unwrap())[0])
    });
    assert_eq!(seen, [[1.0, 2.0], [1.0, 2.0]]);
}

#[test]
fn a_conflicting_or_repeated_init_changes_nothing() {
    Job::new(2, 1).start().run(|kv| {
        let (a, b) = (filled(2, 1.0), filled(3, 2.0));
        if kv.rank() == 1 {
            assert_refused(
                kv.init(["a", "b"], [&a, &a]),
                &["key \"b\"", "worker 0", "shape [3]", "shape [2]"],
            );
            assert_refused(kv.init(["a", "a"], [&a, &a]), &["twice"]);
        }
        kv.init(["a", "b"], [&a, &b]).unwrap();
        assert_refused(kv.init("a", &filled(2, 5.0)), &["already initialised"]);
        assert_eq!(values(&kv.get("a").unwrap()), [1.0; 2]);
    });
}

#[test]
fn tensors_around_the_message_limit_arrive_whole() {
    const FOUR_MIB: usize = 1 << 20;
    Job::new(2, 2).start().run(|kv| {
        for length in [0, FOUR_MIB - 1, FOUR_MIB, FOUR_MIB + 1] {
            let ramp = |step: u32| {
                array(&(0..length as u32).map(|i| (i * step) as f32).collect::<Vec<_>>())
            };
            kv.init(length, &ramp(7)).unwrap();
            let value = kv.get(length).unwrap();
            assert!(values(&value) == values(&ramp(7)));
            kv.pushpull(length, &ramp(kv.rank() + 1), &value).unwrap();
            assert!(values(&value) == values(&ramp(3)));
        }
    });
}

#[test]
fn one_huge_key_and_many_small_ones_are_spread_evenly() {
    let mut job = Job::new(1, 4).start();
    let kv = job.worker(0, |kv| {
        for key in 0..100 {
            kv.init(key, &filled(1000 + key, 0.0)).unwrap();
        }
        kv.init("huge", &NDArray::zeros(&[25_000_000], DType::F32).unwrap()).unwrap();
        for key in 100..200 {
            kv.init(key, &filled(1000 + key, 0.0)).unwrap();
        }
        kv
    });
    let kv = kv.join();
    let status = job.await_status(|status| status["keys"] == 201);
    let bytes = [0, 1, 2, 3].map(|server| status["members"][server]["bytes"].as_f64().unwrap());
    let even = (100e6 + 4.0 * (1000..1200).sum::<i32>() as f64) / 4.0;
    assert_eq!(bytes.iter().sum::<f64>(), 4.0 * even);
    assert!(bytes.iter().all(|bytes| (bytes / even - 1.0).abs() < 0.1), "{bytes:?}");
    kv.close().unwrap();
    job.expect_success();
}

#[test]
fn thousands_of_keys_with_long_names_fit_in_one_call() {
    Job::new(2, 2).start().run(|kv| {
        let keys: Vec<_> = (0..5000).map(|number| format!("{number:4096}")).collect();
        let arrays: Vec<_> = (0..5000).map(|number| array(&[number as f32])).collect();
        kv.init(&keys, &arrays).unwrap();
        kv.pushpull(&keys, &arrays, &arrays).unwrap();
        assert!(
            arrays
                .iter()
                .map(|array| values(array)[0])
                .eq((0..5000).map(|number| 2.0 * number as f32))
        );
        assert_refused(kv.init("x".repeat(4097), &arrays[0]), &["at most 4096 bytes"]);
    });
}
