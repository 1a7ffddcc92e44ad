//! Tests readers, which read a job's keys without being workers of the job.

use gradmill::{Error, InitOptions, Mode, Optimizer, Reader, TableOptions};
use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_reader_sees_only_committed_values_while_rounds_go_on() {
    const ROUNDS: usize = 200;
    let mut job = Job::new(2, 2).with("GRADMILL_TOKEN", "secret").start();
    let config = job.config.clone();
    let reader = Running::start(move || {
        let reader = Reader::connect_with(&config).unwrap();
        let watch = || {
            let (dense, rows) = (values(&reader.get("w")?), values(&reader.get_rows("t", &[5])?));
            // Each worker adds 1, so an odd value would be half a round.
            assert!(
                dense.iter().chain(&rows).all(|value| value % 2.0 == 0.0) && rows[0] == rows[1]
            );
            Ok(dense[0])
        };
        eventually("the keys", || (reader.keys().unwrap().len() == 2).then_some(()));
        let mut seen = vec![0.0];
        loop {
            match watch() {
                Ok(value) => seen.push(value),
                Err(Error::Finished) => return seen,
                Err(error) => panic!("{error}"),
            }
        }
    });
    let config = job.config.clone();
    job.run(move |kv| {
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        kv.init("w", &filled(300_000, 0.0)).unwrap();
        kv.init_table("t", TableOptions::new(2)).unwrap();
        let (gradient, out) = (filled(300_000, -1.0), filled(300_000, 0.0));
        for _ in 0..ROUNDS {
            kv.push_rows("t", &[5], &filled(2, -1.0)).unwrap();
            kv.pushpull("w", &gradient, &out).unwrap();
        }
        let late = Reader::connect_with(&config).unwrap();
        assert_eq!(values(&late.get_rows("w", &[299_999]).unwrap()), [2.0 * ROUNDS as f32]);
        assert_refused(
            Reader::connect_with(&config.clone().with("GRADMILL_TOKEN", "")),
            &["TOKEN"],
        );
    });
    let seen = reader.join();
    assert!(seen.is_sorted() && seen[seen.len() - 1] > 0.0);
}

#[test]
fn a_reader_waits_for_no_straggler_and_its_death_is_no_loss() {
    let mut job = Job::new(2, 1).with("PS_HEARTBEAT_TIMEOUT", 1).start();
    let config = job.config.clone();
    job.run(move |kv| {
        kv.init_with("w", &array(&[0.0]), InitOptions::new().mode(Mode::Stale(0))).unwrap();
        kv.init(0..600, &vec![array(&[1.0]); 600]).unwrap();
        if kv.rank() == 0 {
            kv.push("w", &array(&[4.0])).and_then(|()| kv.flush("w")).unwrap();
            let reader = Reader::connect_with(&config).unwrap();
            assert_eq!(
                (values(&reader.get("w").unwrap())[0], reader.keys().unwrap().len()),
                (4.0, 601)
            );
            for signal in [Signal::KILL, Signal::STOP] {
                let arguments = ["worker", "--read-only", "--listen=127.0.0.1:0", "--verbose=2"];
                let gateway = gradmill(&arguments, &config);
                gateway.await_log("HeartbeatReply");
                gateway.signal(signal);
            }
        }
        kv.barrier().unwrap();
    });
}

#[test]
fn a_reader_is_told_why_the_job_failed() {
    let job = Job::new(1, 1).start();
    let config = job.config.clone();
    let reader = job.worker(0, move |kv| {
        kv.init("w", &array(&[0.0])).unwrap();
        let reader = Reader::connect_with(&config).unwrap();
        reader.get("w").unwrap();
        kv.abort("out of ideas");
        reader
    });
    let reader = reader.join();
    assert_mentions(eventually("the failure", || reader.get("w").err()), &["out of ideas"]);
}
