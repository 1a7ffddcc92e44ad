//! `gradmill doctor`.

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
    let mut unfit = Vec::new();
    for context in contexts {
        if !examine(context, &mut out)? {
            unfit.push(context.to_string());
        }
    }
    match unfit.is_empty() {
        true => Ok(SUCCESS),
        false => Err(format!("do not train on {}", unfit.join(" or ")).into()),
    }
}

/// Reports on one device, and returns whether it passed.
fn examine(context: Context, out: &mut impl Write) -> io::Result<bool> {
    let device = match context.device() {
        Ok(device) => device,
        Err(error) => return writeln!(out, "{error}").map(|()| false),
    };
    writeln!(out, "{context}: {}", device.name())?;
    let (checks, mut passed) = (check::all(), 0);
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
