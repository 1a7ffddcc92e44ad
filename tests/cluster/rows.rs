//! Tests pushing and pulling rows of dense keys.

use gradmill::{DType, InitOptions, KVStore, NDArray, Optimizer, Reduce, TableOptions};
use rand::{RngExt, SeedableRng};

use crate::support::*;

fn exact(array: &NDArray) -> Vec<f64> {
    array.cast(DType::F64).unwrap().to_vec().unwrap()
}

/// Checks that the rows of a dense key train like those of a table. Some rows lie across two
/// slices, and some rounds leave a slice untouched.
pub fn follow_a_table(kv: &KVStore) -> Vec<Vec<f64>> {
    const ROWS: usize = 24;
    const DIM: usize = 23_456;
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(kv.rank().into());
    let (all, mut seen) = (Vec::from_iter(0..ROWS as u64), Vec::new());
    let optimizers = [
        Some(Optimizer::sgd(0.1).momentum(0.9).dampening(0.5).weight_decay(0.1)),
        Some(Optimizer::adam(0.1)),
        None,
    ];
    for dtype in [DType::F32, DType::Bf16] {
        let random = |rows, seed| {
            array(&noise(rows * DIM, seed)).reshape(&[rows, DIM]).unwrap().cast(dtype).unwrap()
        };
        let keys = [format!("table {dtype}"), format!("dense {dtype}")];
        let (start, mean) = (random(ROWS, 0), InitOptions::new().reduce(Reduce::Mean));
        kv.init_table(&keys[0], TableOptions::new(DIM).dtype(dtype).with(mean.clone())).unwrap();
        kv.set_rows(&keys[0], &all, &start).unwrap();
        kv.init_with(&keys[1], &start, mean).unwrap();
        kv.barrier().unwrap();
        for optimizer in optimizers.iter().flat_map(|each| [each; 4]) {
            kv.set_optimizer_for(&keys, optimizer.clone()).unwrap();
            let ids = Vec::from_iter(
                (0..rng.random_range(0..5)).map(|_| rng.random_range(0..ROWS as u64)),
            );
            let gradient = random(ids.len(), rng.random());
            let weighted = kv.transfer().weight(1.0 + f64::from(kv.rank()));
            weighted.push_rows(&keys, [&ids[..]; 2], [&gradient; 2]).unwrap();
            let some = [23, 11, 22, 11];
            assert!(
                exact(&kv.get_rows(&keys[0], &some).unwrap())
                    == exact(&kv.get_rows(&keys[1], &some).unwrap())
            );
        }
        seen.push(exact(&kv.get(&keys[1]).unwrap()));
        assert!(seen[seen.len() - 1] == exact(&kv.get_rows(&keys[0], &all).unwrap()), "{dtype}");
    }
    seen
}

#[test]
fn row_pushes_are_lazy_and_give_the_bits_of_a_table() {
    Job::new(3, 2).start().run(follow_a_table);
}

#[test]
fn beside_a_dense_push_absent_rows_are_zeros() {
    Job::new(3, 1).start().run(|kv| {
        let options = InitOptions::new().optimizer(Optimizer::sgd(1.0).weight_decay(0.5));
        kv.init_with("w", &filled(100_000, 8.0), options).unwrap();
        for dense in 0..3 {
            let before = values(&kv.get_rows("w", &[0, 99_999]).unwrap());
            if kv.rank() == dense {
                kv.push("w", &filled(100_000, 1.0)).unwrap();
            } else {
                kv.push_rows("w", &[99_999], &array(&[2.0])).unwrap();
            }
            let after = values(&kv.get_rows("w", &[0, 99_999]).unwrap());
            assert_eq!(after, [before[0] / 2.0 - 1.0, before[1] / 2.0 - 5.0]);
        }
    });
}

#[test]
fn rows_are_clipped_by_their_norm_and_a_nan_reaches_nothing() {
    let kv = local();
    kv.set_optimizer(Optimizer::sgd(1.0).clip_norm(1.0)).unwrap();
    kv.init("w", &filled(600_000, 0.0)).unwrap();
    kv.push_rows("w", &[1, 599_999], &array(&[1.0, f32::NAN])).unwrap();
    assert_refused(kv.flush("w"), &["worker 0", "not finite"]);
    kv.push_rows("w", &[1, 599_999], &array(&[30.0, 40.0])).unwrap();
    let got = values(&kv.get_rows("w", &[0, 1, 599_999]).unwrap());
    assert!(got.iter().zip([0.0, -0.6, -0.8]).all(|(got, wanted)| (got - wanted).abs() < 1e-6));
    kv.close().unwrap();
}

#[test]
fn rows_of_any_size_work_and_those_that_do_not_exist_are_refused() {
    let kv = local();
    let shaped = |shape: &[usize]| array(&noise(shape.iter().product(), 1)).reshape(shape).unwrap();
    let wide = shaped(&[2, 700_000]);
    kv.init(["wide", "hollow", "scalar"], [&wide, &shaped(&[3, 0]), &shaped(&[])]).unwrap();
    kv.push_rows("wide", &[1], &wide.slice(0..1).unwrap()).unwrap();
    assert!(values(&kv.get_rows("wide", &[1, 0]).unwrap()) == values(&wide)[..700_000].repeat(2));
    kv.push_rows("hollow", &[2], &shaped(&[1, 0])).unwrap();
    assert_eq!(kv.get_rows("hollow", &[2, 2]).unwrap().shape(), [2, 0]);

    assert_refused(kv.get_rows("wide", &[0, 2]), &["has 2 rows", "no row 2"]);
    assert_refused(kv.get_rows("scalar", &[0]), &["scalar"]);
    assert_refused(kv.set_rows("wide", &[0, 1], &wide), &["no table", "broadcast"]);
    kv.close().unwrap();
}
