//! Compares a cluster's optimizers with reference steps of PyTorch, MXNet and SINGA.

use gradmill::{
    Codec, Compression, Context, DType, InitOptions, KVStore, NDArray, Optimizer, Schedule,
    TableOptions,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::support::*;

#[derive(Deserialize)]
struct Case {
    name: String,
    optimizer: String,
    params: Map<String, Value>,
    initial: Vec<f32>,
    gradients: Vec<Vec<f32>>,
    expected: Vec<Vec<f32>>,
    lr_per_step: Option<Vec<f64>>,
    momentum_per_step: Option<Vec<f64>>,
    tensor_sizes: Option<Vec<usize>>,
    #[serde(default)]
    clip: Map<String, Value>,
    dtype: Option<String>,
    #[serde(default)]
    row_ids: Vec<Vec<u64>>,
    convention: Option<String>,
    #[serde(default)]
    compression: Map<String, Value>,
}

impl Case {
    /// Renames the library's settings to ours. No default is filled in here.
    fn optimizer(&self, convention: &str) -> Optimizer {
        let mut config = json!({ "name": self.optimizer.trim_start_matches("Sparse"), "convention": convention });
        for (name, value) in self.params.iter().chain(&self.clip) {
            let (name, value) = match name.as_str() {
                "function" | "lazy_update" | "multi_precision" | "beta2" | "beta_2" => continue,
                "learning_rate" => ("lr", value.clone()),
                "wd" => ("weight_decay", value.clone()),
                "regularizer" => ("weight_decay", value["coefficient"].clone()),
                "clip_gradient" => ("clip_value", value.clone()),
                "max_norm" => ("clip_norm", value.clone()),
                "epsilon" | "delta" => ("eps", value.clone()),
                "gamma1" | "rho" => ("alpha", value.clone()),
                "gamma2" => ("momentum", value.clone()),
                "lamda1" => ("l1", value.clone()),
                "beta1" | "beta_1" => {
                    ("betas", json!([value, self.params[&name.replace('1', "2")]]))
                }
                same => (same, value.clone()),
            };
            config[name] = value;
        }
        let mut optimizer = Optimizer::from_json(&config.to_string()).unwrap();
        let schedule = |steps: Vec<f64>| Schedule::from_fn(move |round| steps[round as usize]);
        if let Some(rates) = self.lr_per_step.clone() {
            optimizer = optimizer.lr(schedule(rates));
        }
        if let Some(momenta) = self.momentum_per_step.clone() {
            optimizer = optimizer.momentum(schedule(momenta));
        }
        optimizer
    }

    /// Returns the bits of every step. Each of the two workers pushes half of every gradient.
    fn run(&self, kv: &KVStore, convention: &str, dtype: DType) -> Vec<u64> {
        let split = |flat: &NDArray| -> Vec<_> {
            let first = self.tensor_sizes.as_ref().map_or(self.initial.len(), |sizes| sizes[0]);
            vec![flat.slice(0..first).unwrap(), flat.slice(first..self.initial.len()).unwrap()]
        };
        let keys = [0, 1].map(|part| format!("{convention}/{}/{dtype}/{part}", self.name));
        let weights = array(&self.initial).cast(dtype).unwrap();
        kv.init_with(
            &keys,
            &split(&weights),
            InitOptions::new().optimizer(self.optimizer(convention)),
        )
        .unwrap();

        let mut bits = Vec::new();
        for (step, (gradient, expected)) in self.gradients.iter().zip(&self.expected).enumerate() {
            let gradient = array(gradient).cast(dtype).unwrap();
            kv.transfer().weight(0.5).pushpull(&keys, &split(&gradient), &split(&weights)).unwrap();
            for (got, expected) in
                values(&weights.cast(DType::F32).unwrap()).into_iter().zip(expected)
            {
                assert!(
                    (got - expected).abs() <= 1e-5,
                    "{}, step {step}: {got}, not {expected}",
                    keys[0]
                );
            }
            bits.extend(
                weights
                    .cast(DType::F64)
                    .unwrap()
                    .read::<f64>()
                    .unwrap()
                    .iter()
                    .map(|w| w.to_bits()),
            );
        }
        bits
    }
}

/// Checks every case with servers on `device`, and returns the bits of all their steps.
pub fn run_all(device: Context) -> Vec<Vec<u64>> {
    Job::new(2, 2).with("GRADMILL_DEVICE", device).start().run(|kv| {
        let mut bits = Vec::new();
        for (convention, text, count) in [
            ("torch", include_str!("../reference/pytorch.json"), 31),
            ("mxnet", include_str!("../reference/mxnet.json"), 51),
            ("singa", include_str!("../reference/singa.json"), 28),
        ] {
            let cases: Vec<Case> = serde_json::from_str(text).unwrap();
            assert_eq!(cases.len(), count);
            for case in cases {
                let dtypes: &[_] =
                    if case.dtype.is_some() { &[DType::F16] } else { &[DType::F32, DType::F64] };
                bits.extend(dtypes.iter().flat_map(|&dtype| case.run(kv, convention, dtype)));
            }
        }
        bits
    })
}

#[test]
fn every_dense_case_matches() {
    let by_worker = run_all(Context::Cpu);
    assert!(by_worker[0] == by_worker[1]);
}

#[test]
fn every_lazy_row_case_matches() {
    let cases: Vec<Case> = serde_json::from_str(include_str!("../reference/rows.json")).unwrap();
    assert_eq!(cases.len(), 4);
    let rows = |values: &[f32]| array(values).reshape(&[values.len() / 4, 4]).unwrap();
    let all = [0, 1, 2, 3, 4, 5];
    Job::new(2, 2).start().run(move |kv| {
        let both = cases.iter().flat_map(|case| [(case, true), (case, false)]);
        for (key, (case, is_table)) in both.enumerate() {
            let options =
                InitOptions::new().optimizer(case.optimizer(case.convention.as_ref().unwrap()));
            if is_table {
                kv.init_table(key, TableOptions::new(4).with(options)).unwrap();
                kv.set_rows(key, &all, &rows(&case.initial)).unwrap();
            } else {
                kv.init_with(key, &rows(&case.initial), options).unwrap();
            }
            kv.barrier().unwrap();
            for ((ids, gradient), expected) in
                case.row_ids.iter().zip(&case.gradients).zip(&case.expected)
            {
                // Each worker pushes two of the four rows.
                let start = 2 * kv.rank() as usize;
                kv.push_rows(key, &ids[start..start + 2], &rows(&gradient[4 * start..][..8]))
                    .unwrap();
                for (got, expected) in
                    values(&kv.get_rows(key, &all).unwrap()).into_iter().zip(expected)
                {
                    assert!((got - expected).abs() <= 1e-5, "{}: {got}, not {expected}", case.name);
                }
            }
        }
    });
}

#[test]
fn every_two_bit_case_matches() {
    let cases: Vec<Case> = serde_json::from_str(include_str!("../reference/two_bit.json")).unwrap();
    assert_eq!(cases.len(), 2);
    let kv = local();
    for case in cases {
        let (key, weights) = (case.name.as_str(), array(&case.initial));
        kv.init(key, &weights).unwrap();
        if case.optimizer != "assign" {
            kv.set_optimizer_for(key, case.optimizer("mxnet")).unwrap();
        }
        let threshold = case.compression["threshold"].as_f64();
        kv.set_compression(Compression::new().push(Codec::TwoBit).threshold(threshold)).unwrap();
        for (gradient, expected) in case.gradients.iter().zip(&case.expected) {
            kv.pushpull(key, &array(gradient), &weights).unwrap();
            for (got, expected) in values(&weights).into_iter().zip(expected) {
                assert!((got - expected).abs() <= 1e-6, "{key}: {got}, not {expected}");
            }
        }
    }
}
