//! Tests steps, whose pushes take effect together at a commit, or not at all.

use gradmill::{
    Codec, Compression, DType, Error, InitOptions, KVStore, Mode, NDArray, Optimizer, Reduce,
    RowInit, TableOptions,
};
use tempfile::tempdir;

use crate::checkpoints::job_in;
use crate::support::*;

/// A length that makes three slices.
const LARGE: usize = 600_000;

const KEYS: [&str; 3] = ["a", "b", "large"];
const LENGTHS: [usize; 3] = [1, 2, LARGE];

fn ids() -> Vec<u64> {
    Vec::from_iter(0..100)
}

fn rows(value: f32) -> NDArray {
    filled(100, value).reshape(&[100, 1]).unwrap()
}

/// Creates dense keys and a table, all of zeros. Each push of -1 adds 1 to them.
fn set_up(kv: &KVStore) {
    kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
    kv.init(KEYS, &LENGTHS.map(|length| filled(length, 0.0))).unwrap();
    kv.init_table("table", TableOptions::new(1)).unwrap();
}

fn add_to_all(kv: &KVStore, amount: f32) {
    kv.push(KEYS, &LENGTHS.map(|length| filled(length, -amount))).unwrap();
    kv.push_rows("table", &ids(), &rows(-amount)).unwrap();
}

/// Asserts that all elements of all keys and rows are equal, and returns their value.
fn the_value(kv: &KVStore) -> f32 {
    let arrays = KEYS.map(|key| kv.get(key)).into_iter().chain([kv.get_rows("table", &ids())]);
    let all = Vec::from_iter(arrays.flat_map(|array| values(&array.unwrap())));
    assert!(all.iter().all(|&value| value == all[0]), "a step was applied in part");
    all[0]
}

#[test]
fn nothing_changes_before_the_commit_and_a_second_push_adds_to_the_first() {
    Job::new(2, 3).start().run(|kv| {
        set_up(kv);
        for step in kv.steps(3) {
            let step = step.unwrap();
            add_to_all(kv, 1.0);
            add_to_all(kv, kv.rank() as f32);
            kv.barrier().unwrap();
            assert_eq!(the_value(kv), 3.0 * step.number() as f32);
            if step.number() == 1 {
                step.commit().unwrap();
                assert_eq!(the_value(kv), 6.0);
                assert_refused(step.commit(), &["step 1 is over"]);
            }
        }
        assert_eq!(the_value(kv), 9.0);
    });
}

#[test]
fn the_first_worker_s_scale_skip_and_settings_count() {
    Job::new(2, 2).start().run(|kv| {
        set_up(kv);
        let (leads, mut seen) = (kv.rank() == 0, Vec::new());
        for step in kv.steps(4) {
            let step = step.unwrap();
            add_to_all(kv, 1.0);
            match (step.number(), leads) {
                (0, true) => step.commit_scaled(0.25),
                (1, true) | (2, false) => step.skip(),
                (3, _) => {
                    kv.set_learning_rate(if leads { 2.0 } else { 7.0 }).and_then(|()| step.commit())
                }
                _ => step.commit(),
            }
            .unwrap();
            seen.push(the_value(kv));
        }
        assert_eq!(seen, [0.5, 0.5, 2.5, 6.5]);
    });
}

#[test]
fn a_break_discards_this_worker_s_pushes_and_keeps_the_number() {
    Job::new(2, 2).start().run(|kv| {
        set_up(kv);
        if kv.rank() == 1 {
            let mut steps = kv.steps(5);
            assert_eq!(steps.next().unwrap().unwrap().number(), 0);
            add_to_all(kv, 100.0);
        }
        for _step in kv.steps(2) {
            add_to_all(kv, 1.0);
        }
        assert_eq!(the_value(kv), 4.0);
    });
}

#[test]
fn one_bad_value_skips_the_step_on_every_key_in_every_mode() {
    for store in ["dist_sync", "dist_async"] {
        let mut job = Job::new(1, 3).start();
        let kv = KVStore::create_with(store, &job.worker_config(0)).unwrap();
        set_up(&kv);
        let (nan, huge) = (f32::NAN, -3e38);
        let spoilers: [&dyn Fn() -> gradmill::Result<()>; 4] = [
            &|| kv.push("b", &array(&[0.0, nan])),
            &|| kv.push("large", &array(&[vec![0.0; LARGE - 1], vec![nan]].concat())),
            &|| kv.push_rows("table", &[5], &array(&[nan]).reshape(&[1, 1]).unwrap()),
            &|| kv.push("a", &array(&[huge])).and_then(|()| kv.push("a", &array(&[huge]))),
        ];
        for ((step, spoil), name) in kv.steps(4).zip(spoilers).zip(["b", "large", "table", "a"]) {
            add_to_all(&kv, 1.0);
            spoil().unwrap();
            let result = step.unwrap().commit();
            assert!(
                matches!(&result, Err(Error::StepNotFinite { key, .. }) if key.to_string() == format!("{name:?}")),
                "{result:?}"
            );
            assert_eq!(the_value(&kv), 0.0);
        }
        for _step in kv.steps(5) {
            add_to_all(&kv, 1.0);
        }
        assert_eq!(the_value(&kv), 1.0);
        kv.close().unwrap();
        job.expect_success();
    }
}

#[test]
fn what_has_no_result_before_the_commit_is_refused_and_rows_are_set_after_the_update() {
    let (kv, one) = (local(), array(&[1.0]));
    set_up(&kv);
    kv.init_with("other", &one, InitOptions::new().mode(Mode::Async)).unwrap();
    for _ in kv.steps(1) {
        assert_refused(kv.pushpull("a", &one, &one), &["key \"a\"", "after step.commit()"]);
        assert_refused(kv.push("other", &one), &["async mode", "after step.commit()"]);
        assert_refused(kv.steps(9).next().unwrap(), &["still open"]);
        kv.set_rows("table", &[3], &array(&[9.0]).reshape(&[1, 1]).unwrap()).unwrap();
        add_to_all(&kv, 1.0);
        assert_refused(kv.flush("a"), &["step.commit()"]);
        assert_eq!(the_value(&kv), 0.0);
    }
    assert_eq!(values(&kv.get_rows("table", &[2, 3]).unwrap()), [1.0, 9.0]);
}

/// Trains keys of every kind for some steps or, as the reference, for as many rounds.
pub fn train(kv: &KVStore, in_steps: bool) -> Vec<Vec<f32>> {
    let keys = ["half", "clipped a", "clipped b", "mean", "int8", "small"];
    let lengths = [LARGE, 300, LARGE, 5, 1000, 7];
    kv.set_optimizer(Optimizer::adam(0.01).amsgrad(true)).unwrap();
    for (key, length) in keys.into_iter().zip(lengths) {
        let dtype = if key == "half" { DType::Bf16 } else { DType::F32 };
        let options =
            InitOptions::new().reduce(if key == "mean" { Reduce::Mean } else { Reduce::Sum });
        kv.init_with(key, &filled(length, 1.0).cast(dtype).unwrap(), options).unwrap();
    }
    kv.set_optimizer_for(
        ["clipped a", "clipped b"],
        Optimizer::sgd(0.1).momentum(0.9).clip_norm(10.0),
    )
    .unwrap();
    kv.set_compression_for("int8", Compression::new().push(Codec::Int8).pull(Codec::Bf16)).unwrap();
    kv.init("rows", &filled(40, 1.0).reshape(&[10, 4]).unwrap()).unwrap();
    kv.init_table("table", TableOptions::new(3).init(RowInit::Normal, 0.5)).unwrap();

    let contribute = |number: u64| {
        let seed = 2 * number + u64::from(kv.rank());
        let gradient = |key| {
            let weights = kv.get(key).unwrap();
            let noise = array(&noise(5, seed).repeat(LARGE / 5)[..weights.layout().elements()]);
            weights.add(&noise.cast(weights.dtype()).unwrap()).unwrap()
        };
        let ids = [number % 10, 3, seed % 7];
        let gradients = keys.map(gradient);
        let rows = ["rows", "table"].map(|key| kv.get_rows(key, &ids).unwrap());
        values(&rows[1]);
        kv.barrier().unwrap();
        kv.push(keys, &gradients).unwrap();
        kv.push_rows(["rows", "table"], [&ids[..]; 2], &rows).unwrap();
    };
    if in_steps {
        for step in kv.steps(4) {
            contribute(step.unwrap().number());
        }
    } else {
        for round in 0..4 {
            contribute(round);
        }
    }
    let arrays = keys
        .into_iter()
        .chain(["rows"])
        .map(|key| kv.get(key))
        .chain([kv.get_rows("table", &ids())]);
    arrays.map(|array| values(&array.unwrap().cast(DType::F32).unwrap())).collect()
}

#[test]
fn steps_give_the_bits_of_rounds_on_any_servers_and_either_transport() {
    let expected = Job::new(2, 1).start().run(|kv| train(kv, false));
    let others = [
        Job::new(2, 1),
        Job::new(2, 3).with("GRADMILL_REPLICAS", 2),
        Job::new(2, 2).with("GRADMILL_TRANSPORT", "grpc").with("GRADMILL_THREADS", 2),
    ];
    for job in others {
        assert!(job.start().run(|kv| train(kv, true)) == expected);
    }
}

#[test]
fn a_step_that_is_not_applied_leaves_the_residual_as_it_was() {
    let (kv, gradient) = (local(), array(&[0.3]));
    kv.init_with("w", &array(&[0.0]), InitOptions::new().optimizer(Optimizer::sgd(1.0))).unwrap();
    kv.set_compression(Compression::new().push(Codec::TwoBit)).unwrap();
    let mut seen = Vec::new();
    for step in kv.steps(3).map(Result::unwrap) {
        kv.push("w", &gradient).unwrap();
        if step.number() == 0 { step.skip() } else { step.commit() }.unwrap();
        seen.push(first(&kv, "w"));
    }
    assert_eq!(seen, [0.0, 0.0, -0.5]);
}

#[test]
fn the_numbers_go_on_from_a_checkpoint_and_past_workers_that_have_left() {
    let folder = tempdir().unwrap();
    job_in(folder.path(), 2, 2).start().run(|kv| {
        set_up(kv);
        for _step in kv.steps(3) {
            add_to_all(kv, 1.0);
        }
        kv.save("three", b"").unwrap();
    });
    let seen = job_in(folder.path(), 2, 1).start().run(|kv| {
        set_up(kv);
        kv.load("three").unwrap();
        let steps = kv.steps(4 + 2 * u64::from(kv.rank())).inspect(|_| add_to_all(kv, 1.0));
        let numbers = Vec::from_iter(steps.map(|step| step.unwrap().number()));
        (numbers, (kv.rank() == 1).then(|| the_value(kv)))
    });
    assert_eq!(seen, [(vec![3], None), (vec![3, 4, 5], Some(10.0))]);
}
