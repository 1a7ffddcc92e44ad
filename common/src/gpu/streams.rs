//! The order of work on a device.
//!
//! The engine runs an operation's body once the bodies before it have returned, but on a GPU a body
//! only queues work. So each allocation remembers, for each stream, the last submission that wrote
//! it and the last that used it. New work makes its stream wait for just those submissions, and the
//! host waits only for what it is about to read.
//!
//! A *mark* is the number of a submission on its stream. Marks count from 1, so 0 means none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use strum::VariantArray;

use super::driver::{Driver, DriverResult, Event, Stream};

/// The number of submissions by which a stream may lag behind the host. This bounds the pool of
/// events.
const MAX_PENDING: u64 = 64;

/// One mark for each stream.
type Marks = [AtomicU64; Stream::VARIANTS.len()];

/// The last submissions that wrote an allocation, and the last that used it in any way.
#[derive(Default)]
pub(super) struct Fences {
    written: Marks,
    used: Marks,
}

/// The submissions to one stream.
#[derive(Default)]
struct Timeline {
    /// The mark up to which submissions are known to have run.
    finished: u64,
    /// The event after each later submission, in order.
    pending: VecDeque<Arc<Box<dyn Event>>>,
    /// Events that can be recorded again.
    spare: Vec<Box<dyn Event>>,
}

impl Timeline {
    fn latest(&self) -> u64 {
        self.finished + self.pending.len() as u64
    }

    /// Returns the event after submission `mark`, or `None` if that submission is known to have
    /// run.
    fn event(&self, mark: u64) -> Option<Arc<Box<dyn Event>>> {
        self.pending.get(mark.checked_sub(self.finished + 1)? as usize).cloned()
    }
}

/// The streams of one device, and their events.
pub(super) struct Streams {
    driver: &'static dyn Driver,
    timelines: [Mutex<Timeline>; Stream::VARIANTS.len()],
    /// For each stream, the marks on the other streams for which it has already been made to wait.
    awaited: [Marks; Stream::VARIANTS.len()],
}

impl Streams {
    /// Fills the pool of events now, while the device has room for them.
    pub(super) fn new(driver: &'static dyn Driver) -> DriverResult<Self> {
        let streams = Self { driver, timelines: Default::default(), awaited: Default::default() };
        for timeline in &streams.timelines {
            timeline.lock().spare =
                (0..2 * MAX_PENDING).map(|_| driver.event()).collect::<DriverResult<_>>()?;
        }
        Ok(streams)
    }

    /// Calls `enqueue` to add work to `stream`, behind all the work that it depends on. Returns the
    /// mark of the new work.
    pub(super) fn submit(
        &self,
        stream: Stream,
        reads: &[&Fences],
        writes: &[&Fences],
        enqueue: impl FnOnce() -> DriverResult,
    ) -> DriverResult<u64> {
        let earlier =
            || reads.iter().map(|read| &read.written).chain(writes.iter().map(|write| &write.used));
        for other in Stream::VARIANTS.iter().copied().filter(|&other| other != stream) {
            let marks = earlier().map(|marks| marks[other as usize].load(Ordering::Acquire));
            self.order_after(stream, other, marks.max().unwrap_or(0))?;
        }

        // After a failure, the queued work must be over before the caller releases its memory.
        let drain = |_: &_| drop(self.driver.drain(stream));
        let mark = enqueue().and_then(|()| self.record(stream)).inspect_err(drain)?;
        let used = reads.iter().chain(writes).map(|fences| &fences.used);
        for marks in used.chain(writes.iter().map(|write| &write.written)) {
            marks[stream as usize].fetch_max(mark, Ordering::AcqRel);
        }
        self.wait(stream, mark.saturating_sub(MAX_PENDING)).inspect_err(drain)?;
        Ok(mark)
    }

    /// Waits until submission `mark` has run, and recycles the events up to it.
    pub(super) fn wait(&self, stream: Stream, mark: u64) -> DriverResult {
        let timeline = &self.timelines[stream as usize];
        let event = timeline.lock().event(mark);
        if let Some(event) = event {
            event.wait()?;
        }
        let mut timeline = timeline.lock();
        while timeline.finished < mark {
            timeline.finished += 1;
            // An event that another thread is still waiting for cannot be recorded again.
            let unused = timeline.pending.pop_front().and_then(Arc::into_inner);
            timeline.spare.extend(unused);
        }
        Ok(())
    }

    pub(super) fn wait_for_writes(&self, fences: &Fences) -> DriverResult {
        self.wait_for_each(&fences.written)
    }

    pub(super) fn wait_for_uses(&self, fences: &Fences) -> DriverResult {
        self.wait_for_each(&fences.used)
    }

    pub(super) fn wait_for_all(&self) -> DriverResult {
        self.wait_for_each(&self.timelines.each_ref().map(|each| each.lock().latest().into()))
    }

    fn wait_for_each(&self, marks: &Marks) -> DriverResult {
        for &stream in Stream::VARIANTS {
            self.wait(stream, marks[stream as usize].load(Ordering::Acquire))?;
        }
        Ok(())
    }

    /// Makes later work on `stream` wait for submission `mark` on `other`, unless it already does.
    fn order_after(&self, stream: Stream, other: Stream, mark: u64) -> DriverResult {
        let awaited = &self.awaited[stream as usize][other as usize];
        if mark > awaited.load(Ordering::Acquire) {
            let event = self.timelines[other as usize].lock().event(mark);
            if let Some(event) = event {
                event.block_stream(stream)?;
            }
            awaited.fetch_max(mark, Ordering::AcqRel);
        }
        Ok(())
    }

    /// Records an event after the work that is now queued on `stream`, and returns its mark.
    fn record(&self, stream: Stream) -> DriverResult<u64> {
        // The event is recorded under the lock, so that events lie in the stream in the order of
        // their marks.
        let mut timeline = self.timelines[stream as usize].lock();
        let mut event = timeline.spare.pop().map_or_else(|| self.driver.event(), Ok)?;
        event.record(stream)?;
        timeline.pending.push_back(Arc::new(event));
        Ok(timeline.latest())
    }
}
