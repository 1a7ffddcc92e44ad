//! `gradmill._native`. The Python package wraps it, and `_native.pyi` states its types.

mod arguments;
mod arrays;
mod calls;
mod checkpoints;
mod checksums;
mod collective;
mod exit;
mod handle;
mod hooks;
mod key_lists;
mod letters;
mod lookups;
mod loops;
mod numpy;
mod optimizer;
mod options;
mod readers;
mod series;
mod store;
mod tables;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use gradmill::cli::{Program, main_as};
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        calls::{Calling, while_waiting},
        checkpoints::{Saving, load},
        checksums::{checksums, sample},
        collective::collective,
        exit::abort_open_stores,
        handle::Handle,
        hooks::{is_server_role, job_mode, run_server},
        letters::{ask_donors, post_letter, wanted_letters},
        lookups::{Gradient, Lookup, Rows, Sums, look_up, push_gradients},
        optimizer::Optimizer,
        readers::{connect, connect_to_next_job, has_lost_job, open_checkpoint, snapshot, step_of},
        series::Series,
        store::Store,
        tables::{count_rounds, count_rows, delete_rows, scan_rows, set_rate_factor},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const SMALL_KEY_BYTES: usize = gradmill_common::key::SMALL_KEY_BYTES;

    /// Runs the `gradmill` command. `program` is the command line with which it can start further
    /// copies of itself.
    #[pyfunction]
    fn main(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| main_as(&Program(program), arguments))
    }
}
