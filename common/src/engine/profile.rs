//! Records when operations ran, for Perfetto or `chrome://tracing`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::json;

/// The maximum number of spans that are kept. Later spans are only counted, so that a forgotten
/// profiler cannot fill the memory.
const MAX_SPANS: usize = 1 << 20;

/// The start of one run of an operation.
#[derive(Debug)]
pub(super) struct Span {
    name: &'static str,
    thread: u64,
    start: Instant,
}

#[derive(Default)]
pub(super) struct Profiler {
    recording: AtomicBool,
    profile: Mutex<Profile>,
}

impl Profiler {
    pub(super) fn set_recording(&self, recording: bool) {
        self.recording.store(recording, Ordering::Relaxed);
    }

    pub(super) fn begin(&self, name: &'static str) -> Option<Span> {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        let recording = self.recording.load(Ordering::Relaxed);
        recording.then(|| Span { name, thread: THREAD.with(|id| *id), start: Instant::now() })
    }

    pub(super) fn end(&self, span: Span) {
        let duration = span.start.elapsed();
        let mut profile = self.profile.lock();
        if profile.spans.len() < MAX_SPANS {
            profile.spans.push((span, duration));
        } else {
            profile.omitted += 1;
        }
    }

    pub(super) fn take(&self) -> Profile {
        std::mem::take(&mut self.profile.lock())
    }
}

/// The operations that an engine ran while it was profiling. Only the first million or so are kept.
#[derive(Debug, Default)]
pub struct Profile {
    spans: Vec<(Span, Duration)>,
    omitted: u64,
}

impl Profile {
    /// The profile in Chrome's trace event format, which is JSON.
    pub fn to_chrome_trace(&self) -> String {
        let origin = self.spans.iter().map(|(span, _)| span.start).min();
        let event = |(span, duration): &(Span, Duration)| {
            let start = span.start - origin.unwrap_or(span.start);
            json!({
                "name": span.name,
                "ph": "X",
                "pid": std::process::id(),
                "tid": span.thread,
                "ts": start.as_secs_f64() * 1e6,
                "dur": duration.as_secs_f64() * 1e6,
            })
        };
        let events: Vec<_> = self.spans.iter().map(event).collect();
        json!({ "traceEvents": events, "otherData": { "omitted": self.omitted } }).to_string()
    }
}
