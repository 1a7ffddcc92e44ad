//! Tests that features compose. Each pair of features must either give the numbers of a simple
//! model, or be refused with an error that names the conflict.
//!
//! To add a feature, give it a field in [`Case`] and an entry in `cases::VALUE_COUNTS`, and use it
//! in [`check_against_model`]. List its conflicts in [`Case::refusal`].

mod cases;
mod model;

use gradmill::{
    Codec, Compression, Context, DType, InitOptions, KVStore, Mode, NDArray, Reader, Result,
    TableOptions,
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::cases::{Case, Checkpoint, Kind, Unit};
use self::model::{DIM, Gradient, Model, ROW_LIFETIME};
use crate::checkpoints::job_in;
use crate::support::*;

/// In f32, this many rows make two slices.
const ROWS: usize = 2200;

/// A push of rows chooses among the ids that are multiples of this.
const STRIDE: usize = 73;

/// The cases are divided among this many tests, which run side by side.
const BATCHES: usize = 4;

macro_rules! batches {
    ($($name:ident = $batch:literal),*) => {$(
        #[test]
        fn $name() {
            let cases = cases::all().into_iter().skip($batch).step_by(BATCHES);
            with_stand_in(&[], || check_all(cases, Context::Cuda(0)));
        }
    )*};
}
batches!(batch_0 = 0, batch_1 = 1, batch_2 = 2, batch_3 = 3);

#[test]
#[ignore = "needs an OpenCL device"]
fn on_opencl() {
    check_all(cases::all().into_iter().filter(|case| case.on_gpu), Context::OpenCl(0));
}

fn check_all(cases: impl Iterator<Item = Case>, gpu: Context) {
    for (seed, case) in (0..).zip(cases) {
        eprintln!("{case:?}");
        match case.refusal() {
            None => check_against_model(case, gpu, seed),
            Some([one, other]) => assert_refused(try_alone(case), &[&one, &other]),
        }
    }
}

/// Creates the key in a local store, and pushes it once in a step.
fn try_alone(case: Case) -> Result<()> {
    let kv = local();
    let zeros = vec![0.0; ROWS * DIM];
    let result = create(&kv, case, &zeros).and_then(|()| {
        let push = Push { ids: None, values: rows_of(&zeros, case.dtype) };
        take_step(&kv, case.unit, &[push.clone(), push])
    });
    kv.close().unwrap();
    result
}

/// Trains one key in a job with the features of `case`, and compares it with the model after every
/// update.
fn check_against_model(case: Case, gpu: Context, seed: u64) {
    let folder = tempfile::tempdir().unwrap();
    let credentials = Credentials::for_name("127.0.0.1");
    let job = job_in(&folder, 2, 2)
        .with("GRADMILL_DEVICE", if case.on_gpu { gpu } else { Context::Cpu })
        .with("GRADMILL_TRANSPORT", if case.shares_memory { "auto" } else { "grpc" })
        .with("GRADMILL_REPLICAS", if case.is_replicated { 2 } else { 1 })
        .with("GRADMILL_MAX_SERVERS", if case.moves_shards { 3 } else { 2 });
    let mut job = if case.has_tls { credentials.secure(job).0 } else { job }.start();
    let mut training = Training::start(&job, case, seed);

    training.update();
    let snapshot = case.has_snapshot.then(|| {
        let version = Reader::connect_with(&job.config).unwrap().snapshot().unwrap();
        (version, training.model.clone())
    });
    training.update();
    if let Some((version, model)) = snapshot {
        let read = if case.kind == Kind::Dense {
            version.get("w")
        } else {
            version.get_rows("w", &all_ids())
        };
        assert_close(read, &model, case.dtype, None);
    }

    if case.checkpoint != Checkpoint::None {
        training.on_both(|kv| kv.save("saved", b""));
        if case.checkpoint == Checkpoint::Delta {
            training.update();
            training.on_both(|kv| kv.save_delta("saved", b""));
        }
        let saved = (training.model.clone(), training.residuals.clone());
        training.update();
        training.on_both(|kv| kv.load("saved").map(drop));
        (training.model, training.residuals) = saved;
    }
    if case.moves_shards {
        job.add_server();
        gradmill(&["drain", "--server=1"], &job.config).success();
        job.nodes.remove(2).success();
        training.update();
    }
    if case.is_replicated {
        job.await_repair();
        job.nodes.remove(1).kill();
    }
    training.update();

    for closing in training.workers.map(|kv| Running::start(|| kv.close().unwrap())) {
        closing.join();
    }
    job.expect_success();
}

/// Creates the key "w" as `case` describes it.
fn create(kv: &KVStore, case: Case, initial: &[f64]) -> Result<()> {
    let pull = case.codec.filter(|codec| !codec.has_residual());
    let threshold = (case.codec == Some(Codec::TwoBit)).then_some(model::THRESHOLD);
    kv.set_compression(Compression::new().push(case.codec).pull(pull).threshold(threshold))?;

    let options = InitOptions::new().mode(case.mode).optimizer(case.rule.optimizer());
    let initial = rows_of(initial, case.dtype);
    if !case.kind.is_table() {
        return kv.init_with("w", &initial, options);
    }
    let mut table = TableOptions::new(DIM).dtype(case.dtype).with(options);
    if case.kind == Kind::EvictingTable {
        table = table.expire_after(u64::from(ROW_LIFETIME));
    }
    kv.init_table("w", table)?;
    kv.set_rows("w", &all_ids(), &initial)?;
    kv.barrier()
}

/// A push of the whole key or, if it has `ids`, of those rows.
#[derive(Clone)]
struct Push {
    ids: Option<Vec<u64>>,
    values: NDArray,
}

impl Push {
    fn send(&self, kv: &KVStore) -> Result<()> {
        match &self.ids {
            None => kv.push("w", &self.values),
            Some(ids) => kv.push_rows("w", ids, &self.values),
        }
    }
}

/// Takes one step. `pushes` has a push for each part or, if the step has no parts, for each rank.
fn take_step(kv: &KVStore, unit: Unit, pushes: &[Push; 2]) -> Result<()> {
    let has_parts = unit == Unit::StepInParts;
    let mut steps = if has_parts { kv.steps(u64::MAX).parts(2) } else { kv.steps(u64::MAX) };
    let step = steps.next().unwrap()?;
    if has_parts {
        for part in step.parts() {
            pushes[part? as usize].send(kv)?;
        }
    } else {
        pushes[kv.rank() as usize].send(kv)?;
    }
    step.commit()
}

/// Two workers, and the model that they must follow. In the modes without rounds the workers take
/// turns, so that those modes have one right answer too.
struct Training {
    case: Case,
    workers: [KVStore; 2],
    rng: ChaCha8Rng,
    model: Model,
    /// The model of each worker's residual, which some codecs carry over to the next push.
    residuals: [Vec<f32>; 2],
}

impl Training {
    fn start(job: &Job, case: Case, seed: u64) -> Self {
        let store_type = if case.mode == Mode::Async { "dist_async" } else { "dist_sync" };
        let joining = [0, 1].map(|rank| {
            let config = job.worker_config(rank);
            Running::start(move || KVStore::create_with(store_type, &config).unwrap())
        });
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let weights = numbers(case.dtype, &mut rng);
        let training = Self {
            case,
            workers: joining.map(Running::join),
            rng,
            model: Model::new(case.rule, weights, case.kind == Kind::EvictingTable),
            residuals: [vec![0.0; ROWS * DIM], vec![0.0; ROWS * DIM]],
        };
        training.on_both(|kv| create(kv, case, &training.model.weights));
        training
    }

    /// Runs `call` on both workers at the same time.
    fn on_both(&self, call: impl Fn(&KVStore) -> Result<()> + Sync) {
        std::thread::scope(|scope| {
            for kv in &self.workers {
                scope.spawn(|| call(kv).unwrap());
            }
        });
    }

    /// Sends two random pushes, and checks that both workers then read what the model has.
    fn update(&mut self) {
        let Case { mode, unit, kind, dtype, codec, .. } = self.case;
        let [(first, first_gradient), (second, second_gradient)] =
            [0, 1].map(|rank| self.draw_push(rank));
        let pushes = [first, second];
        let contribute = |kv: &KVStore| match unit {
            Unit::Round => {
                pushes[kv.rank() as usize].send(kv).and_then(|()| kv.flush("w").map(drop))
            }
            Unit::Step | Unit::StepInParts => take_step(kv, unit, &pushes),
        };

        if mode.has_rounds() {
            self.on_both(contribute);
            self.model.update(&[first_gradient, second_gradient]);
        } else {
            for (kv, gradient) in self.workers.iter().zip([first_gradient, second_gradient]) {
                contribute(kv).unwrap();
                self.model.update(&[gradient]);
            }
        }

        for kv in &self.workers {
            if kind == Kind::Dense {
                assert_close(kv.get("w"), &self.model, dtype, codec);
            } else {
                assert_close(kv.get_rows("w", &all_ids()), &self.model, dtype, None);
            }
        }
    }

    /// Returns a random push, and the gradient that the servers should get from it.
    fn draw_push(&mut self, rank: usize) -> (Push, Gradient) {
        let Case { dtype, codec, kind, .. } = self.case;
        let gradient = numbers(dtype, &mut self.rng);
        if kind == Kind::Dense {
            let push = Push { ids: None, values: rows_of(&gradient, dtype) };
            let arrived = match codec {
                Some(codec) if dtype.is_float() => {
                    model::round_trip(codec, dtype, &gradient, &mut self.residuals[rank])
                }
                _ => gradient,
            };
            return (push, arrived.into_iter().map(Some).collect());
        }

        let ids =
            Vec::from_iter(all_ids().into_iter().step_by(STRIDE).filter(|_| self.rng.random()));
        let mut pushed = Vec::new();
        let mut arrived = vec![None; gradient.len()];
        for at in ids.iter().flat_map(|&id| id as usize * DIM..(id as usize + 1) * DIM) {
            pushed.push(gradient[at]);
            arrived[at] = Some(gradient[at]);
        }
        (Push { ids: Some(ids), values: rows_of(&pushed, dtype) }, arrived)
    }
}

/// Compares a read with the model, allowing for the rounding of `dtype` and of a pull's `codec`.
fn assert_close(read: Result<NDArray>, model: &Model, dtype: DType, codec: Option<Codec>) {
    let read: Vec<f64> = read.and_then(|array| array.cast(DType::F64)?.to_vec()).unwrap();
    // This is half a unit in the last place of the coarsest type that the value passes through.
    let rounding = match (dtype, codec) {
        (DType::I32 | DType::I64, _) => 0.0,
        (DType::Bf16, _) | (DType::F32 | DType::F64, Some(Codec::Bf16)) => 1.0 / 256.0,
        (DType::F16, _) | (_, Some(Codec::Fp16)) => 1.0 / 2048.0,
        _ => 0.0,
    };
    let arithmetic = if dtype == DType::F64 { 1e-7 } else { 2e-5 };
    assert_eq!(read.len(), model.weights.len());
    for (at, (got, expected)) in read.iter().zip(&model.weights).enumerate() {
        let slack = arithmetic + rounding * expected.abs();
        assert!((got - expected).abs() <= slack, "element {at} is {got}, not {expected}");
    }
}

fn rows_of(values: &[f64], dtype: DType) -> NDArray {
    NDArray::from_slice(values, &[values.len() / DIM, DIM]).unwrap().cast(dtype).unwrap()
}

fn all_ids() -> Vec<u64> {
    (0..ROWS as u64).collect()
}

/// Returns a random value for the whole key, of numbers that every type holds exactly.
fn numbers(dtype: DType, rng: &mut ChaCha8Rng) -> Vec<f64> {
    let unit = if dtype.is_float() { 1.0 / 16.0 } else { 1.0 };
    (0..ROWS * DIM).map(|_| f64::from(rng.random_range(-30..=30)) * unit).collect()
}
