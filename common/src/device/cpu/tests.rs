use bytes::Bytes;
use rand::RngExt;

use super::*;
use crate::device::Term;
use crate::dtype::{Element, f16};
use crate::optim::{Convention, Optimizer};

/// Not a multiple of any vector's or tile's width.
const LENGTH: usize = 5003;

fn random(seed: u64) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..LENGTH).map(|_| rng.random_range(-2.0..2.0)).collect()
}

/// A term at an odd address, as it may come off the wire.
fn term<E: Element>(values: &[E], weight: f64) -> Term {
    let padded = [&[0], bytemuck::cast_slice::<E, u8>(values)].concat();
    Term { bytes: Bytes::from(padded).slice(1..), weight }
}

fn sum(dtype: DType, terms: &[Term], divisor: Option<f64>) -> (Block, bool) {
    let cpu = Cpu::new(Context::Cpu);
    let elements = terms[0].bytes.len() / dtype.size();
    let mut total = cpu.storage.alloc(elements * dtype.wide().size()).unwrap();
    let finite = cpu.sum(Sum { dtype, terms, resume: false, divisor }, &mut total);
    (total, finite)
}

#[test]
fn terms_are_added_in_order_whether_in_one_pass_or_two() {
    let [a, b, c] = [1, 2, 3].map(random);
    let terms = [term(&a, 1.0), term(&b, 3.0), term(&c, 1.0)];
    let expected: Vec<_> = (0..LENGTH).map(|i| (a[i] + b[i] * 3.0 + c[i]) / 5.0).collect();
    assert_eq!(sum(DType::F32, &terms, Some(5.0)).0.elements::<f32>(), expected);

    let (mut total, _) = sum(DType::F32, &terms[..2], None);
    let rest = Sum { dtype: DType::F32, terms: &terms[2..], resume: true, divisor: Some(5.0) };
    Cpu::new(Context::Cpu).sum(rest, &mut total);
    assert_eq!(total.elements::<f32>(), expected);
}

#[test]
fn halves_are_summed_in_f32_and_integers_exactly() {
    let (total, finite) = sum(DType::F16, &[term(&[f16::MAX], 1.0), term(&[f16::MAX], 1.0)], None);
    assert_eq!((total.elements::<f32>(), finite), (&[131_008.0][..], true));
    let (total, _) = sum(DType::I64, &[term(&[i64::MAX - 1], 1.0), term(&[1_i64], 1.0)], None);
    assert_eq!(total.elements::<i64>(), [i64::MAX]);
}

#[test]
fn a_value_that_is_not_finite_is_found_anywhere() {
    for position in [0, 2047, 2048, LENGTH - 1] {
        for bad in [f32::NAN, f32::NEG_INFINITY, f32::MAX] {
            let mut values = random(1);
            values[position] = bad;
            assert!(!sum(DType::F32, &[term(&values, 1.0), term(&values, 1.0)], None).1);
        }
    }
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    let optimizers = [
        Optimizer::sgd(0.1),
        Optimizer::sgd(0.1).momentum(0.9),
        Optimizer::nesterov(0.1).convention(Convention::Singa),
        Optimizer::adagrad(0.1),
        Optimizer::rmsprop(0.1),
        Optimizer::rmsprop(0.1).momentum(0.5),
        Optimizer::rmsprop(0.1).momentum(0.5).centered(true),
        Optimizer::adam(0.1),
        Optimizer::adamw(0.1),
        Optimizer::ftrl(0.1),
    ];
    for optimizer in optimizers {
        let settings = optimizer.weight_decay(0.01).l1(0.01).clip_value(1.5).settings(0).unwrap();
        let run = |arch| {
            let cpu = Cpu { arch, ..Cpu::new(Context::Cpu) };
            let block = |seed| cpu.storage.copy_of(bytemuck::cast_slice(&random(seed))).unwrap();
            let mut state = [(); 3].map(|()| cpu.storage.zeroed(4 * LENGTH).unwrap());
            let mut weights = block(0);
            for number in 1..4 {
                let mut fresh = block(number);
                let step = Step::new(&settings, number, number == 1, 1.0);
                cpu.update(&step, DType::F32, &weights, &mut fresh, &mut state);
                weights = fresh;
            }
            assert!(weights.elements::<f32>().iter().all(|w| w.is_finite()));
            assert_ne!(weights.bytes(), block(0).bytes());
            (weights.bytes().to_vec(), cpu.squared_norm(DType::F32, &weights).to_bits())
        };
        assert!(run(Arch::new()) == run(Arch::Scalar), "{settings:?}");
    }
}
