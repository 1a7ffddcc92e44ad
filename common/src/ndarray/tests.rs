use super::*;
use crate::dtype::{bf16, f16};

fn array<E: Element>(values: &[E]) -> NDArray {
    NDArray::from_slice(values, &[values.len()]).unwrap()
}

fn floats(array: Result<NDArray>) -> Vec<f32> {
    array.unwrap().to_vec().unwrap()
}

#[test]
fn views_share_their_elements_and_copies_do_not() {
    let matrix = array(&[0_f32, 1.0, 2.0, 3.0, 4.0, 5.0]).reshape(&[3, 2]).unwrap();
    let copy = matrix.copy();
    let last_row = matrix.slice(1..3).unwrap().slice(1..2).unwrap();
    last_row.fill(9.0).unwrap();
    assert_eq!(
        (last_row.shape(), floats(Ok(matrix))),
        (&[1, 2][..], vec![0.0, 1.0, 2.0, 3.0, 9.0, 9.0])
    );
    assert_eq!(floats(copy), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
}

#[test]
fn overlapping_operands_are_read_before_they_are_written() {
    let all = array(&[1_i32, 2, 4, 8]);
    all.slice(1..4).unwrap().add_assign(&all.slice(0..3).unwrap()).unwrap();
    assert_eq!(all.to_vec::<i32>().unwrap(), [1, 3, 6, 12]);
}

#[test]
fn a_snapshot_stays_as_it_was_and_only_then_does_a_write_move_the_array() {
    let values = array(&[1_f64, 2.0]);
    let address = values.read::<f64>().unwrap().as_ptr();
    values.mul_assign(2.0).unwrap();
    let snapshot = values.read::<f64>().unwrap();
    values.write(|values: &mut [f64]| values[0] = 0.0).unwrap();
    assert_eq!((snapshot.as_ptr(), &snapshot[..]), (address, &[2.0, 4.0][..]));
    assert_eq!(values.to_vec::<f64>().unwrap(), [0.0, 4.0]);
}

#[test]
fn nothing_is_read_before_it_is_written() {
    let empty = NDArray::empty(&[3], DType::F32).unwrap();
    for result in [empty.read::<f32>().map(drop), empty.copy().map(drop), empty.add_assign(1.0)] {
        assert!(matches!(result, Err(Error::Uninitialized)));
    }
    empty.slice(1..2).unwrap().fill(1.0).unwrap();
    assert_eq!(floats(Ok(empty)), [0.0, 1.0, 0.0]);
}

#[test]
fn arithmetic_gives_the_same_in_every_floating_type() {
    for dtype in [DType::F32, DType::F64, DType::F16, DType::Bf16] {
        let [x, y] = [[4_f32, -1.0, 0.0], [2.0, 4.0, 16.0]]
            .map(|values| array(&values).cast(dtype).unwrap());
        for (result, expected) in [
            (x.add(&y), [6.0, 3.0, 16.0]),
            (x.sub(1.0), [3.0, -2.0, -1.0]),
            (x.mul(&y), [8.0, -4.0, 0.0]),
            (x.div(&y), [2.0, -0.25, 0.0]),
            (x.maximum(&y), [4.0, 4.0, 16.0]),
            (x.clamp(-0.5, 3.0), [3.0, -0.5, 0.0]),
            (x.abs(), [4.0, 1.0, 0.0]),
            (x.sign(), [1.0, -1.0, 0.0]),
            (y.mul(&y).unwrap().sqrt(), [2.0, 4.0, 16.0]),
            (x.add_scaled(-0.5, &y).map(|()| x.clone()), [3.0, -3.0, -8.0]),
        ] {
            assert_eq!(floats(result.unwrap().cast(DType::F32)), expected, "{dtype}");
        }
    }
    assert!(floats(array(&[f32::NAN]).clamp(0.0, 1.0))[0].is_nan());
}

#[test]
fn casts_round_or_saturate_and_integers_never_panic() {
    let source = array(&[1.9_f32, -1e20, 1.004]);
    assert_eq!(source.cast(DType::I32).unwrap().to_vec::<i32>().unwrap(), [1, i32::MIN, 1]);
    assert_eq!(source.cast(DType::F16).unwrap().to_vec::<f16>().unwrap()[1], f16::NEG_INFINITY);
    assert_eq!(
        source.cast(DType::Bf16).unwrap().to_vec::<bf16>().unwrap()[2].to_f32(),
        1.0 + 1.0 / 128.0
    );
    let quotient = array(&[i64::MIN, 7, i64::MAX]).div(&array(&[-1_i64, 0, 1])).unwrap();
    assert_eq!(quotient.to_vec::<i64>().unwrap(), [i64::MIN, 0, i64::MAX]);
}

#[test]
fn what_does_not_fit_is_refused() {
    let pair = array(&[1_i32, 2]);
    let scalar = NDArray::zeros(&[], DType::F32).unwrap();
    for (result, cause) in [
        (NDArray::from_slice(&[1_f32], &[2]).map(drop), "2 elements, but 1"),
        (pair.reshape(&[3]).map(drop), "cannot reshape"),
        (pair.slice(1..3).map(drop), "rows 1..3"),
        (scalar.slice(0..0).map(drop), "shape []"),
        (pair.add(&scalar).map(drop), "expected i32 of shape [2], got f32 of shape []"),
        (pair.mul(0.5).map(drop), "cannot take 0.5"),
        (pair.read::<f32>().map(drop), "holds i32, not f32"),
        (pair.fill_normal(0.0, 1.0), "floating-point"),
        (scalar.fill_uniform(1.0, 0.0), "low <= high"),
        (pair.copy_to(Context::Cuda(999)).map(drop), "cuda:999 is not usable"),
        (NDArray::zeros(&[1 << 58], DType::F32).map(drop), "cannot allocate"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn random_fills_follow_their_contexts_seed_and_their_distribution() {
    let draw = |seed| {
        Context::Pinned.seed(seed).unwrap();
        Context::Cpu.seed(rand::random()).unwrap();
        let [uniform, normal] =
            [(); 2].map(|()| NDArray::empty_on(Context::Pinned, &[40_000], DType::F32).unwrap());
        uniform.fill_uniform(2.0, 5.0).unwrap();
        normal.fill_normal(-1.0, 3.0).unwrap();
        [uniform, normal].map(|array| floats(Ok(array)))
    };
    let drawn = draw(1);
    assert!(drawn == draw(1) && drawn != draw(2));
    assert!(drawn[0].iter().all(|x| (2.0..=5.0).contains(x)));
    for (values, (mean, variance)) in drawn.iter().zip([(3.5, 0.75), (-1.0, 9.0)]) {
        let moment =
            |power| values.iter().map(|x| f64::from(x - mean).powi(power)).sum::<f64>() / 40_000.0;
        assert!(moment(1).abs() < 0.05 && (moment(2) / variance - 1.0).abs() < 0.03);
    }
}
