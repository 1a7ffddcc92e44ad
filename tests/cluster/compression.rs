//! Tests compression in combination with every mode, optimizer and type.

use gradmill::{Codec, Compression, DType, InitOptions, KVStore, Mode, NDArray, Optimizer};

use crate::support::*;

fn pushing(codec: Codec) -> Compression {
    Compression::new().push(codec)
}

fn exact(array: &NDArray) -> Vec<f64> {
    array.cast(DType::F64).unwrap().to_vec().unwrap()
}

/// Checks that a compressed push has the same effect as an uncompressed push of its decoded values.
/// A key without an optimizer reveals those values. Returns all weights. The job must have one
/// worker.
pub fn follow_the_decoded_pushes(kv: &KVStore) -> Vec<f64> {
    let modes = ["sync", "async", "stale:1", "quorum:1"].map(|mode| mode.parse::<Mode>().unwrap());
    let optimizers = [Optimizer::adam(0.1), Optimizer::nesterov(0.1), Optimizer::ftrl(0.1)];
    let types = [(DType::F32, 270_001), (DType::F64, 300), (DType::F32, 0), (DType::F32, 1)];
    let mut seen = Vec::new();
    for case in 0..20 {
        let codec = Codec::ALL[case % 5];
        let mode = modes[case / 5];
        let (dtype, length) = types[case % 4];
        let optimizer = optimizers[case % 3].clone();
        let optimizer = if mode == Mode::Sync { optimizer.clip_norm(50.0) } else { optimizer };
        let [shown, coded, plain] = [0, 1, 2].map(|key| 3 * case + key);
        let random = |seed| array(&noise(length, seed)).cast(dtype).unwrap();
        let decoded = random(0);
        let got = random(0);
        let expected = random(0);
        kv.init(shown, &decoded).unwrap();
        for key in [coded, plain] {
            kv.init_with(key, &got, InitOptions::new().mode(mode).optimizer(optimizer.clone()))
                .unwrap();
        }
        kv.set_compression_for([shown, coded], pushing(codec)).unwrap();
        for gradient in [1, 2, 3].map(random) {
            kv.pushpull(shown, &gradient, &decoded).unwrap();
            kv.pushpull(coded, &gradient, &got).unwrap();
            kv.pushpull(plain, &decoded, &expected).unwrap();
            assert!(length < 2 || exact(&decoded) != exact(&gradient), "{codec} lost nothing");
            assert!(exact(&got) == exact(&expected), "{codec}, {mode}, {dtype}");
        }
        seen.extend(exact(&got));
    }
    seen
}

#[test]
fn a_compressed_push_acts_as_what_it_decodes_to() {
    let run = |servers| Job::new(1, servers).start().run(follow_the_decoded_pushes);
    assert!(run(1) == run(3));
}

#[test]
fn residuals_make_up_for_what_pushes_leave_out_and_workers_need_not_agree() {
    Job::new(3, 2).start().run(|kv| {
        let codec = [Codec::Int8, Codec::TwoBit, Codec::OneBit][kv.rank() as usize];
        kv.set_compression(pushing(codec)).unwrap();
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        let steps = [0.25, -0.125, 0.375, -0.1875].repeat(100);
        for dtype in [DType::F32, DType::F16, DType::Bf16] {
            let (key, weights) = (dtype.to_string(), filled(400, 0.0).cast(dtype).unwrap());
            kv.init(key.as_str(), &weights).unwrap();
            for _ in 0..100 {
                kv.pushpull(key.as_str(), &array(&steps).cast(dtype).unwrap(), &weights).unwrap();
            }
            for (got, step) in exact(&weights).into_iter().zip(&steps) {
                assert!((got + 300.0 * f64::from(*step)).abs() < 4.0, "{dtype}: {got} for {step}");
            }
        }
    });
}

#[test]
fn a_rounded_pull_leaves_the_weights_and_the_collectives_exact() {
    let (kv, tenth) = (local(), array(&[0.1]));
    let whole = NDArray::from_slice(&[100_001_i32], &[1]).unwrap();
    kv.init(["w", "count"], [&tenth, &whole]).unwrap();
    for (codec, rounded) in
        [(Some(Codec::Fp16), 0.099_975_586), (Some(Codec::Bf16), 0.100_097_656), (None, 0.1)]
    {
        kv.set_compression(pushing(Codec::OneBit).pull(codec)).unwrap();
        assert_eq!(first(&kv, "w"), rounded);
        kv.pushpull("count", &whole, &whole).unwrap();
        kv.broadcast("b", &tenth, &tenth).unwrap();
        assert_eq!((exact(&whole), values(&tenth)), (vec![100_001.0], vec![0.1]));
    }
}

#[test]
fn a_push_that_is_not_finite_reaches_neither_weights_nor_residual() {
    let kv = local();
    kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
    for (index, codec) in Codec::ALL.into_iter().enumerate() {
        let [hit, spared] = [2 * index, 2 * index + 1];
        let weights = filled(2, 0.0);
        kv.init([hit, spared], [&weights, &weights]).unwrap();
        kv.set_compression(pushing(codec)).unwrap();
        for _ in 0..3 {
            kv.push([hit, spared], [&array(&[0.3, -0.7]), &array(&[0.3, -0.7])]).unwrap();
            assert_refused(kv.pushpull(hit, &array(&[0.4, f32::NAN]), &weights), &["not finite"]);
        }
        assert_eq!(values(&kv.get(hit).unwrap()), values(&kv.get(spared).unwrap()), "{codec}");
    }
}

#[test]
fn each_codec_shrinks_what_is_on_the_wire() {
    const BYTES: usize = 2 << 20;
    let server = Port::reserve();
    let proxy = Proxy::slow(server.number);
    Job::new(1, 1).through(&proxy).start().run(move |kv| {
        let tensor = filled(BYTES / 4, 1.0);
        kv.init("w", &tensor).unwrap();
        for (codec, shrinks) in Codec::ALL.into_iter().zip([2.0, 2.0, 3.9, 15.0, 28.0]) {
            kv.set_compression(pushing(codec).pull(Codec::Bf16)).unwrap();
            let before = proxy.bytes();
            kv.pushpull("w", &tensor, &tensor).unwrap();
            let [up, down] =
                [0, 1].map(|way| BYTES as f64 / (proxy.bytes()[way] - before[way]) as f64);
            assert!(up > 0.99 * shrinks && down > 1.98, "{codec}: {up} and {down}");
        }
    });
}

#[test]
fn settings_that_make_no_sense_are_refused_by_name() {
    let kv = local();
    for (compression, reason) in [
        (Compression::new().pull(Codec::Int8), "not as int8"),
        (pushing(Codec::OneBit).threshold(0.1), "only 2bit"),
        (pushing(Codec::TwoBit).threshold(f64::NAN), "positive"),
    ] {
        assert_refused(kv.set_compression(compression), &[reason]);
    }
    assert_refused(kv.set_compression_for("absent", pushing(Codec::Bf16)), &["absent"]);
}

#[test]
fn a_residual_keeps_its_weight_and_ends_with_its_codec_or_a_broadcast() {
    let (kv, zero) = (local(), array(&[0.0]));
    kv.init_with("w", &zero, InitOptions::new().optimizer(Optimizer::sgd(1.0))).unwrap();
    let push = |value, weight| {
        kv.transfer().weight(weight).push("w", &array(&[value])).unwrap();
        first(&kv, "w")
    };
    kv.set_compression(pushing(Codec::TwoBit)).unwrap();
    assert_eq!(push(0.25, 4.0), 0.0);
    assert_eq!([(); 3].map(|()| push(0.0, 1.0)), [-0.5, -1.0, -1.0]);

    assert_eq!(push(100.0, 1.0), -1.5);
    kv.broadcast("w", &zero, &zero).unwrap();
    assert_eq!((push(0.0, 1.0), push(100.0, 1.0)), (0.0, -0.5));
    kv.set_compression(pushing(Codec::Int8)).unwrap();
    assert_eq!((push(0.0, 1.0), push(0.0, 1.0)), (-0.5, -0.5));
}
