//! The checks of copies, and of the order of work across streams.
//!
//! A check of order first gives the compute stream a backlog. If work on another stream failed to
//! wait for the compute stream, it would overtake the backlog, and read or leave the wrong numbers.

use super::inputs::Inputs;
use super::{Check, Results};
use crate::Result;
use crate::device::{Context, Device, Formula, Map, Sum};
use crate::dtype::DType;
use crate::storage::{Block, Span, copy};

const DTYPE: DType = DType::I32;
const LENGTH: usize = 1 << 16;

pub(super) fn checks() -> Vec<Check> {
    vec![
        Check::new("copies", copies),
        Check::new("a kernel after an upload", kernel_after_upload),
        Check::new("a download after a kernel", download_after_kernel),
        Check::new("an upload over what a kernel reads", upload_over_input),
        Check::new("an upload to memory that a kernel has just left", upload_to_recycled),
        Check::new("all streams from four threads", threads),
    ]
}

fn add(device: &dyn Device, target: &mut Block, other: Option<&Block>) -> Result<()> {
    let target = target.span_mut();
    let other = other.map(Block::span);
    device.map(Map { formula: Formula::Add, dtype: DTYPE, target, other, scalar: 1.0 })
}

/// Queues slow work on the compute stream. The caller must keep the returned block until the check
/// is over, because freeing it could wait for the backlog.
fn backlog(device: &dyn Device) -> Result<Block> {
    let mut block = device.storage().zeroed(16 << 20)?;
    for _ in 0..4 {
        add(device, &mut block, None)?;
    }
    Ok(block)
}

fn copies(device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, DTYPE);
    for host in [Context::Cpu, Context::Pinned] {
        for range in [0..0, 0..1, 3..70, 64..4 * LENGTH - 1] {
            let source = host.storage()?.copy_of(&inputs.arbitrary(LENGTH)[..])?;
            let mut first = inputs.arbitrary_block(LENGTH)?;
            let mut second = device.storage().zeroed(4 * LENGTH)?;
            copy(source.span().slice(0..range.len()), first.span_mut().slice(range.clone()))?;
            copy(first.span().slice(range.clone()), second.span_mut().slice(1..range.len() + 1))?;
            results.keep(DTYPE, &host.storage()?.copy_of(&first)?)?;
            results.keep(DTYPE, &host.storage()?.copy_of(&second)?)?;
        }
    }
    Ok(())
}

/// A sum queues its kernel while its terms are still on their way.
fn kernel_after_upload(device: &dyn Device, results: &mut Results) -> Result<()> {
    let term = Inputs::new(device, DTYPE).arbitrary(4 * LENGTH);
    let mut total = device.storage().alloc(term.len())?;
    let _upload = device.sum(&mut [Sum::of(DTYPE, [Span::Host(&term); 4], &mut total)])?;
    results.keep(DTYPE, &total)
}

fn download_after_kernel(device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut block = Inputs::new(device, DTYPE).arbitrary_block(LENGTH)?;
    let _busy = backlog(device)?;
    add(device, &mut block, None)?;
    results.keep(DTYPE, &block)
}

fn upload_over_input(device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, DTYPE);
    let mut input = inputs.arbitrary_block(LENGTH)?;
    let mut output = inputs.arbitrary_block(LENGTH)?;
    let next = Context::Pinned.storage()?.copy_of(&inputs.arbitrary(LENGTH)[..])?;
    let _busy = backlog(device)?;
    add(device, &mut output, Some(&input))?;
    input.copy_from(&next)?;
    results.keep(DTYPE, &output)?;
    results.keep(DTYPE, &input)
}

fn upload_to_recycled(device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, DTYPE);
    let mut dropped = inputs.arbitrary_block(LENGTH)?;
    let next = Context::Pinned.storage()?.copy_of(&inputs.arbitrary(LENGTH)[..])?;
    let _busy = backlog(device)?;
    add(device, &mut dropped, None)?;
    drop(dropped);
    let recycled = device.storage().copy_of(&next)?;
    // Let the kernel finish, in case the upload did not wait for it.
    backlog(device)?.span().wait()?;
    results.keep(DTYPE, &recycled)
}

/// Submits work from four threads, enough to use every event several times over.
fn threads(device: &dyn Device, results: &mut Results) -> Result<()> {
    let work = |length: usize| {
        let mut inputs = Inputs::new(device, DTYPE);
        let mut results = Results::default();
        let mut total = device.storage().zeroed(length * DTYPE.size())?;
        for step in 1..=100 {
            add(device, &mut total, Some(&inputs.arbitrary_block(length)?))?;
            total = device.storage().copy_of(&total)?;
            if step % 10 == 0 {
                results.keep(DTYPE, &total)?;
            }
        }
        Ok(results.0)
    };
    std::thread::scope(|scope| {
        let threads = [1000, 1001, 1002, 1003].map(|length| scope.spawn(move || work(length)));
        for thread in threads {
            let kept: Result<_> =
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            results.0.extend(kept?);
        }
        Ok(())
    })
}
