//! Features compose: each pair of them gives the numbers of a simple model, or is refused by name.

mod cases;
mod model;

use gradmill::{
    Codec, Compression, Context, DType, InitOptions, KVStore, NDArray, Result, TableOptions,
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::cases::{Case, Kind};
use self::model::{Gradient, Model};
use crate::checkpoints::job_in;
use crate::support::*;

/// In f32 that is two slices.
const ROWS: usize = 2200;
const DIM: usize = 128;

/// Of those rows, pushes of rows choose among each of this many.
const STRIDE: usize = 73;

/// So that they run side by side.
const PARTS: usize = 4;

macro_rules! parts {
    ($($name:ident = $part:literal),*) => {$(
        #[test]
        fn $name() {
            with_stand_in(&[], || check_all(cases::all().into_iter().skip($part).step_by(PARTS), Context::Cuda(0)));
        }
    )*};
}
parts!(part_0 = 0, part_1 = 1, part_2 = 2, part_3 = 3);

#[test]
#[ignore = "needs an OpenCL device"]
fn on_opencl() {
    check_all(cases::all().into_iter().filter(|case| case.on_gpu), Context::OpenCl(0));
}

fn check_all(cases: impl Iterator<Item = Case>, gpu: Context) {
    for (seed, case) in (0..).zip(cases) {
        eprintln!("{case:?}");
        match &case.refusals()[..] {
            [] => Trial::check(case, gpu, seed),
            [[one, other], ..] => {
                let kv = local();
                assert_refused(create(&kv, case, &vec![0.0; ROWS * DIM]), &[one, other]);
                kv.close().unwrap();
            }
        }
    }
}

fn rows_of(values: &[f64], dtype: DType) -> NDArray {
    NDArray::from_slice(values, &[values.len() / DIM, DIM]).unwrap().cast(dtype).unwrap()
}

fn pick(values: &[f64], ids: &[u64]) -> Vec<f64> {
    ids.iter().flat_map(|&id| &values[id as usize * DIM..][..DIM]).copied().collect()
}

fn all_ids() -> Vec<u64> {
    (0..ROWS as u64).collect()
}

fn create(kv: &KVStore, case: Case, initial: &[f64]) -> Result<()> {
    let pull = case.codec.filter(|codec| !codec.has_residual());
    let threshold = (case.codec == Some(Codec::TwoBit)).then_some(model::THRESHOLD);
    kv.set_compression(Compression::new().push(case.codec).pull(pull).threshold(threshold))?;
    let (options, initial) = (
        InitOptions::new().mode(case.mode).optimizer(case.rule.optimizer()),
        rows_of(initial, case.dtype),
    );
    match case.kind {
        Kind::Table => {
            kv.init_table("w", TableOptions::new(DIM).dtype(case.dtype).with(options))?;
            kv.set_rows("w", &all_ids(), &initial).and_then(|()| kv.barrier())
        }
        _ => kv.init_with("w", &initial, options),
    }
}

/// A job of two workers, which one thread drives in turn, so that `async` has one right answer too.
struct Trial {
    case: Case,
    workers: [KVStore; 2],
    rng: ChaCha8Rng,
    model: Model,
    residuals: [Vec<f32>; 2],
}

impl Trial {
    fn check(case: Case, gpu: Context, seed: u64) {
        let (folder, credentials) =
            (tempfile::tempdir().unwrap(), Credentials::for_name("127.0.0.1"));
        let job = job_in(&folder, 2, 2)
            .with("GRADMILL_DEVICE", if case.on_gpu { gpu } else { Context::Cpu })
            .with("GRADMILL_TRANSPORT", if case.shares_memory { "auto" } else { "grpc" })
            .with("GRADMILL_REPLICAS", 1 + u32::from(case.is_replicated));
        let mut job = if case.has_tls { credentials.secure(job).0 } else { job }.start();
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let model = Model::new(case.rule, numbers(case.dtype, &mut rng));
        let workers = [0, 1].map(|rank| job.worker(rank, |kv| kv)).map(Running::join);
        let mut trial = Self { case, workers, rng, model, residuals: no_residuals() };

        trial.on_both(|kv| create(kv, case, &trial.model.weights));
        trial.step();
        trial.step();
        if case.has_checkpoint {
            trial.on_both(|kv| kv.save("saved", b""));
            let saved = (trial.model.clone(), trial.residuals.clone());
            trial.step();
            trial.on_both(|kv| kv.load("saved").map(drop));
            (trial.model, trial.residuals) = saved;
        }
        if case.is_replicated {
            job.await_repair();
            job.nodes.remove(1).kill();
        }
        trial.step();
        trial
            .workers
            .map(|kv| Running::start(|| kv.close().unwrap()))
            .into_iter()
            .for_each(Running::join);
        job.expect_success();
    }

    fn on_both(&self, call: impl Fn(&KVStore) -> Result<()> + Sync) {
        std::thread::scope(|scope| {
            self.workers.iter().for_each(|kv| drop(scope.spawn(|| call(kv).unwrap())));
        });
    }

    fn step(&mut self) {
        let pushes = [0, 1].map(|rank| self.push(rank));
        match self.case.mode.has_rounds() {
            true => self.model.step(&pushes),
            false => pushes.chunks(1).for_each(|push| self.model.step(push)),
        }
        self.workers.iter().for_each(|kv| self.compare(kv));
    }

    /// Returns what the servers should get.
    fn push(&mut self, rank: usize) -> Gradient {
        let (Case { dtype, codec, mode, kind, .. }, kv) = (self.case, &self.workers[rank]);
        let gradient = numbers(dtype, &mut self.rng);
        let arrived = if kind == Kind::Dense {
            kv.push("w", &rows_of(&gradient, dtype)).unwrap();
            let coded = codec
                .filter(|_| dtype.is_float())
                .map(|codec| model::through(codec, dtype, &gradient, &mut self.residuals[rank]));
            coded.unwrap_or(gradient).into_iter().map(Some).collect()
        } else {
            let ids =
                Vec::from_iter(all_ids().into_iter().step_by(STRIDE).filter(|_| self.rng.random()));
            kv.push_rows("w", &ids, &rows_of(&pick(&gradient, &ids), dtype)).unwrap();
            let rows = (0..).zip(gradient.chunks(DIM)).map(|(id, row)| (ids.contains(&id), row));
            rows.flat_map(|(is_pushed, row)| row.iter().map(move |&g| is_pushed.then_some(g)))
                .collect()
        };
        if !mode.has_rounds() {
            kv.flush("w").unwrap();
        }
        arrived
    }

    fn compare(&self, kv: &KVStore) {
        let Case { dtype, codec, kind, .. } = self.case;
        let pulled = if kind == Kind::Dense { kv.get("w") } else { kv.get_rows("w", &all_ids()) };
        let pulled: Vec<f64> = pulled.and_then(|array| array.cast(DType::F64)?.to_vec()).unwrap();
        // Half a unit in the last place of the coarsest type on the way.
        let rounding = match (dtype, codec.filter(|_| kind == Kind::Dense)) {
            (DType::I32 | DType::I64, _) => 0.0,
            (DType::Bf16, _) | (DType::F32 | DType::F64, Some(Codec::Bf16)) => 1.0 / 256.0,
            (DType::F16, _) | (_, Some(Codec::Fp16)) => 1.0 / 2048.0,
            _ => 0.0,
        };
        let arithmetic = if dtype == DType::F64 { 1e-7 } else { 2e-5 };
        assert_eq!(pulled.len(), self.model.weights.len());
        for (at, (got, expected)) in pulled.iter().zip(&self.model.weights).enumerate() {
            let slack = arithmetic + rounding * expected.abs();
            assert!((got - expected).abs() <= slack, "element {at} is {got}, not {expected}");
        }
    }
}

/// Every type holds them exactly.
fn numbers(dtype: DType, rng: &mut ChaCha8Rng) -> Vec<f64> {
    let unit = if dtype.is_float() { 1.0 / 16.0 } else { 1.0 };
    (0..ROWS * DIM).map(|_| f64::from(rng.random_range(-30..=30)) * unit).collect()
}

fn no_residuals() -> [Vec<f32>; 2] {
    [(); 2].map(|()| vec![0.0; ROWS * DIM])
}
