//! Tests the buffers of `allreduce`, and calls of it from several threads.

use gradmill::{DType, NDArray, Reduce};

use crate::support::*;

#[test]
fn every_length_is_summed_in_buffers_that_do_not_pile_up() {
    let mut job = Job::new(2, 2).with("GRADMILL_MEMORY_LIMIT", "1kB").start();
    let sum = |kv: &gradmill::KVStore, length: usize| {
        let own = noise(length, kv.rank().into());
        let total = kv.allreduce(&array(&own), Reduce::Sum).unwrap();
        let expected = noise(length, 0).into_iter().zip(noise(length, 1)).map(|(a, b)| a + b);
        assert!(total.shape() == [length] && values(&total).into_iter().eq(expected), "{length}");
    };
    let workers = [0, 1].map(|rank| {
        job.worker(rank, move |kv| {
            for length in (0..1100).chain([(5 << 20) + 257, 2 << 20]) {
                sum(&kv, length);
            }
            let matrix = NDArray::from_slice(&[1.0, 2.0, 3.0, rank as f32], &[2, 2]).unwrap();
            let mean = kv.allreduce(&matrix.cast(DType::Bf16).unwrap(), Reduce::Mean).unwrap();
            assert_eq!(mean.shape(), [2, 2]);
            assert_eq!(values(&mean.cast(DType::F32).unwrap()), [1.0, 2.0, 3.0, 0.5]);
            kv
        })
    });
    let stores = workers.map(Running::join);
    job.await_status(|status| status["keys"].as_u64() < Some(12));
    for closing in stores.map(|kv| Running::start(move || kv.close())) {
        closing.join().unwrap();
    }
    job.expect_success();
}

#[test]
fn a_replacement_gets_a_large_result_of_the_setup_from_a_backup() {
    let mut job =
        Job::new(2, 2).with("GRADMILL_REPLICAS", 2).with("GRADMILL_ON_WORKER_LOSS", "wait").start();
    let set_up = |job: &Job, rank| {
        job.worker(rank, |kv| {
            let total = kv.allreduce(&filled(1_500_000, 1.0 + kv.rank() as f32), Reduce::Sum);
            assert!(values(&total.unwrap()) == vec![3.0; 1_500_000]);
            kv
        })
    };
    let [_survivor, victim] = [0, 1].map(|rank| set_up(&job, rank)).map(Running::join);
    job.nodes[1].kill();
    victim.abort("enough");
    set_up(&job, 1).join();
}

#[test]
fn calls_that_overlap_on_one_worker_fail_on_all_and_the_job_goes_on() {
    let job = Job::new(2, 1).start();
    let [eager, late] = [0, 1].map(|rank| job.worker(rank, |kv| kv)).map(Running::join);
    let sum = |kv: &gradmill::KVStore, value| kv.allreduce(&array(&[value]), Reduce::Sum);
    std::thread::scope(|scope| {
        // These threads have no names, so the conflict shows only in the overlap of their calls.
        let start = |kv, value| scope.spawn(move || sum(kv, value));
        let both = [1.0, 10.0].map(|value| start(&eager, value));
        job.await_status(|status| status["waits"][0]["what"] == "allreduce");
        for value in [10.0, 1.0] {
            assert_refused(start(&late, value).join().unwrap(), &["two threads"]);
        }
        for call in both {
            assert_refused(call.join().unwrap(), &["two threads"]);
        }
        let other = start(&eager, 1.0);
        assert_eq!(values(&start(&late, 2.0).join().unwrap().unwrap()), [3.0]);
        other.join().unwrap().unwrap();
    });
}
