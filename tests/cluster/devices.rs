//! Tests that must pass on every kind of GPU.
//!
//! Plain `cargo test` runs these against the stand-in for the CUDA driver. On a machine that has
//! the device, add `-- --ignored devices::opencl` or `-- --ignored devices::cuda`.

use std::sync::mpsc;

use gradmill::engine::Engine;
use gradmill::{Config, Context, DType, InitOptions, KVStore, NDArray, Optimizer, Reduce};

use crate::compression::follow_the_decoded_pushes;
use crate::rows::follow_a_table;
use crate::support::*;
use crate::{checkpoints, reference, steps};

macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod stand_in {$(
            #[test]
            fn $test() {
                super::with_stand_in(&[], || super::$test(super::Context::Cuda(0)));
            }
        )*}
        mod opencl {$(
            #[test]
            #[ignore = "needs an OpenCL device"]
            fn $test() {
                super::$test(super::Context::OpenCl(0));
            }
        )*}
        mod cuda {$(
            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn $test() {
                super::$test(super::Context::Cuda(0));
            }
        )*}
    };
}

on_each_device!(
    the_doctor_passes_and_every_kernel_is_timed,
    the_reference_cases_give_the_bits_of_the_cpu,
    a_training_gives_the_bits_of_the_cpu,
    rounds_of_every_kind_give_the_bits_of_the_cpu,
    steps_give_the_bits_of_the_cpu,
    rows_and_tables_give_the_bits_of_the_cpu,
    compressed_pushes_give_the_bits_of_the_cpu,
    checkpoints_move_between_it_and_the_cpu,
    backups_on_it_give_the_bits_of_the_cpu,
    arrays_compute_where_they_are_and_copy_anywhere,
    a_store_takes_and_fills_arrays_on_the_device,
    an_updater_gets_arrays_on_the_device,
);

fn on(device: Context) -> Config {
    Config::from_vars([("GRADMILL_DEVICE", device)])
}

/// Returns the elements' bits as f64, which is exact for every type but i64. All NaNs give the same
/// bits.
fn bits(array: &NDArray) -> Vec<u64> {
    let wide = array.cast(DType::F64).unwrap().to_vec::<f64>().unwrap();
    wide.into_iter().map(|x| if x.is_nan() { f64::NAN } else { x }.to_bits()).collect()
}

fn the_doctor_passes_and_every_kernel_is_timed(device: Context) {
    let report = gradmill(&["doctor"], &on(device)).success();
    assert_mentions(report, &[&format!("{device}: "), "44 of 44 checks"]);

    let report =
        gradmill(&["bench", "kernels", "--elements", "3001", "--json"], &on(device)).json();
    let kernels = report["kernels"].as_array().unwrap();
    assert_eq!((kernels.len(), &kernels[0]["kernel"]), (30, &"copy".into()));
    assert!(kernels.iter().all(|timing| timing["gb_per_second"].as_f64().unwrap() > 0.0));
    assert_eq!(report["device"], device.to_string());
}

fn the_reference_cases_give_the_bits_of_the_cpu(device: Context) {
    assert!(reference::run_all(device) == reference::run_all(Context::Cpu));
}

fn a_training_gives_the_bits_of_the_cpu(device: Context) {
    let [mut on_device, mut on_cpu] =
        [device, Context::Cpu].map(|each| gradmill(&["train", "--json"], &on(each)));
    assert_eq!(on_device.json()["weights_sha256"], on_cpu.json()["weights_sha256"]);
    assert_eq!(on_device.stderr().matches(&format!("using {device} ")).count(), 2);
}

/// Uses six workers, so that pushes are added early and a sum takes two passes.
fn rounds_of_every_kind_give_the_bits_of_the_cpu(device: Context) {
    let work = |kv: &KVStore| {
        let clipped = Optimizer::adam(0.1).clip_norm(2.0);
        let mut groups = vec![
            (vec![300_001, 0, 1], DType::F32, InitOptions::new().optimizer(clipped.clone())),
            (
                vec![530_000, 7],
                DType::F16,
                InitOptions::new().optimizer(clipped).reduce(Reduce::Mean),
            ),
            (vec![1001], DType::Bf16, InitOptions::new().optimizer(Optimizer::rmsprop(0.1))),
            (vec![20_000], DType::F64, InitOptions::new().optimizer(Optimizer::ftrl(0.1))),
            (
                (1..300).collect(),
                DType::F32,
                InitOptions::new().optimizer(Optimizer::nesterov(0.1)),
            ),
        ];
        groups.extend(
            [DType::I32, DType::I64, DType::F16].map(|dtype| (vec![33], dtype, InitOptions::new())),
        );

        let mut seen = Vec::new();
        for (group, (lengths, dtype, options)) in groups.into_iter().enumerate() {
            let arrays = |seed| -> Vec<_> {
                lengths
                    .iter()
                    .map(|&length| array(&noise(length, seed)).cast(dtype).unwrap())
                    .collect()
            };
            let (keys, weights) = (1000 * group..1000 * group + lengths.len(), arrays(0));
            kv.init_with(keys.clone(), &weights, options).unwrap();
            for round in 0..3 {
                let gradients = arrays(u64::from(10 * round + kv.rank()));
                if (round, kv.rank()) == (1, 4) && dtype.is_float() {
                    gradients[0].slice(0..1).unwrap().fill(f64::INFINITY).unwrap();
                }
                let weight = if (round, kv.rank()) == (2, 0) { 0.0 } else { 1.0 };
                let result =
                    kv.transfer().weight(weight).pushpull(keys.clone(), &gradients, &weights);
                let error = result.err().map(|error| error.to_string());
                seen.push((error, weights.iter().flat_map(bits).collect::<Vec<_>>()));
            }
        }
        seen
    };
    let run = |device| Job::new(6, 2).with("GRADMILL_DEVICE", device).start().run(work).remove(0);
    let seen = run(device);
    assert_mentions(seen[1].0.as_ref().unwrap(), &["worker 4", "not finite"]);
    assert!(seen[0].1 == seen[1].1 && seen[1].1 != seen[2].1);
    assert!(seen == run(Context::Cpu));
}

fn steps_give_the_bits_of_the_cpu(device: Context) {
    let train = |device: Context| {
        let job = Job::new(2, 2).with("GRADMILL_DEVICE", device).with("GRADMILL_REPLICAS", 2);
        job.start().run(|kv| steps::train(kv, true))
    };
    assert!(train(device) == train(Context::Cpu));
}

fn rows_and_tables_give_the_bits_of_the_cpu(device: Context) {
    let run = |device| Job::new(2, 1).with("GRADMILL_DEVICE", device).start().run(follow_a_table);
    assert!(run(device) == run(Context::Cpu));
}

fn compressed_pushes_give_the_bits_of_the_cpu(device: Context) {
    let job = |device| Job::new(1, 1).with("GRADMILL_DEVICE", device).start();
    assert!(
        job(device).run(follow_the_decoded_pushes)
            == job(Context::Cpu).run(follow_the_decoded_pushes)
    );
}

fn arrays_compute_where_they_are_and_copy_anywhere(device: Context) {
    let program = |context: Context, dtype| -> gradmill::Result<Vec<u64>> {
        let host = array(&noise(3000, 1)).cast(dtype)?.reshape(&[1000, 3])?;
        let x = host.copy_to(Context::Pinned)?.copy_to(context)?;
        let before = x.read::<f32>().ok();
        x.slice(1..1000)?.add_assign(&x.slice(0..999)?)?;
        x.slice(5..6)?.fill(2.0)?;
        x.slice(7..9)?.copy_from(&host.slice(0..2)?)?;
        let y = x.abs()?.sub(&host)?.clamp(-50.0, 900.0)?.cast(DType::F32)?;
        y.slice(3..4)?.write(|row: &mut [f32]| row.reverse())?;
        y.slice(4..4)?.mul_assign(3.0)?;
        y.wait()?;
        Engine::global().wait_all()?;
        assert_eq!(y.context(), context);
        assert!(before.is_none_or(|before| *before == values(&host)));
        Ok(bits(&y))
    };
    for dtype in [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I32, DType::I64] {
        assert!(
            program(device, dtype).unwrap() == program(Context::Cpu, dtype).unwrap(),
            "{dtype}"
        );
    }

    let random = NDArray::empty_on(device, &[1000], DType::F32).unwrap();
    random.fill_uniform(1.0, 2.0).unwrap();
    assert!(values(&random).iter().all(|x| (1.0..=2.0).contains(x)));
    assert_refused(device.storage().unwrap().alloc(8).unwrap().bytes(), &["copy it to the host"]);
    let huge = NDArray::empty_on(device, &[1 << 40], DType::F32).unwrap();
    assert_refused(
        huge.fill(1.0).and_then(|()| huge.wait()),
        &["cannot allocate", &device.to_string()],
    );
}

fn a_store_takes_and_fills_arrays_on_the_device(device: Context) {
    for (store_type, dtype) in
        [("device", DType::F32), ("device", DType::F16), ("local", DType::F32)]
    {
        let kv = KVStore::create_with(store_type, &on(device)).unwrap();
        let host = |value| filled(600_000, value).cast(dtype).unwrap();
        let [zero, one, two] = [0.0, 1.0, 2.0].map(|value| host(value).copy_to(device).unwrap());
        kv.init("w", &one).unwrap();
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        let outs = [zero, host(0.0)];
        kv.pushpull("w", [&host(4.0), &one, &two], &outs).unwrap();
        assert!(outs.iter().all(|out| bits(out) == bits(&host(-6.0))));
        kv.pushpull("w", &two.mul(2.0).unwrap(), &two).unwrap();
        assert!(bits(&two) == bits(&host(-10.0)) && two.context() == device);
        kv.close().unwrap();
    }
}

fn an_updater_gets_arrays_on_the_device(device: Context) {
    let kv = KVStore::create_with("device", &on(device)).unwrap();
    let (sender, contexts) = mpsc::channel();
    let value = array(&[1.0, 2.0]).cast(DType::Bf16).unwrap();
    kv.init("w", &value).unwrap();
    // This updater is written for the CPU. It keeps its state there, and edits the weights in
    // place.
    let velocity = array(&[0.0, 0.0]);
    kv.set_updater(move |call| {
        sender.send([call.weights.context(), call.gradient.context()])?;
        velocity.add_assign(call.gradient)?;
        call.weights.add_scaled(2.0, &velocity)?;
        call.weights.write(|weights: &mut [f32]| weights.reverse())?;
        if call.round == 1 { Err("not today".into()) } else { Ok(()) }
    })
    .unwrap();
    kv.pushpull("w", &value, &value).unwrap();
    assert_refused(kv.pushpull("w", &value, &value), &["not today"]);
    assert_eq!(values(&value.cast(DType::F32).unwrap()), [6.0, 3.0]);
    assert_eq!(contexts.try_iter().collect::<Vec<_>>(), [[device; 2]; 2]);
    kv.close().unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU with 10 GB"]
fn cuda_reaches_past_element_2_to_the_32() {
    const LENGTH: usize = (1 << 32) + 11;
    let large = NDArray::empty_on(Context::Cuda(0), &[LENGTH], DType::F16).unwrap();
    large.fill(1.0).unwrap();
    large.add_assign(2.0).unwrap();
    for start in [0, 1 << 31, LENGTH - 20] {
        let some = large.slice(start..start + 20).unwrap();
        assert_eq!(values(&some.cast(DType::F32).unwrap()), [3.0; 20]);
    }
}

fn backups_on_it_give_the_bits_of_the_cpu(device: Context) {
    crate::replicas::kills_change_no_bit(Job::new(2, 2).with("GRADMILL_DEVICE", device));
}

fn checkpoints_move_between_it_and_the_cpu(context: Context) {
    let folder = tempfile::tempdir().unwrap();
    let on = |device: Context| checkpoints::job_in(&folder, 1, 1).with("GRADMILL_DEVICE", device);
    checkpoints::resume_gives_the_same_bits(on(Context::Cpu), on(context), 270_001);
    checkpoints::resume_gives_the_same_bits(on(context), on(Context::Cpu), 270_001);
}
