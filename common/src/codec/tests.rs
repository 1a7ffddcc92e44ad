use proptest::prelude::*;

use super::*;

fn round_trip(codec: Codec, values: &[f32], residual: &mut [f32]) -> Vec<f32> {
    let mut coded = vec![7; codec.bytes(values.len())];
    let mut decoded = vec![0.0; values.len()];
    codec.encode(DType::F32, bytemuck::cast_slice(values), 0.5, residual, &mut coded);
    codec.decode(DType::F32, &coded, bytemuck::cast_slice_mut(&mut decoded));
    decoded
}

#[test]
fn each_codec_gives_its_levels() {
    let values = [127.0, -0.5, 0.49, -2.6, 0.0];
    let mean = (127.0 + 0.5 + 0.49 + 2.6) / 5.0;
    for (codec, expected) in [
        (Codec::Fp16, values.map(|value| f16::from_f32(value).into())),
        (Codec::Bf16, values.map(|value| bf16::from_f32(value).into())),
        (Codec::Int8, [127.0, 0.0, 0.0, -3.0, 0.0]),
        (Codec::TwoBit, [0.5, -0.5, 0.0, -0.5, 0.0]),
        (Codec::OneBit, [mean, -mean, mean, -mean, -mean]),
    ] {
        assert_eq!(round_trip(codec, &values, &mut [0.0; 5]), expected, "{codec}");
        assert_eq!(round_trip(codec, &[0.0; 3], &mut [0.0; 3]), [0.0; 3], "{codec}");
    }
}

#[test]
fn a_non_finite_value_arrives_non_finite_and_leaves_the_residual_unchanged() {
    for (codec, bad) in Codec::ALL.into_iter().flat_map(|c| [(c, f32::NAN), (c, f32::MAX)]) {
        let mut values = [1.0; 300];
        let mut residual = [0.25; 300];
        values[299] = bad;
        assert!(!round_trip(codec, &values, &mut residual)[299].is_finite(), "{codec}");
        assert_eq!(residual, [0.25; 300]);
    }
}

#[test]
fn a_sum_that_f16_cannot_hold_leaves_the_residual_unchanged() {
    let mut residual = [0.0; 2];
    let mut coded = vec![0; Codec::Int8.bytes(2)];
    for values in [[65504.0, 200.0], [0.0, 65504.0]] {
        let values = values.map(half::f16::from_f32);
        Codec::Int8.encode(
            DType::F16,
            bytemuck::cast_slice(&values),
            0.5,
            &mut residual,
            &mut coded,
        );
        assert_eq!(residual, [0.0, 200.0]);
    }
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    #[test]
    fn what_is_sent_and_what_is_kept_add_up(
        pairs in prop::collection::vec((-4.0..4.0_f32, -1.0..1.0_f32), 0..700),
    ) {
        for codec in [Codec::Int8, Codec::TwoBit, Codec::OneBit] {
            let (values, mut residual): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            let decoded = round_trip(codec, &values, &mut residual);
            for ((sent, kept), (value, earlier)) in decoded.into_iter().zip(residual).zip(&pairs) {
                prop_assert_eq!(kept, value + earlier - sent);
                prop_assert!(codec != Codec::Int8 || kept.abs() <= 5.01 / 254.0);
            }
        }
    }

    #[test]
    fn any_bytes_decode(coded: Vec<u8>, index in 0..5_usize) {
        let codec = Codec::ALL[index];
        let mut values = vec![0; 4 * 256];
        let coded = Vec::from_iter(coded.into_iter().chain([0]).cycle().take(codec.bytes(256)));
        codec.decode(DType::F32, &coded, &mut values);
        let mut half = vec![0; 2 * 256];
        codec.decode(DType::F32, &coded, &mut half);
        prop_assert_eq!(half, &values[..512]);
    }
}
