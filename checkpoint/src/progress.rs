//! Shows how far a long read of a checkpoint has come: as a bar on a terminal, and otherwise in the
//! log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

/// A read that takes less time than this shows no bar.
const QUIET_TIME: Duration = Duration::from_secs(1);

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The progress of reading a checkpoint. The shards of a server share one.
#[derive(Debug)]
pub struct Progress {
    bar: ProgressBar,
    /// When to next reveal the bar or, without a terminal, write to the log.
    next_update: Mutex<Instant>,
}

impl Progress {
    /// Starts to track a read. `activity` is shown before the bar, as in "loading step-100".
    pub fn new(activity: String) -> Self {
        let style = ProgressStyle::with_template("{msg} {bar:30} {percent}%, {eta} left");
        let bar = ProgressBar::with_draw_target(Some(0), ProgressDrawTarget::hidden())
            .with_style(style.expect("the template is valid"))
            .with_message(activity)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, next_update: Mutex::new(Instant::now() + QUIET_TIME) }
    }

    pub(crate) fn add_to_total(&self, bytes: u64) {
        self.bar.inc_length(bytes);
    }

    pub(crate) fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        let bar = &self.bar;
        let mut next_update = self.next_update.lock();
        if Instant::now() < *next_update {
            return;
        }
        *next_update = Instant::now() + LOG_INTERVAL;
        bar.set_draw_target(ProgressDrawTarget::stderr());
        if bar.is_hidden() && bar.elapsed() >= LOG_INTERVAL {
            let percent = 100.0 * bar.position() as f64 / bar.length().unwrap_or(0).max(1) as f64;
            tracing::info!("{}: {percent:.0}%, {} left", bar.message(), HumanDuration(bar.eta()));
        }
    }
}
