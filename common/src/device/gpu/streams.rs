//! The order of work on a device.
//!
//! The engine runs an operation's body once the bodies before it have returned, but on a GPU a
//! body only queues work. So each piece of memory remembers the last work that wrote it and the
//! last that used it, on each stream. New work makes its stream wait for just those events, and the
//! host waits only for what it is about to read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::driver::{Driver, Event, Outcome, Stream};

/// How far a stream may lag behind the host. It bounds the pool of events.
const MAX_PENDING: u64 = 64;

/// For each stream, the number of a submission to it. They count from 1, so 0 is none.
type Marks = [AtomicU64; Stream::ALL.len()];

/// The queued work on one piece of memory.
#[derive(Default)]
pub(super) struct Fences {
    written: Marks,
    used: Marks,
}

#[derive(Default)]
struct Timeline {
    /// Submissions up to this one are known to have run.
    finished: u64,
    /// The events behind the later ones.
    pending: VecDeque<Arc<Box<dyn Event>>>,
    spare: Vec<Box<dyn Event>>,
}

impl Timeline {
    fn latest(&self) -> u64 {
        self.finished + self.pending.len() as u64
    }

    /// `None` if that submission is known to have run.
    fn event(&self, mark: u64) -> Option<Arc<Box<dyn Event>>> {
        self.pending.get(mark.checked_sub(self.finished + 1)? as usize).cloned()
    }
}

/// The streams of one device, and their events.
pub(super) struct Streams {
    driver: &'static dyn Driver,
    timelines: [Mutex<Timeline>; Stream::ALL.len()],
    /// For each stream, how far it has been made to wait for the others.
    held: [Marks; Stream::ALL.len()],
}

impl Streams {
    /// Fills the pool of events now, while the device has room for them.
    pub(super) fn new(driver: &'static dyn Driver) -> Outcome<Self> {
        let streams = Self { driver, timelines: Default::default(), held: Default::default() };
        for timeline in &streams.timelines {
            timeline.lock().spare =
                (0..2 * MAX_PENDING).map(|_| driver.event()).collect::<Outcome<_>>()?;
        }
        Ok(streams)
    }

    /// Lets `enqueue` add work to `stream`, behind all that it depends on. Returns its mark.
    pub(super) fn submit(
        &self,
        stream: Stream,
        reads: &[&Fences],
        writes: &[&Fences],
        enqueue: impl FnOnce() -> Outcome,
    ) -> Outcome<u64> {
        let earlier =
            || reads.iter().map(|read| &read.written).chain(writes.iter().map(|write| &write.used));
        for other in Stream::ALL.into_iter().filter(|&other| other != stream) {
            let marks = earlier().map(|marks| marks[other as usize].load(Ordering::Acquire));
            self.hold(stream, other, marks.max().unwrap_or(0))?;
        }

        // After a failure, the work must be over before its caller lets go of the memory.
        let drain = |_: &_| drop(self.driver.drain(stream));
        let mark = enqueue().and_then(|()| self.record(stream)).inspect_err(drain)?;
        let used = reads.iter().chain(writes).map(|fences| &fences.used);
        for marks in used.chain(writes.iter().map(|write| &write.written)) {
            marks[stream as usize].fetch_max(mark, Ordering::AcqRel);
        }
        self.wait(stream, mark.saturating_sub(MAX_PENDING)).inspect_err(drain).map(|()| mark)
    }

    /// Waits until a submission has run, and takes back the events up to it.
    pub(super) fn wait(&self, stream: Stream, mark: u64) -> Outcome {
        let timeline = &self.timelines[stream as usize];
        let event = timeline.lock().event(mark);
        event.map_or(Ok(()), |event| event.wait())?;
        let mut timeline = timeline.lock();
        while timeline.finished < mark {
            timeline.finished += 1;
            // One that another thread still waits for cannot be recorded again.
            let unused = timeline.pending.pop_front().and_then(Arc::into_inner);
            timeline.spare.extend(unused);
        }
        Ok(())
    }

    pub(super) fn wait_for_writes(&self, fences: &Fences) -> Outcome {
        self.wait_for_each(&fences.written)
    }

    pub(super) fn wait_for_uses(&self, fences: &Fences) -> Outcome {
        self.wait_for_each(&fences.used)
    }

    pub(super) fn wait_for_all(&self) -> Outcome {
        self.wait_for_each(&self.timelines.each_ref().map(|each| each.lock().latest().into()))
    }

    fn wait_for_each(&self, marks: &Marks) -> Outcome {
        let wait = |stream| self.wait(stream, marks[stream as usize].load(Ordering::Acquire));
        Stream::ALL.into_iter().try_for_each(wait)
    }

    fn hold(&self, stream: Stream, other: Stream, mark: u64) -> Outcome {
        let held = &self.held[stream as usize][other as usize];
        if mark > held.load(Ordering::Acquire) {
            let event = self.timelines[other as usize].lock().event(mark);
            event.map_or(Ok(()), |event| event.hold(stream))?;
            held.fetch_max(mark, Ordering::AcqRel);
        }
        Ok(())
    }

    fn record(&self, stream: Stream) -> Outcome<u64> {
        // Recorded under the lock, so that events lie in the stream in the order of their marks.
        let mut timeline = self.timelines[stream as usize].lock();
        let mut event = timeline.spare.pop().map_or_else(|| self.driver.event(), Ok)?;
        event.record(stream)?;
        timeline.pending.push_back(Arc::new(event));
        Ok(timeline.latest())
    }
}
