use rand::RngExt;

use super::*;
use crate::device::{Term, check};
use crate::dtype::{Element, f16};
use crate::simd::magnitude;
use crate::storage::Block;

/// A length that is not a multiple of any vector's or tile's width.
const LENGTH: usize = 5003;

fn random(seed: u64) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..LENGTH).map(|_| rng.random_range(-2.0..2.0)).collect()
}

/// A term at an odd address, as it may come off the wire.
fn term<E: Element>(values: &[E], weight: f64) -> Term<'static> {
    let padded = [&[0], bytemuck::cast_slice::<E, u8>(values)].concat().leak();
    Term { elements: padded[1..].into(), codec: None, weight }
}

fn sum(dtype: DType, terms: &[Term<'_>], divisor: Option<f64>) -> Block {
    let cpu = Cpu::new(Storage::new(Context::Cpu));
    let elements = terms[0].elements.len() / dtype.size();
    let mut total = cpu.storage.alloc(elements * dtype.wide().size()).unwrap();
    let sum = Sum { dtype, terms: terms.to_vec(), total: &mut total, resume: false, divisor };
    cpu.sum(&mut [sum]).unwrap();
    total
}

#[test]
fn terms_are_added_in_order_whether_in_one_pass_or_two() {
    let [a, b, c] = [1, 2, 3].map(random);
    let terms = [term(&a, 1.0), term(&b, 3.0), term(&c, 1.0)];
    let expected: Vec<_> = (0..LENGTH).map(|i| (a[i] + b[i] * 3.0 + c[i]) / 5.0).collect();
    assert_eq!(sum(DType::F32, &terms, Some(5.0)).elements::<f32>().unwrap(), expected);

    let mut total = sum(DType::F32, &terms[..2], None);
    let rest = Sum::of(DType::F32, [terms[2].elements], &mut total);
    Cpu::new(Storage::new(Context::Cpu))
        .sum(&mut [Sum { resume: true, divisor: Some(5.0), ..rest }])
        .unwrap();
    assert_eq!(total.elements::<f32>().unwrap(), expected);
}

#[test]
fn halves_are_summed_in_f32_and_integers_exactly() {
    let total = sum(DType::F16, &[term(&[f16::MAX], 1.0), term(&[f16::MAX], 1.0)], None);
    assert_eq!(total.elements::<f32>().unwrap(), [131_008.0]);
    let total = sum(DType::I64, &[term(&[i64::MAX - 1], 1.0), term(&[1_i64], 1.0)], None);
    assert_eq!(total.elements::<i64>().unwrap(), [i64::MAX]);
}

#[test]
fn the_largest_magnitude_is_found_anywhere() {
    for position in [0, 2047, 2048, LENGTH - 1] {
        for (value, expected) in [
            (f32::NAN, f64::INFINITY),
            (f32::NEG_INFINITY, f64::INFINITY),
            (-1e30, 1e30_f32.into()),
        ] {
            let mut values = random(1);
            values[position] = value;
            assert_eq!(magnitude(DType::F32, [bytemuck::cast_slice(&values)]), expected);
        }
    }
    assert_eq!(magnitude(DType::F16, [bytemuck::cast_slice(&[f16::ONE, f16::MIN])]), 65_504.0);
}

#[test]
fn a_norm_counts_every_element_once() {
    let cpu = Cpu::new(Storage::new(Context::Cpu));
    let values = Vec::from_iter((1..=LENGTH).map(|i| i as f32));
    let block = cpu.storage.copy_of(bytemuck::cast_slice(&values)).unwrap();
    let exact = LENGTH * (LENGTH + 1) * (2 * LENGTH + 1) / 6;
    assert_eq!(cpu.squared_norms(&[(DType::F32, block.span())]).unwrap(), [exact as f64]);
}

#[test]
fn the_widest_instruction_set_gives_the_bits_of_the_baseline() {
    for check in check::all() {
        check.run(&Cpu::new(Storage::new(Context::Cpu))).unwrap();
    }
}
