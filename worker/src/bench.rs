//! The benchmark: the time of a training step that does nothing but synchronise.

use std::ffi::OsString;
use std::fmt;
use std::time::Instant;

use gradmill_common::Result;
use gradmill_common::device::Context;
use gradmill_common::dtype::DType;
use gradmill_common::ndarray::NDArray;
use gradmill_common::optim::Optimizer;
use serde::{Deserialize, Serialize};

use crate::Worker;

const WARMUP_STEPS: usize = 3;

/// The tensors of one step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::Subcommand, Serialize)]
#[serde(into = "&str")]
pub enum Workload {
    /// The 161 parameters of ResNet-50 (102 MB), for 10 steps
    Resnet50(Options),
    /// 1,000 tensors of 4 KiB, for 20 steps
    Many(Options),
    /// One tensor of 1 KiB, for 1,000 steps
    Tiny(Options),
}

impl From<Workload> for &str {
    fn from(workload: Workload) -> Self {
        match workload {
            Workload::Resnet50(_) => "resnet50",
            Workload::Many(_) => "many",
            Workload::Tiny(_) => "tiny",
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
                let listing =
                    serde_json::from_str::<Vec<Parameter>>(include_str!("../data/resnet50.json"));
                listing
                    .expect("the built-in listing is valid")
                    .into_iter()
                    .map(|each| each.shape)
                    .collect()
            }
            Self::Many(_) => vec![vec![1024]; 1000],
            Self::Tiny(_) => vec![vec![256]],
        }
    }

    fn steps(self) -> u32 {
        match self {
            Self::Resnet50(options) => options.steps.unwrap_or(10),
            Self::Many(options) => options.steps.unwrap_or(20),
            Self::Tiny(options) => options.steps.unwrap_or(1000),
        }
    }

    /// The command-line arguments that give this workload.
    pub fn to_arguments(self) -> Vec<OsString> {
        vec![<&str>::from(self).into(), format!("--steps={}", self.steps()).into()]
    }
}

/// How long to measure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::Args)]
pub struct Options {
    /// The number of timed steps, which follow 3 untimed ones
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    pub steps: Option<u32>,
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

/// Pushes random gradients, has Adam applied, and gets the weights back, step after step.
pub fn run(kv: &Worker, workload: Workload) -> Result<Report> {
    let (shapes, steps) = (workload.shapes(), workload.steps());
    let arrays = |fill: fn(&NDArray) -> Result<()>| -> Result<Vec<_>> {
        let filled = |shape: &Vec<_>| {
            NDArray::empty(shape, DType::F32).and_then(|array| fill(&array).map(|()| array))
        };
        shapes.iter().map(filled).collect()
    };
    Context::Cpu.seed(kv.rank().into())?;
    let gradients = arrays(|array| array.fill_normal(0.0, 1.0))?;
    let weights = arrays(|array| array.fill(1.0))?;
    kv.init(0..shapes.len(), &weights)?;
    kv.set_optimizer(Optimizer::adam(1e-3))?;
    kv.barrier()?;

    let mut times = Vec::new();
    for _ in 0..WARMUP_STEPS + steps as usize {
        let start = Instant::now();
        kv.pushpull(0..shapes.len(), &gradients, &weights)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let times = &mut times[WARMUP_STEPS..];
    times.sort_by(f64::total_cmp);
    Ok(Report {
        workload,
        workers: kv.num_workers(),
        servers: kv.num_servers(),
        transport: "grpc",
        tensors: shapes.len(),
        bytes: weights.iter().map(|array| array.layout().bytes()).sum(),
        steps,
        median_ms: times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]),
        min_ms: times[0],
        max_ms: times[times.len() - 1],
    })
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
