//! Tests that the threaded engine gives the same results as the naive one, on random programs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::*;

const VARS: usize = 5;

const PROPERTIES: [Property; 8] = [
    Property::Normal,
    Property::CopyFromDevice,
    Property::CopyToDevice,
    Property::CpuPrioritized,
    Property::DevicePrioritized,
    Property::Async,
    Property::DeleteVar,
    Property::NoSkip,
];

#[derive(Debug, Clone)]
enum Statement {
    Push {
        reads: Vec<usize>,
        writes: Vec<usize>,
        priority: i32,
        property: Property,
        style: Style,
        fails: bool,
    },
    /// There is no statement that waits for one variable. Such a wait clears the variable's error,
    /// and which operations had seen the error by then would depend on timing.
    WaitAll,
    Bulk(usize),
}

#[derive(Debug, Clone, Copy)]
enum Style {
    Sync,
    Small,
    OnAnotherThread,
    Operator,
}

fn statement() -> impl Strategy<Value = Statement> {
    let vars = || prop::collection::vec(0..VARS, 0..4);
    let property = prop_oneof![Just(Property::Normal), prop::sample::select(&PROPERTIES[..])];
    let styles =
        &[Style::Sync, Style::Sync, Style::Small, Style::OnAnotherThread, Style::Operator][..];
    let push =
        (vars(), vars(), -1..2, property, prop::sample::select(styles), prop::bool::weighted(0.04));
    prop_oneof![
        30 => push.prop_map(|(reads, writes, priority, property, style, fails)| {
            Statement::Push { reads, writes, priority, property, style, fails }
        }),
        1 => Just(Statement::WaitAll),
        1 => (0..4_usize).prop_map(Statement::Bulk),
    ]
}

/// The error of a wait, and each variable's value and version after it.
type Observation = (Option<String>, [(u64, u64); VARS]);

fn run(engine: &Engine, program: &[Statement]) -> Vec<Observation> {
    let vars = [(); VARS].map(|()| Var::new());
    let cells = Arc::new([(); VARS].map(|()| AtomicU64::new(0)));
    let mut observed = Vec::new();
    for (number, statement) in
        (1_u64..).zip(program.iter().cloned().chain([Statement::Bulk(0), Statement::WaitAll]))
    {
        match statement {
            Statement::Bulk(size) => drop(engine.set_bulk_size(size)),
            Statement::WaitAll => {
                let error = engine.wait_all().err().map(|error| error.to_string());
                observed.push((
                    error,
                    std::array::from_fn(|i| (cells[i].load(Relaxed), vars[i].version())),
                ));
            }
            Statement::Push { reads, writes, priority, property, style, fails } => {
                let op = Op::new("random")
                    .reads(reads.iter().map(|&i| &vars[i]))
                    .writes(writes.iter().map(|&i| &vars[i]));
                let op = op.priority(priority).property(property);
                let cells = cells.clone();
                // The result depends on the order of every two operations that conflict.
                let body = move || {
                    let mix = |hash: u64, &i: &usize| {
                        (hash ^ cells[i].load(Relaxed)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    };
                    let hash = reads.iter().chain(&writes).fold(number, mix);
                    std::thread::yield_now();
                    for &i in &writes {
                        cells[i].store(hash, Relaxed);
                    }
                    if fails { Err(Error::Invalid(format!("statement {number}"))) } else { Ok(()) }
                };
                match style {
                    Style::Sync => engine.push(op, body),
                    Style::Small => engine.push(op.touches(0), body),
                    Style::OnAnotherThread => engine.push_async(op, |ticket| {
                        std::thread::spawn(move || ticket.start().finish(body()));
                    }),
                    Style::Operator => {
                        let operator =
                            Operator::new(op, move |ticket| ticket.start().finish(body()));
                        for _ in 0..2 {
                            engine.push_operator(&operator, priority);
                        }
                    }
                }
            }
        }
    }
    observed
}

proptest! {
    #![proptest_config(crate::seeded_proptest())]

    #[test]
    fn the_threaded_engine_agrees_with_the_naive_one(program in prop::collection::vec(statement(), 0..80)) {
        let (sender, threaded) = std::sync::mpsc::channel();
        let copy = program.clone();
        std::thread::spawn(move || sender.send(run(&Engine::threaded(3), &copy)));
        let threaded = threaded.recv_timeout(std::time::Duration::from_secs(60));
        prop_assert_eq!(threaded, Ok(run(&Engine::naive(), &program)));
    }
}
