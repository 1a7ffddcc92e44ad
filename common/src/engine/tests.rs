use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use super::*;

const DEADLINE: Duration = Duration::from_secs(60);

/// Records the names of operations as they run.
struct Log(Sender<&'static str>, Receiver<&'static str>);

impl Log {
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self(sender, receiver)
    }

    fn entry(&self, name: &'static str) -> impl FnOnce() -> Result<()> + use<> {
        let sender = self.0.clone();
        move || sender.send(name).map_err(|_| Error::Closed)
    }

    fn next(&self) -> &'static str {
        self.1.recv_timeout(DEADLINE).unwrap()
    }

    fn so_far(&self) -> Vec<&'static str> {
        self.1.try_iter().collect()
    }
}

fn op() -> Op {
    Op::new("test")
}

fn failure(text: &str) -> Result<()> {
    Err(Error::Invalid(text.into()))
}

fn message(result: Result<()>) -> String {
    result.unwrap_err().to_string()
}

/// Keeps the engine's ordinary thread busy until the sender is dropped.
fn occupy(engine: &Engine) -> Sender<()> {
    let (release, released) = mpsc::channel();
    let log = Log::new();
    let started = log.entry("started");
    engine.push(op(), move || started().map(|()| released.iter().for_each(drop)));
    log.next();
    release
}

#[test]
fn reads_overlap_but_never_pass_a_waiting_write() {
    let engine = Engine::threaded(2);
    let var = Var::new();
    let log = Log::new();
    let reader = engine.acquire(op().reads([&var])).unwrap();
    engine.push(op().reads([&var]), log.entry("early read"));
    assert_eq!(log.next(), "early read");
    engine.wait_for(&var).unwrap();

    engine.push(op().writes([&var]).touches(0), log.entry("write"));
    engine.push(op().reads([&var]).touches(0), log.entry("late read"));
    assert_eq!((log.so_far(), var.version()), (vec![], 0));
    reader.finish(Ok(()));
    assert_eq!([log.next(), log.next()], ["write", "late read"]);
    assert_eq!(var.version(), 1);
}

#[test]
fn ready_operations_run_by_priority_and_then_in_order() {
    let engine = Engine::threaded(1);
    let log = Log::new();
    let busy = occupy(&engine);
    for (name, priority) in [("low", -1), ("first", 0), ("second", 0), ("high", 9)] {
        engine.push(op().priority(priority), log.entry(name));
    }
    let var = Var::new();
    let user = engine.acquire(op().writes([&var])).unwrap();
    let deleted = log.entry("delete");
    engine.delete(var, || deleted().unwrap());
    user.finish(Ok(()));
    drop(busy);
    engine.wait_all().unwrap();
    assert_eq!(log.so_far(), ["delete", "high", "first", "second", "low"]);
}

#[test]
fn each_property_runs_where_it_should_while_ordinary_work_is_stuck() {
    let engine = Engine::threaded(1);
    let _busy = occupy(&engine);
    let thread_of = |op| {
        let (sender, receiver) = mpsc::channel();
        engine.push(op, move || sender.send(std::thread::current()).map_err(|_| Error::Closed));
        receiver.recv_timeout(DEADLINE).unwrap()
    };
    for (property, name) in [
        (Property::CopyFromDevice, "gm-copy"),
        (Property::CopyToDevice, "gm-copy"),
        (Property::CpuPrioritized, "gm-priority"),
        (Property::DevicePrioritized, "gm-priority"),
    ] {
        assert_eq!(thread_of(op().property(property)).name(), Some(name));
    }
    for eager in [op().property(Property::Async), op().touches(100)] {
        assert_eq!(thread_of(eager).id(), std::thread::current().id());
    }
}

#[test]
fn an_asynchronous_operation_holds_its_variables_until_it_is_finished() {
    let engine = Engine::threaded(1);
    let input = Var::new();
    let output = Var::new();
    let log = Log::new();
    let (sender, tickets) = mpsc::channel();
    engine.push_async(op().reads([&input]).writes([&output]), move |ticket| {
        sender.send(ticket).unwrap()
    });
    engine.push(op().reads([&output]), log.entry("read output"));
    engine.push(op().writes([&input]), log.entry("write input"));
    engine.push(op(), log.entry("unrelated"));
    assert_eq!(log.next(), "unrelated");

    tickets.recv_timeout(DEADLINE).unwrap().start().finish(Ok(()));
    engine.wait_all().unwrap();
    assert_eq!(log.so_far().len(), 2);
}

#[test]
fn an_error_travels_along_writes_and_is_raised_once() {
    for engine in [Engine::threaded(2), Engine::naive()] {
        let [a, b, c] = [(); 3].map(|()| Var::new());
        let log = Log::new();
        engine.push(op().writes([&a]), || failure("broken"));
        engine.push(op().reads([&a]).writes([&b]), log.entry("skipped"));
        engine.push(op().reads([&b]).writes([&c]).property(Property::NoSkip), log.entry("no skip"));
        assert_eq!(message(engine.wait_for(&c)), "broken");
        assert_eq!((log.so_far(), b.version()), (vec!["no skip"], 1));
        assert!(a.check().is_ok() && engine.wait_for(&b).is_ok() && engine.wait_all().is_ok());
    }
}

#[test]
fn wait_all_raises_the_oldest_error_even_of_an_operation_that_writes_nothing() {
    let engine = Engine::threaded(2);
    let var = Var::new();
    let oldest = engine.acquire(op()).unwrap();
    engine.push(op().writes([&var]).touches(0), || failure("newer"));
    oldest.finish(failure("oldest"));
    for _ in 0..100 {
        engine.push(op().touches(0), || failure("newest"));
    }
    assert!(engine.0.status.lock().faults.len() < 5);
    assert_eq!(message(engine.wait_all()), "oldest");
    assert!(var.check().is_ok());
}

#[test]
fn a_panic_or_a_forgotten_completion_is_an_error() {
    let engine = Engine::threaded(1);
    let var = Var::new();
    engine.push(op().writes([&var]), || panic!("oh {}", "no"));
    assert_eq!(message(engine.wait_for(&var)), "operation \"test\" panicked: oh no");
    engine.push_async(op().writes([&var]), |_ticket| panic!());
    assert_eq!(message(engine.wait_for(&var)), "operation \"test\" panicked");
    engine.push_async(op().writes([&var]), drop);
    assert_eq!(message(engine.wait_for(&var)), "operation \"test\" was never finished");
}

#[test]
fn deletion_waits_for_earlier_uses_even_failed_ones() {
    let engine = Engine::threaded(1);
    let var = Var::new();
    let log = Log::new();
    let user = engine.acquire(op().writes([&var, &var]).reads([&var])).unwrap();
    let deleted = log.entry("deleted");
    engine.delete(var.clone(), || deleted().unwrap());
    assert!(log.so_far().is_empty());
    user.finish(failure("broken"));
    assert_eq!((log.next(), message(engine.wait_all())), ("deleted", "broken".into()));
    engine.push(op().reads([&var]), log.entry("too late"));
    assert!(message(engine.wait_all()).contains("deleted variable"));
}

#[test]
fn an_operator_runs_each_time_that_it_is_pushed_even_after_it_is_dropped() {
    let engine = Engine::threaded(2);
    let var = Var::new();
    let gate = engine.acquire(op().reads([&var])).unwrap();
    let operator = Operator::new(op().writes([&var]), |ticket| ticket.start().finish(Ok(())));
    for priority in 0..3 {
        engine.push_operator(&operator, priority);
    }
    drop(operator);
    gate.finish(Ok(()));
    engine.wait_for(&var).unwrap();
    assert_eq!(var.version(), 3);
}

#[test]
fn a_bulk_is_one_operation_that_stops_at_its_first_failure() {
    let engine = Engine::threaded(1);
    let a = Var::new();
    let b = Var::new();
    let log = Log::new();
    assert_eq!(engine.set_bulk_size(3), 0);
    for name in ["1", "2", "3", "4"] {
        engine.push(op().writes([&a]), log.entry(name));
    }
    assert_eq!([log.next(), log.next(), log.next()], ["1", "2", "3"]);
    engine.push(op(), || failure("broken"));
    engine.push(op().writes([&b]), log.entry("abandoned"));
    assert_eq!(message(engine.wait_for(&b)), "broken");
    engine.wait_all().unwrap();
    assert_eq!((log.so_far(), a.version(), engine.set_bulk_size(0)), (vec!["4"], 2, 3));

    let last = log.entry("at the end of its thread");
    std::thread::spawn(move || {
        engine.set_bulk_size(9);
        engine.push(op(), last);
    });
    assert_eq!(log.next(), "at the end of its thread");
}

#[test]
fn a_stopped_engine_refuses_work_until_it_is_started_and_a_shut_down_one_for_good() {
    let engine = Engine::threaded(2);
    let var = Var::new();
    let log = Log::new();
    engine.push(op(), log.entry("before"));
    engine.stop();
    assert_eq!(log.so_far(), ["before"]);
    engine.push(op(), log.entry("while stopped"));
    assert!(message(engine.wait_all()).contains("stopped"));
    engine.start();
    engine.push(op(), log.entry("after"));
    assert_eq!(log.next(), "after");

    let gate = engine.acquire(op().writes([&var])).unwrap();
    engine.push(op().writes([&var]), log.entry("queued"));
    let deleted = log.entry("deleted");
    engine.delete(var, || deleted().unwrap());
    engine.shutdown();
    engine.start();
    gate.finish(Ok(()));
    assert!(engine.wait_all().is_err());
    assert_eq!(log.so_far(), ["deleted"]);
}

#[test]
fn the_profile_holds_what_ran_while_it_was_on() {
    let engine = Engine::naive();
    let run = |name| engine.push(Op::new(name), || Ok(()));
    run("before");
    engine.start_profiling();
    run("with \"quotes\"");
    engine.pause_profiling();
    run("after");
    let trace: serde_json::Value =
        serde_json::from_str(&engine.take_profile().to_chrome_trace()).unwrap();
    let [event] = &trace["traceEvents"].as_array().unwrap()[..] else { panic!("{trace}") };
    assert_eq!([&event["name"], &event["ph"]], ["with \"quotes\"", "X"]);
    assert!(event["ts"].is_f64() && event["dur"].is_f64());
}

#[test]
fn threads_that_push_over_the_same_variables_cannot_deadlock() {
    let engine = Engine::threaded(2);
    let vars = [Var::new(), Var::new()];
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for _ in 0..1000 {
                    engine.push(op().writes(&vars), || Ok(()));
                }
            });
        }
    });
    let log = Log::new();
    engine.push(op().reads(&vars), log.entry("done"));
    assert_eq!((log.next(), vars[0].version()), ("done", 3000));
}
