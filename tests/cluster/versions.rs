//! Tests that reads and snapshots are consistent while training goes on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gradmill::{Error, KVStore, NDArray, NodeId, Optimizer, Reader, Result, TableOptions};
use tempfile::tempdir;

use crate::checkpoints::job_in;
use crate::support::*;

/// There are enough keys to lie on every shard. The last has two slices.
const KEYS: [&str; 5] = ["a", "b", "c", "d", "large"];
const LENGTHS: [usize; 5] = [1, 2, 3, 4, 270_000];
const ROWS: u64 = 100;

fn set_up(kv: &KVStore) {
    kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
    kv.init(KEYS, &LENGTHS.map(|length| filled(length, 0.0))).unwrap();
    kv.init_table("table", TableOptions::new(1)).unwrap();
}

fn ids() -> Vec<u64> {
    Vec::from_iter(0..ROWS)
}

/// Adds one to every element and row.
fn push_all(kv: &KVStore) {
    let amount = -1.0 / kv.num_workers() as f32;
    kv.push(KEYS, &LENGTHS.map(|length| filled(length, amount))).unwrap();
    let rows = filled(ROWS as usize, amount).reshape(&[ROWS as usize, 1]).unwrap();
    kv.push_rows("table", &ids(), &rows).unwrap();
}

fn take_step(kv: &KVStore) {
    let mut steps = kv.steps(u64::MAX);
    let step = steps.next().unwrap().unwrap();
    push_all(kv);
    step.commit().unwrap();
}

/// Asserts that all elements are equal, and returns their value.
#[track_caller]
fn common(arrays: &[NDArray]) -> f32 {
    let all = Vec::from_iter(arrays.iter().flat_map(values));
    assert!(all.iter().all(|&value| value == all[0]), "a read is torn");
    all[0]
}

fn read_keys(reader: &Reader, count: usize) -> Result<f32> {
    let outs = Vec::from_iter(LENGTHS[..count].iter().map(|&length| filled(length, -1.0)));
    reader.pull(&KEYS[..count], &outs).map(|()| common(&outs))
}

fn read_rows(reader: &Reader) -> Result<f32> {
    reader.get_rows("table", &ids()).map(|rows| common(&[rows]))
}

/// Reads in one of four ways, and returns the step that it has seen.
fn read_somehow(reader: &Reader, turn: u64) -> Result<f32> {
    match turn % 16 {
        0 => read_keys(reader, KEYS.len()),
        1..4 => {
            let version = reader.snapshot()?;
            let seen = [read_keys(&version, 4)?, read_rows(&version)?];
            assert_eq!(seen, [version.step() as f32; 2], "a snapshot is torn");
            Ok(seen[0])
        }
        4..10 => read_keys(reader, 4),
        _ => read_rows(reader),
    }
}

#[test]
fn none_of_10_000_reads_is_torn_while_servers_are_killed_and_shards_move() {
    let job = Job::new(2, 2).with("GRADMILL_REPLICAS", 2).with("GRADMILL_MAX_SERVERS", 4);
    let mut job = job.start();
    let round_loop = RoundLoop::until(u64::MAX);
    let workers = [0, 1].map(|rank| {
        let round_loop = round_loop.clone();
        job.worker(rank, move |kv| {
            set_up(&kv);
            for _ in round_loop.rounds() {
                take_step(&kv);
            }
            kv.close().unwrap();
        })
    });
    round_loop.await_rounds();
    let reads = Arc::new(AtomicU64::new(0));
    let readers = [(); 4].map(|()| {
        let (reader, reads) = (Reader::connect_with(&job.config).unwrap(), reads.clone());
        Running::start(move || {
            let mut seen = Vec::new();
            for turn in 0.. {
                match read_somehow(&reader, turn) {
                    Ok(step) => seen.push(step),
                    // Only a snapshot that the script holds can be lost.
                    Err(Error::SnapshotGone { .. }) if (1..4).contains(&(turn % 16)) => continue,
                    Err(Error::Finished) => break,
                    Err(error) => panic!("{error}"),
                }
                reads.fetch_add(1, Ordering::Relaxed);
            }
            seen
        })
    });
    let await_reads = |count| {
        let goal = reads.load(Ordering::Relaxed) + count;
        let is_over =
            || reads.load(Ordering::Relaxed) > goal || readers.iter().any(Running::is_finished);
        eventually("more reads", || is_over().then_some(()));
    };

    for rank in [0, 1] {
        await_reads(2000);
        job.restart(NodeId::server(rank));
        job.await_repair();
    }
    await_reads(2000);
    job.add_server();
    await_reads(2000);
    gradmill(&["drain", "--server=0"], &job.config).success();
    await_reads(2000);
    round_loop.finish();
    for worker in workers {
        worker.join();
    }
    for seen in readers.map(Running::join) {
        assert!(seen.is_sorted() && seen[0] + 20.0 < seen[seen.len() - 1]);
    }
}

#[test]
fn without_steps_a_read_has_one_round_of_each_key() {
    let job = Job::new(2, 3).start();
    let round_loop = RoundLoop::until(u64::MAX);
    let workers = [0, 1].map(|rank| {
        let round_loop = round_loop.clone();
        job.worker(rank, move |kv| {
            set_up(&kv);
            for _ in round_loop.rounds() {
                push_all(&kv);
                kv.get("large").unwrap();
            }
            kv.close().unwrap();
        })
    });
    round_loop.await_rounds();
    let reader = Reader::connect_with(&job.config).unwrap();
    let read = |_| [common(&[reader.get("large").unwrap()]), read_rows(&reader).unwrap()];
    let seen = Vec::from_iter((0..200).map(read));
    round_loop.finish();
    for worker in workers {
        worker.join();
    }
    assert!(seen[0] < seen[199]);
}

#[test]
fn a_snapshot_keeps_its_keys_rows_count_and_scan_and_a_reader_can_wait_for_the_next() {
    let mut job = Job::new(1, 2).start();
    let config = job.config.clone();
    job.run(move |kv| {
        set_up(kv);
        take_step(kv);
        let reader = Reader::connect_with(&config).unwrap();
        let old = reader.snapshot().unwrap();
        let soon = Some(Duration::from_millis(50));
        assert!(matches!(reader.snapshot_after(1, soon), Err(Error::NoNewVersion { .. })));
        let next = std::thread::scope(|scope| {
            let waiting = scope.spawn(|| reader.snapshot_after(1, None).unwrap());
            take_step(kv);
            waiting.join().unwrap()
        });
        kv.delete_rows("table", &ids()[..10]).unwrap();
        kv.set_rows("table", &[500], &array(&[9.0]).reshape(&[1, 1]).unwrap()).unwrap();
        take_step(kv);

        for (version, step) in [(&old, 1), (&next, 2)] {
            let seen = [read_keys(version, KEYS.len()).unwrap(), read_rows(version).unwrap()];
            assert_eq!((version.step(), seen), (step, [step as f32; 2]));
            assert_eq!(version.count_rows("table").unwrap(), ROWS);
            assert_eq!(values(&version.get_rows("table", &[500]).unwrap()), [0.0]);
            let batches = version.scan_rows("table").map(Result::unwrap);
            let (scanned, rows): (Vec<_>, Vec<_>) =
                batches.map(|each| (each.ids, each.rows)).unzip();
            let mut scanned = scanned.concat();
            scanned.sort_unstable();
            assert_eq!((scanned, common(&rows)), (ids(), step as f32));
        }
        assert_eq!(reader.count_rows("table").unwrap(), ROWS + 1);
    });
}

#[test]
fn snapshots_that_nobody_closes_take_no_more_than_the_limit_and_stop_no_step() {
    const LENGTH: usize = 4 << 20;
    let mut job = Job::new(1, 1).with("GRADMILL_MEMORY_LIMIT", "100MB").start();
    let kv = job.worker(0, |kv| kv).join();
    kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
    kv.init("w", &filled(LENGTH, 0.0)).unwrap();
    let (reader, gradient) = (Reader::connect_with(&job.config).unwrap(), filled(LENGTH, -1.0));
    let train = |step: Result<gradmill::Step<'_>>| {
        let version = reader.snapshot().unwrap();
        kv.push("w", &gradient).and_then(|()| step?.commit()).unwrap();
        version
    };
    // Together, these snapshots would keep 640 MiB.
    let versions = Vec::from_iter(kv.steps(40).map(train));
    assert_refused(versions[0].get("w"), &["snapshot", "GRADMILL_MEMORY_LIMIT"]);
    assert_eq!(common(&[versions[39].get("w").unwrap()]), 39.0);
    assert!(job.nodes[1].peak_memory() < 300 << 20, "{}", job.nodes[1].peak_memory());
    kv.close().unwrap();
    job.expect_success();
}

#[test]
fn a_reader_outlives_a_restart_of_the_job_and_never_sees_its_initial_weights() {
    let folder = tempdir().unwrap();
    let mut job = job_in(&folder, 1, 1).start();
    let kv = job.worker(0, |kv| kv).join();
    set_up(&kv);
    for _ in 0..3 {
        take_step(&kv);
    }
    kv.save("a", b"").unwrap();
    let reader = Reader::connect_with(&job.config).unwrap().reconnecting();
    assert_eq!(read_rows(&reader).unwrap(), 3.0);
    kv.abort("a restart");
    for mut node in job.nodes.drain(..) {
        node.failure();
    }

    let reading = Running::start(move || read_keys(&reader, KEYS.len()).unwrap());
    let job = job.start();
    let kv = job.worker(0, |kv| kv).join();
    set_up(&kv);
    kv.load("latest").unwrap();
    assert_eq!(reading.join(), 3.0);
}
