//! `gradmill doctor`, which checks each device's kernels against the plain CPU kernels.

use std::io::{self, Write};

use gradmill_common::device::{Backend, Choice, check};

use super::{Outcome, SUCCESS};
use crate::{Config, Context};

pub(super) fn run(config: &Config) -> Outcome {
    let mut out = io::stdout();
    let contexts = match config.device()? {
        Choice::Exactly(context) => vec![context],
        Choice::Any(backend) => backend.contexts()?,
        Choice::Auto => {
            let mut contexts = vec![Context::Cpu];
            for backend in [Backend::Cuda, Backend::OpenCl] {
                match backend.contexts() {
                    Ok(found) => contexts.extend(found),
                    Err(reason) => writeln!(out, "{reason}")?,
                }
            }
            contexts
        }
    };
    let mut failed = Vec::new();
    for context in contexts {
        if !check_device(context, &mut out)? {
            failed.push(context.to_string());
        }
    }
    if failed.is_empty() {
        Ok(SUCCESS)
    } else {
        Err(format!("do not train on {}", failed.join(" or ")).into())
    }
}

/// Reports on one device, and returns whether it passed.
fn check_device(context: Context, out: &mut impl Write) -> io::Result<bool> {
    let device = match context.device() {
        Ok(device) => device,
        Err(error) => return writeln!(out, "{error}").map(|()| false),
    };
    writeln!(out, "{context}: {}", device.name())?;
    let checks = check::all();
    let mut passed = 0;
    for check in &checks {
        match check.run(device) {
            Ok(()) => passed += 1,
            Err(crate::Error::Device { reason, .. }) => {
                writeln!(out, "  FAILED {}: {reason}", check.name)?
            }
            Err(error) => writeln!(out, "  FAILED {}: {error}", check.name)?,
        }
    }
    writeln!(
        out,
        "  {passed} of {} checks give the same bits as the plain CPU kernels",
        checks.len()
    )?;
    Ok(passed == checks.len())
}
