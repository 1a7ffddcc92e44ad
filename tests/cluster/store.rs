//! Tests store types, element types, and the calls other than push and pull.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gradmill::engine::{Engine, Op};
use gradmill::{
    Config, DType, Error, InitOptions, KVStore, Key, NDArray, Optimizer, Reduce, Schedule,
};

use crate::support::*;

#[test]
fn every_spelling_opens_its_kind_of_store() {
    // Whatever job the process also belongs to, an embedded store is a job of its own.
    let elsewhere = Config::from_vars([
        ("DMLC_ROLE", "server"),
        ("DMLC_NUM_WORKER", "9"),
        ("DMLC_WORKER_ID", "5"),
    ]);
    for name in [
        "local",
        "Device",
        "local_update_cpu",
        "local_allreduce_cpu",
        "local_allreduce_device",
        "nccl",
    ] {
        let kv = KVStore::create_with(name, &elsewhere).unwrap();
        assert_eq!((kv.store_type(), kv.rank(), kv.num_workers()), (&*name.to_lowercase(), 0, 1));
        kv.close().unwrap();
    }
    let names = [
        "dist",
        "dist_sync",
        "dist_device_sync",
        "dist_sync_device",
        "dist_async",
        "dist_async_device",
    ];
    let mut job = Job::new(names.len() as u32, 1).start();
    let open = |(name, rank)| {
        let config = job.worker_config(rank);
        Running::start(move || {
            let kv = KVStore::create_with(name, &config).unwrap();
            let agrees_with_rank_0 = kv.init("w", &array(&[0.0])).is_ok();
            kv.close().map(|()| agrees_with_rank_0).unwrap()
        })
    };
    let workers: Vec<_> = names.into_iter().zip(0..).map(open).collect();
    assert!(workers.into_iter().map(Running::join).eq(names.map(|name| !name.contains("async"))));
    job.expect_success();

    assert_refused(
        KVStore::create_with("dist_snyc", &elsewhere),
        &["unknown store type \"dist_snyc\""],
    );
    assert_refused(KVStore::create_with("dist_sync", &elsewhere), &["DMLC_ROLE", "run_server"]);
}

#[test]
fn several_values_are_summed_first_and_several_outputs_all_get_the_result() {
    let kv = local();
    let [one, two, four, a, b, c] = [1.0, 2.0, 4.0, 0.0, 0.0, 0.0].map(|value| array(&[value]));
    let keys = [Key::from(1), Key::from("1")];
    kv.init(&keys, [&a, &b]).unwrap();
    kv.set_optimizer_for(1, Optimizer::sgd(1.0).clip_value(6.0)).unwrap();
    kv.pushpull(1, [&one, &two, &four], [&a, &b]).unwrap();
    assert_eq!([&a, &b].map(values), [[-6.0], [-6.0]]);
    kv.transfer()
        .priority(3)
        .pushpull([&keys[1], &keys[0], &keys[1]], [&one, &two, &four], [&a, &b, &c])
        .unwrap();
    assert_eq!([&a, &b, &c].map(values), [[5.0], [-8.0], [5.0]]);
    kv.close().unwrap();
}

#[test]
fn every_type_and_a_scalar_can_be_stored_and_summed() {
    Job::new(2, 2).start().run(|kv| {
        for dtype in [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I32, DType::I64] {
            for shape in [&[][..], &[0, 3], &[600_000]] {
                let key = format!("{dtype} {shape:?}");
                let value = NDArray::empty(shape, dtype).unwrap();
                value.fill(f64::from(kv.rank() + 1)).unwrap();
                kv.init(&key, &value).unwrap();
                kv.pushpull(&key, [&value, &value], &value).unwrap();
                assert!(
                    values(&value.cast(DType::F32).unwrap()) == vec![6.0; shape.iter().product()],
                    "{key}"
                );
            }
        }
        // An integer key ignores the default optimizer, and is exact.
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        let odd = NDArray::from_slice(&[(1_i64 << 60) + 1], &[]).unwrap();
        kv.pushpull("i64 []", &odd, &odd).unwrap();
        assert_eq!(odd.to_vec::<i64>().unwrap(), [(1 << 61) + 2]);
    });
}

#[test]
fn a_master_copy_collects_steps_too_small_for_sixteen_bits() {
    let kv = local();
    kv.set_optimizer(Optimizer::sgd(1.0 / 8192.0)).unwrap();
    for dtype in [DType::F16, DType::Bf16] {
        let (key, one) = (dtype.to_string(), array(&[1.0]).cast(dtype).unwrap());
        kv.init(&key, &one).unwrap();
        for _ in 0..512 {
            kv.push(&key, &one).unwrap();
        }
        assert_eq!(values(&kv.get(key).unwrap().cast(DType::F32).unwrap()), [0.9375]);
    }
    kv.close().unwrap();
}

#[test]
fn broadcast_may_be_repeated_and_neither_it_nor_allreduce_is_optimized() {
    Job::new(3, 2).start().run(|kv| {
        kv.set_optimizer(Optimizer::sgd(Schedule::from_fn(|round| (round + 1) as f64))).unwrap();
        let (rank, out) = (kv.rank() as f32, array(&[0.0]));
        for base in [10.0, 20.0] {
            kv.broadcast("w", &array(&[base + rank]), &out).unwrap();
            assert_eq!(values(&out), [base]);
            kv.pushpull("w", &array(&[1.0]), &out).unwrap();
            assert_eq!(values(&out), [base - 3.0 * base / 10.0]);
            let reduce =
                |value, how| values(&kv.allreduce(&array(&[value, f32::INFINITY]), how).unwrap());
            assert_eq!(reduce(rank, Reduce::Sum), [3.0, f32::INFINITY]);
            assert_eq!(reduce(base + rank, Reduce::Mean), [base + 1.0, f32::INFINITY]);
        }
        let odd_one_out = filled(if kv.rank() == 2 { 4 } else { 2 }, 1.0);
        assert_refused(
            kv.allreduce(&odd_one_out, Reduce::Sum),
            &["allreduce", &odd_one_out.layout().to_string()],
        );
        assert_refused(kv.broadcast("new", &out, &odd_one_out), &["\"new\"", "shape [1]"]);
        kv.init("new", &out).unwrap();
        assert_eq!(values(&kv.allreduce(&filled(3, 1.0), Reduce::Sum).unwrap()), [3.0; 3]);
    });
}

#[test]
fn gradients_whose_computation_fails_abstain_whenever_it_fails() {
    for fails_first in [false, true] {
        let (kv, gradients) = (local(), [array(&[1.0]), array(&[1.0])]);
        kv.init_with(
            ["a", "b"],
            [&array(&[0.0]); 2],
            InitOptions::new().optimizer(Optimizer::sgd(1.0)),
        )
        .unwrap();
        let op = Op::new("backward").writes(gradients.iter().map(NDArray::var));
        let mut backward = Some(Engine::global().acquire(op).unwrap());
        let mut fail =
            || backward.take().map(|backward| backward.finish(Err(Error::Invalid("broke".into()))));
        fails_first.then(&mut fail);
        kv.push(["a", "b"], &gradients).unwrap();
        fail();
        assert_refused(kv.flush_all(), &["broke"]);
        assert_eq!([first(&kv, "a"), first(&kv, "b")], [0.0, 0.0]);
        kv.close().unwrap();
    }
}

#[test]
fn a_thread_that_waits_in_init_holds_up_no_other() {
    Job::new(2, 1).start().run(|kv| {
        let value = array(&[1.0]);
        std::thread::scope(|scope| {
            let init = || kv.init("w", &value).unwrap();
            let early = (kv.rank() == 1).then(|| scope.spawn(init));
            assert_eq!(values(&kv.allreduce(&value, Reduce::Sum).unwrap()), [2.0]);
            early.map_or_else(init, |thread| thread.join().unwrap());
        });
    });
}

#[test]
fn pushes_that_nobody_waits_for_stay_within_a_budget() {
    let mut job = Job::new(2, 1).start();
    let pushed = Arc::new(AtomicUsize::new(0));
    let counter = pushed.clone();
    let eager = job.worker(0, move |kv| {
        let value = filled(8 << 20, 1.0);
        kv.init("w", &value).unwrap();
        for _ in 0..12 {
            kv.push("w", &value).unwrap();
            counter.fetch_add(1, Ordering::Relaxed);
        }
        kv.close().unwrap();
    });
    let absent = job.worker(1, |kv| kv).join();
    let is_long = |wait: &serde_json::Value| {
        wait["what"] == "round 0 of key \"w\"" && wait["seconds"].as_f64() > Some(1.0)
    };
    eventually("the budget to fill", || (pushed.load(Ordering::Relaxed) >= 8).then_some(()));
    job.await_status(|status| is_long(&status["waits"][0]));
    assert_eq!(pushed.load(Ordering::Relaxed), 8);
    absent.close().unwrap();
    eager.join();
    job.expect_success();
}

#[tokio::test]
async fn the_store_works_inside_an_async_runtime() {
    let (kv, value) = (local(), array(&[1.0]));
    kv.init("w", &value).unwrap();
    // More calls than tokio lets a task make without yielding.
    for _ in 0..300 {
        kv.pull("w", &value).unwrap();
    }
    let pushed = tokio::spawn(kv.pushpull_async("w", [&value, &value], &value).unwrap());
    kv.barrier_async().await.unwrap();
    pushed.await.unwrap().unwrap();
    assert_eq!(values(&value), [2.0]);
    kv.close().unwrap();
}
