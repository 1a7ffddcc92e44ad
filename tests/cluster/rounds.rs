//! Tests synchronous rounds.

use std::sync::mpsc;
use std::time::Duration;

use gradmill::{DType, NDArray, Optimizer};
use rand::{RngExt, SeedableRng};

use crate::support::*;

#[test]
fn random_delays_and_other_servers_change_no_bit() {
    const LENGTHS: [usize; 2] = [300_000, 50];
    let run = |servers, seed: u64| {
        Job::new(3, servers).start().run(move |kv| {
            let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed * 10 + u64::from(kv.rank()));
            let weights = LENGTHS.map(|length| filled(length, 1.0));
            kv.init([0, 1], &weights).unwrap();
            kv.set_optimizer(Optimizer::sgd(0.5).momentum(0.5)).unwrap();
            for round in 0..8 {
                let first = rng.random_range(0..2_usize);
                for key in [first, 1 - first] {
                    std::thread::sleep(Duration::from_millis(rng.random_range(0..10)));
                    kv.push(key, &array(&noise(LENGTHS[key], round * 3 + u64::from(kv.rank()))))
                        .unwrap();
                }
            }
            kv.pull([0, 1], &weights).unwrap();
            weights.each_ref().map(values)
        })
    };
    let expected = LENGTHS.map(|length| {
        let (mut weights, mut velocity) = (vec![1.0_f32; length], vec![0.0; length]);
        for round in 0..8 {
            let [a, b, c] = [0, 1, 2].map(|rank| noise(length, round * 3 + rank));
            for i in 0..length {
                velocity[i] = 0.5 * velocity[i] + (a[i] + b[i] + c[i]);
                weights[i] -= 0.5 * velocity[i];
            }
        }
        weights
    });
    for (servers, seed) in [(2, 1), (2, 2), (1, 3)] {
        assert!(run(servers, seed).iter().all(|weights| *weights == expected));
    }
}

#[test]
fn a_second_push_belongs_to_the_next_round_and_a_pushed_array_may_be_reused() {
    Job::new(2, 1).start().run(|kv| {
        let buffer = filled(3, 0.0);
        let first = filled(3, 0.0);
        let second = filled(3, 0.0);
        kv.init("w", &buffer).unwrap();
        // Worker 0 queues everything before worker 1 begins.
        if kv.rank() == 1 {
            kv.barrier().unwrap();
        }
        for (value, out) in [(1.0, &first), (10.0, &second)] {
            buffer.fill(value).unwrap();
            kv.push("w", &buffer).unwrap();
            kv.pull_async("w", out).unwrap();
        }
        buffer.write(|values: &mut [f32]| values.fill(f32::NAN)).unwrap();
        if kv.rank() == 0 {
            kv.barrier().unwrap();
        }
        assert_eq!([values(&first), values(&second)], [[2.0; 3], [20.0; 3]]);
    });
}

#[test]
fn workers_that_push_more_than_the_window_in_opposite_orders_do_not_deadlock() {
    Job::new(2, 1).start().run(|kv| {
        let value = filled(10 << 20, 1.0);
        kv.init([0, 1], [&value, &value]).unwrap();
        for key in [kv.rank(), 1 - kv.rank()] {
            kv.push(key, &value).unwrap();
        }
        assert!(
            [0, 1].into_iter().all(|key| kv
                .get(key)
                .unwrap()
                .read::<f32>()
                .unwrap()
                .iter()
                .all(|&x| x == 2.0))
        );
    });
}

#[test]
fn a_push_waits_on_the_engine_for_its_gradient_and_holds_up_no_other_key() {
    Job::new(1, 1).start().run(|kv| {
        let (slow, quick) = (filled(2, 1.0), filled(2, 2.0));
        kv.init(["slow", "quick"], [&slow, &quick]).unwrap();
        let (hand_over, ticket) = mpsc::channel();
        let op = gradmill::engine::Op::new("backward").writes([slow.var()]);
        gradmill::engine::Engine::global()
            .push_async(op, move |ticket| hand_over.send(ticket).unwrap());
        slow.mul_assign(5.0).unwrap();
        kv.push("slow", &slow).unwrap();
        kv.push("slow", &filled(2, 2.0)).unwrap();

        kv.pushpull("quick", &quick, &quick).unwrap();
        ticket.recv().unwrap().start().finish(Ok(()));
        assert_eq!((values(&kv.get("slow").unwrap()), values(&slow)), (vec![2.0; 2], vec![5.0; 2]));
    });
}

#[test]
fn views_of_one_buffer_serve_as_gradients_and_outputs_at_once() {
    Job::new(2, 2).start().run(|kv| {
        let flat = array(&[1.0, 2.0, 3.0, 4.0, 5.0]);
        let views = [flat.slice(0..2).unwrap(), flat.slice(3..5).unwrap()];
        kv.init([0, 1], &views).unwrap();
        kv.pushpull([0, 1], &views, &views).unwrap();
        assert_eq!(values(&flat), [2.0, 4.0, 3.0, 8.0, 10.0]);
    });
}

#[test]
fn calls_whose_outputs_share_a_buffer_may_come_in_different_orders() {
    Job::new(2, 1).start().run(|kv| {
        let flat = filled(2, 0.0);
        let views = [flat.slice(0..1).unwrap(), flat.slice(1..2).unwrap()];
        kv.init([0, 1], &views).unwrap();
        for key in [kv.rank(), 1 - kv.rank()] {
            kv.pushpull_async(key, &array(&[1.0 + key as f32]), &views[key as usize]).unwrap();
        }
        assert_eq!(values(&flat), [2.0, 4.0]);
    });
}

#[test]
fn a_servers_memory_does_not_grow_with_the_rounds() {
    const MODEL_BYTES: usize = 32 << 20;
    let mut job = Job::new(2, 1).start();
    let train = |kv: gradmill::KVStore| {
        let [weights, gradient] =
            [(); 2].map(|()| NDArray::zeros(&[MODEL_BYTES / 4], DType::F32).unwrap());
        kv.init("w", &weights).unwrap();
        kv.set_optimizer(Optimizer::adam(0.1)).unwrap();
        for _ in 0..40 {
            kv.pushpull("w", &gradient, &weights).unwrap();
        }
        kv
    };
    let stores = [0, 1].map(|rank| job.worker(rank, train)).map(Running::join);
    let peak = job.nodes[1].peak_memory();
    assert!((3 * MODEL_BYTES..8 * MODEL_BYTES).contains(&peak), "{peak}");
    for worker in stores.map(|kv| Running::start(|| kv.close().unwrap())) {
        worker.join();
    }
    job.expect_success();
}
