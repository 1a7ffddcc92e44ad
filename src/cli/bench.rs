//! `gradmill bench`, which times a training step that does nothing but synchronise.

use std::ffi::OsString;
use std::fmt;
use std::time::Instant;

use gradmill_common::codec::Compression;
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_common::key::Mode;
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::Optimizer;
use gradmill_common::table::RowInit;
use gradmill_common::{Result, invalid};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::cli::compression_flags::CompressionFlags;
use crate::{InitOptions, TableOptions, Worker};

const WARMUP_STEPS: usize = 3;

const TABLE_ROWS: usize = 1_000_000;
const TABLE_DIM: usize = 64;
const ROWS_PER_STEP: usize = 8192;

/// The tensors of one step.
#[derive(Debug, Clone, Copy, PartialEq, clap::Subcommand, Serialize)]
#[serde(into = "&str")]
pub enum Workload {
    /// The 161 parameters of ResNet-50 (102 MB), for 10 steps
    Resnet50(Options),
    /// 1,000 tensors of 4 KiB, for 20 steps
    Many(Options),
    /// One tensor of 1 KiB, for 1,000 steps
    Tiny(Options),
    /// Asynchronous pulls and pushes of 8,192 rows, in a table of a million rows of 64 values, for
    /// 40 steps
    Sparse(Options),
}

impl From<Workload> for &str {
    fn from(workload: Workload) -> Self {
        match workload {
            Workload::Resnet50(_) => "resnet50",
            Workload::Many(_) => "many",
            Workload::Tiny(_) => "tiny",
            Workload::Sparse(_) => "sparse",
        }
    }
}

impl Workload {
    fn shapes(self) -> Vec<Vec<usize>> {
        #[derive(Deserialize)]
        struct Parameter {
            shape: Vec<usize>,
        }
        match self {
            Self::Resnet50(_) => {
                let listing = include_str!("../../data/resnet50.json");
                let parameters: Vec<Parameter> =
                    serde_json::from_str(listing).expect("the built-in listing is valid");
                parameters.into_iter().map(|parameter| parameter.shape).collect()
            }
            Self::Many(_) => vec![vec![1024]; 1000],
            Self::Tiny(_) => vec![vec![256]],
            Self::Sparse(_) => vec![vec![ROWS_PER_STEP, TABLE_DIM]],
        }
    }

    fn options(self) -> Options {
        let (Self::Resnet50(options)
        | Self::Many(options)
        | Self::Tiny(options)
        | Self::Sparse(options)) = self;
        options
    }

    fn steps(self) -> u32 {
        self.options().steps.unwrap_or(match self {
            Self::Resnet50(_) => 10,
            Self::Many(_) => 20,
            Self::Sparse(_) => 40,
            Self::Tiny(_) => 1000,
        })
    }

    /// Refuses options that the workload would ignore.
    pub fn check(self) -> Result<()> {
        let Options { copies, compression, .. } = self.options();
        let is_compressed = compression.read()? != Compression::new();
        if (copies != 1 || is_compressed) && matches!(self, Self::Sparse(_)) {
            invalid!("--copies, --push and --pull are not for the sparse workload");
        }
        Ok(())
    }

    /// Returns the command-line arguments that give this workload.
    pub fn to_arguments(self) -> Vec<OsString> {
        let Options { copies, compression, .. } = self.options();
        let sizes = [format!("--steps={}", self.steps()), format!("--copies={copies}")];
        let all = std::iter::once(<&str>::from(self).into())
            .chain(sizes)
            .chain(compression.to_arguments());
        all.map(OsString::from).collect()
    }
}

/// How long to measure, and what.
#[derive(Debug, Clone, Copy, PartialEq, clap::Args)]
pub struct Options {
    /// The number of timed steps, which follow 3 untimed ones
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    steps: Option<u32>,
    /// Use this many copies of the workload's tensors
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    copies: u32,
    #[command(flatten)]
    compression: CompressionFlags,
}

/// One worker's measurements.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    workload: Workload,
    workers: u32,
    servers: u32,
    transport: &'static str,
    tensors: usize,
    bytes: usize,
    steps: u32,
    median_ms: f64,
    min_ms: f64,
    max_ms: f64,
}

/// Runs the benchmark as one worker. Each step pushes random gradients, has the servers apply the
/// optimizer, and pulls the weights.
pub fn run(kv: &Worker, workload: Workload) -> Result<Report> {
    let Options { copies, compression, .. } = workload.options();
    let steps = workload.steps();
    let shapes = vec![workload.shapes(); copies as usize].concat();
    kv.set_compression(compression.read()?)?;
    let arrays = |fill: fn(&NDArray) -> Result<()>| -> Result<Vec<_>> {
        let filled = |shape: &Vec<_>| {
            NDArray::empty(shape, DType::F32).and_then(|array| fill(&array).map(|()| array))
        };
        shapes.iter().map(filled).collect()
    };
    Context::Cpu.seed(kv.rank().into())?;
    let gradients = arrays(|array| array.fill_normal(0.0, 1.0))?;
    let weights = arrays(|array| array.fill(1.0))?;
    let is_sparse = matches!(workload, Workload::Sparse(_));
    if is_sparse {
        fill_table(kv, &gradients[0])?;
    } else {
        kv.init(0..shapes.len(), &weights)?;
        kv.set_optimizer(Optimizer::adam(1e-3))?;
    }
    kv.barrier()?;

    let mut times = Vec::new();
    let mut rng = ChaCha8Rng::seed_from_u64(kv.rank().into());
    let rows_per_step = if is_sparse { ROWS_PER_STEP } else { 0 };
    for _ in 0..WARMUP_STEPS + steps as usize {
        let rows = rand::seq::index::sample(&mut rng, TABLE_ROWS, rows_per_step);
        let ids = Vec::from_iter(rows.into_iter().map(|row| row as u64));
        let start = Instant::now();
        if is_sparse {
            // The pull must see the previous step's push, so its time includes waiting for that
            // push.
            kv.pull_rows(0, &ids, &weights)?;
            kv.push_rows(0, &ids, &gradients)?;
        } else {
            kv.pushpull(0..shapes.len(), &gradients, &weights)?;
        }
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let times = &mut times[WARMUP_STEPS..];
    times.sort_by(f64::total_cmp);
    Ok(Report {
        workload,
        workers: kv.num_workers(),
        servers: kv.num_servers(),
        transport: kv.transport(),
        tensors: shapes.len(),
        bytes: weights.iter().map(|array| array.layout().bytes()).sum(),
        steps,
        median_ms: times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]),
        min_ms: times[0],
        max_ms: times[times.len() - 1],
    })
}

/// Creates the table and has worker 0 write every row, so that the timed steps create no rows.
fn fill_table(kv: &Worker, gradient: &NDArray) -> Result<()> {
    let options = InitOptions::new().mode(Mode::Async).optimizer(Optimizer::adagrad(0.01));
    kv.init_table(0, TableOptions::new(TABLE_DIM).init(RowInit::Normal, 1.0).with(options))?;
    if kv.rank() == 0 {
        let all_ids = Vec::from_iter(0..TABLE_ROWS as u64);
        for ids in all_ids.chunks(ROWS_PER_STEP) {
            kv.push_rows(0, ids, &gradient.slice(0..ids.len())?)?;
        }
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            workers,
            servers,
            transport,
            tensors,
            bytes,
            steps,
            median_ms,
            min_ms,
            max_ms,
            ..
        } = self;
        writeln!(
            f,
            "tensors: {tensors} ({bytes} bytes), workers: {workers}, servers: {servers}, transport: {transport}"
        )?;
        write!(f, "median step: {median_ms:.3} ms ({min_ms:.3} to {max_ms:.3} over {steps} steps)")
    }
}
