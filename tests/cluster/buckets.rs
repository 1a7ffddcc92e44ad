//! Tests that results are bit-identical however keys are grouped into calls, buckets and shards.

use gradmill::{DType, InitOptions, KVStore, NDArray, Optimizer, RowInit, TableOptions};
use tempfile::tempdir;

use crate::checkpoints::job_in;
use crate::support::*;

const KEYS: usize = 300;

/// Returns the length of a key. There is an empty key, a large one, and more small ones than fit in
/// a bucket.
fn length(key: usize) -> usize {
    match key {
        7 => 0,
        100 => 600_000,
        _ => 1 + key * 37 % 4000,
    }
}

fn bits(arrays: &[NDArray]) -> Vec<u32> {
    arrays
        .iter()
        .flat_map(|array| values(&array.cast(DType::F32).unwrap()))
        .map(f32::to_bits)
        .collect()
}

/// `call_length` says how many keys a worker pushes at once in a round.
fn train(kv: &KVStore, dtype: DType, call_length: fn(u32, u64) -> usize) -> Vec<u32> {
    let drawn = |key, seed| array(&noise(length(key), seed)).cast(dtype).unwrap();
    let weights = Vec::from_iter((0..KEYS).map(|key| drawn(key, 0)));
    kv.init_with(0..KEYS, &weights, InitOptions::new().optimizer(Optimizer::adam(0.1))).unwrap();
    let own = Vec::from_iter((0..KEYS).map(|key| drawn(key, 1 + u64::from(kv.rank()))));
    for round in 0..8 {
        let gradients = Vec::from_iter(
            own.iter().zip(&weights).map(|(own, weights)| own.add(weights).unwrap()),
        );
        let push = |start: usize| {
            let keys = start..KEYS.min(start + call_length(kv.rank(), round));
            kv.pushpull_async(keys.clone(), &gradients[keys.clone()], &weights[keys]).unwrap()
        };
        for call in Vec::from_iter((0..KEYS).step_by(call_length(kv.rank(), round)).map(push)) {
            call.wait().unwrap();
        }
        match round {
            2 => kv.set_learning_rate_for(20..40, 0.5).unwrap(),
            3 => kv.save("half", b"").unwrap(),
            // From now on, key 50 is a round ahead of its neighbours.
            4 => kv.push(50, &own[50]).unwrap(),
            5 => drop(kv.load_keys("half", 200..250).unwrap()),
            _ => assert_eq!(bits(&[kv.get(11).unwrap()]), bits(&weights[11..12])),
        }
    }
    kv.pull(Vec::from_iter((0..KEYS).rev()), Vec::from_iter(weights.iter().rev())).unwrap();
    bits(&weights)
}

#[test]
fn keys_have_the_same_bits_whether_they_are_pushed_together_or_apart() {
    for dtype in [DType::F32, DType::Bf16] {
        let folder = tempdir().unwrap();
        let run = |job: Job, call_length| {
            job.start().run(move |kv| train(kv, dtype, call_length)).remove(0)
        };
        let alone =
            run(job_in(folder.path().join("a"), 2, 1).with("GRADMILL_THREADS", 1), |_, _| 1);
        assert!(
            run(job_in(folder.path().join("b"), 2, 1).with("GRADMILL_THREADS", 8), |_, _| KEYS)
                == alone
        );
        let replicated = job_in(folder.path().join("c"), 2, 2).with("GRADMILL_REPLICAS", 2);
        assert!(
            run(replicated, |rank, round| [KEYS, 7, KEYS, 64]
                [(rank as usize + round as usize / 2) % 4])
                == alone
        );
    }
}

#[test]
fn a_nan_skips_only_its_own_key_of_a_bucket() {
    Job::new(2, 1).start().run(|kv| {
        let weights = Vec::from_iter((0..20).map(|_| filled(3, 0.0)));
        kv.init_with(0..20, &weights, InitOptions::new().optimizer(Optimizer::sgd(1.0))).unwrap();
        let mut gradients = vec![filled(3, -1.0); 20];
        kv.pushpull(0..20, &gradients, &weights).unwrap();
        if kv.rank() == 1 {
            gradients[13] = array(&[-1.0, f32::NAN, -1.0]);
        }
        assert_refused(kv.pushpull(0..20, &gradients, &weights), &["key 13, round 1", "worker 1"]);
        let expected = (0..20).map(|key| vec![if key == 13 { 2.0 } else { 4.0 }; 3]);
        assert!(weights.iter().map(values).eq(expected));
    });
}

#[test]
fn clipped_tables_have_the_same_bits_on_any_number_of_shards_and_across_a_load() {
    let folder = tempdir().unwrap();
    let train = |servers, threads, loads: bool| {
        let mut job = job_in(&folder, 2, servers).with("GRADMILL_THREADS", threads).start();
        let trained = job.run(move |kv| {
            kv.set_optimizer(Optimizer::adam(0.1).clip_norm(1.0)).unwrap();
            kv.init_table(["a", "b"], TableOptions::new(64).init(RowInit::Normal, 1.0)).unwrap();
            // Each shard's rows are more than one message holds, so they travel in fragments.
            let ids =
                Vec::from_iter((0..20_000).map(|id| 3 * id + u64::from(kv.rank() % 2) * 30_000));
            let rows =
                array(&noise(64 * ids.len(), kv.rank().into())).reshape(&[ids.len(), 64]).unwrap();
            let step = || {
                kv.push_rows(["a", "b"], [&ids[..], &ids[..9]], [&rows, &rows.slice(0..9).unwrap()])
                    .unwrap()
            };
            if loads {
                kv.load("first").unwrap();
            } else {
                step();
                kv.save("first", b"").unwrap();
            }
            step();
            bits(&["a", "b"].map(|key| kv.get_rows(key, &ids).unwrap()))
        });
        trained.concat()
    };
    let expected = train(1, 1, false);
    assert!(
        train(3, 1, true) == expected
            && train(1, 8, false) == expected
            && train(1, 1, true) == expected
    );
}

#[test]
fn a_list_of_priorities_must_have_one_for_each_key() {
    let kv = local();
    let arrays = [1.0, 2.0].map(|value| array(&[value]));
    kv.init(["a", "b"], &arrays).unwrap();
    assert_refused(
        kv.transfer().priorities(&[1]).push(["a", "b"], &arrays),
        &["2 keys and 1 priorities"],
    );
    kv.transfer().priorities(&[1, -1]).pushpull(["b", "a"], &arrays, &arrays).unwrap();
    assert_eq!((first(&kv, "a"), first(&kv, "b")), (2.0, 1.0));
}
