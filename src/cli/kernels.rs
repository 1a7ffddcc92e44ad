//! `gradmill bench kernels`, which times each kernel on one device.

use std::fmt;

use gradmill_common::device::bench::{self, Timing};
use serde::Serialize;

use super::{Outcome, SUCCESS, print};
use crate::Config;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The number of elements in each tensor: by default 100 million, or 10 million on the CPU. A
    /// run needs up to 48 bytes for each element
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    elements: Option<u64>,
}

#[derive(Serialize)]
struct Report {
    device: String,
    name: &'static str,
    elements: u64,
    /// The median time of Adam in f32.
    median_ms: Option<f64>,
    kernels: Vec<Timing>,
}

pub(super) fn run(options: &Options, config: &Config, json: bool) -> Outcome {
    let chosen = config.device()?.open(0, 0)?;
    if chosen.fallback_reason.is_some() {
        eprintln!("{chosen}");
    }
    let device = chosen.device;
    let default_elements = if device.context().is_host() { 10_000_000 } else { 100_000_000 };
    let elements = options.elements.unwrap_or(default_elements);
    let kernels = bench::run(device, elements as usize)?;
    let median_ms =
        kernels.iter().find(|timing| timing.kernel == "adam f32").map(|adam| adam.median_ms);
    let report = Report {
        device: device.context().to_string(),
        name: device.name(),
        elements,
        median_ms,
        kernels,
    };
    print(&report, json)?;
    Ok(SUCCESS)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ({}), {} elements", self.device, self.name, self.elements)?;
        write!(f, "{:<26} {:>9} {:>9} {:>8}", "kernel", "ms", "GB/s", "of copy")?;
        for Timing { kernel, median_ms, gb_per_second } in &self.kernels {
            let percent_of_copy = 100.0 * gb_per_second / self.kernels[0].gb_per_second;
            write!(
                f,
                "\n{kernel:<26} {median_ms:>9.3} {gb_per_second:>9.1} {percent_of_copy:>7.0}%"
            )?;
        }
        Ok(())
    }
}
