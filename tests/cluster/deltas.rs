//! Tests deltas, which are checkpoints that hold only changes, and reading checkpoints without a
//! job.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use gradmill::{
    Config, DType, Error, InitOptions, KVStore, NodeId, Optimizer, Reader, RowBatch, RowInit,
    TableOptions,
};
use tempfile::tempdir;

use crate::checkpoints::{files_in, fixtures, job_in, names_in};
use crate::support::*;

const TABLES: [&str; 2] = ["capped", "aged"];
const DIM: usize = 4;

/// The bits of each row, by key and id. A dense key counts as one row.
type State = BTreeMap<(&'static str, u64), Vec<u32>>;

/// The fixture was saved with these keys and with `train`, so they must stay as they are.
pub fn create(kv: &KVStore, frozen_length: usize) {
    kv.set_optimizer(Optimizer::adam(0.1)).unwrap();
    kv.init(["w", "frozen"], &[filled(3, 1.0), filled(frozen_length, 2.0)]).unwrap();
    let options = || TableOptions::new(DIM).init(RowInit::Normal, 1.0);
    kv.init_table("capped", options().max_rows(256).admit_after(2).max_candidates(1024)).unwrap();
    let rule = InitOptions::new().optimizer(Optimizer::row_wise_adagrad(0.1));
    kv.init_table("aged", options().storage(DType::Bf16).expire_after(7).with(rule)).unwrap();
}

/// Each round writes rows, admits some, evicts some and deletes one.
pub fn train(kv: &KVStore, rounds: Range<u64>) {
    for round in rounds {
        let ids = Vec::from_iter((0..120).map(|at| (at * (round % 3 + 1) + 9 * round) % 700));
        let rows = Vec::from_iter((0..120 * DIM as u64).map(|at| ((at + round) % 7) as f32 - 3.0));
        for table in TABLES {
            kv.push_rows(table, &ids, &array(&rows).reshape(&[120, DIM]).unwrap()).unwrap();
            kv.delete_rows(table, &ids[5..6]).unwrap();
        }
        kv.push("w", &array(&rows[..3])).unwrap();
    }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Reads the [`State`] of a store or a reader. It is a macro because the two share no trait for
/// these methods.
macro_rules! state_of {
    ($source:expr) => {{
        let dense =
            ["w", "frozen"].map(|key| ((key, 0), bits(&values(&$source.get(key).unwrap()))));
        let mut state = State::from(dense);
        for table in TABLES {
            for RowBatch { ids, rows, .. } in $source.scan_rows(table).map(Result::unwrap) {
                let rows = values(&rows);
                state.extend(
                    ids.iter().zip(rows.chunks(DIM)).map(|(&id, row)| ((table, id), bits(row))),
                );
            }
        }
        state
    }};
}

/// Returns the state in a checkpoint, and the state after ten more rounds. The latter reveals what
/// a scan cannot see, such as optimizer state.
fn resume(folder: &Path, servers: u32, name: &str, frozen_length: usize, round: u64) -> [State; 2] {
    let name = name.to_owned();
    let resumed = job_in(folder, 1, servers).start().run(move |kv| {
        create(kv, frozen_length);
        kv.load(&name).unwrap();
        let loaded = state_of!(kv);
        train(kv, round..round + 10);
        [loaded, state_of!(kv)]
    });
    resumed.into_iter().next().unwrap()
}

fn open(folder: &Path, name: &str) -> gradmill::Result<Reader> {
    let config = Config::default().with("GRADMILL_CHECKPOINT_DIR", folder.display());
    Reader::open_checkpoint_with(name, &config)
}

/// The name of each checkpoint that is a delta.
fn deltas_in(job: &Job) -> Vec<String> {
    let listed = gradmill(&["checkpoint", "list", "--json"], &job.config).json();
    let deltas = listed["checkpoints"].as_array().unwrap().iter();
    let deltas = deltas.filter(|entry| !entry["delta_of"].is_null());
    deltas.map(|entry| entry["name"].as_str().unwrap().into()).collect()
}

fn bytes_in(folder: &Path) -> u64 {
    files_in(folder).iter().map(|file| file.metadata().unwrap().len()).sum()
}

#[test]
fn a_base_and_100_deltas_with_evictions_equal_a_full_checkpoint_on_other_servers() {
    // A large base lets the chain grow long.
    const FROZEN: usize = 2 << 20;
    let folder = tempdir().unwrap();
    let mut job = job_in(&folder, 1, 2).start();
    let straight = job.run(|kv| {
        create(kv, FROZEN);
        for round in 0..=100 {
            train(kv, round..round + 1);
            kv.save_delta_async(&format!("step-{round}"), b"").unwrap();
        }
        kv.save("full", b"").unwrap();
        let saved = state_of!(kv);
        assert!(kv.count_rows("capped").unwrap() <= 256 && saved.len() > 400);
        train(kv, 101..111);
        [saved, state_of!(kv)]
    });
    assert_eq!(deltas_in(&job).len(), 100);
    assert!(resume(folder.path(), 3, "step-100", FROZEN, 101) == straight[0]);
    assert!(resume(folder.path(), 1, "full", FROZEN, 101) == straight[0]);
    let reader = open(folder.path(), "step-100").unwrap();
    assert!(state_of!(reader) == straight[0][0]);
    assert_eq!(reader.snapshot().unwrap().step(), 101);
}

#[test]
fn the_chain_of_format_3_still_loads() {
    let straight = Job::new(1, 1).start().run(|kv| {
        create(kv, 5);
        train(kv, 0..12);
        let saved = state_of!(kv);
        train(kv, 12..22);
        [saved, state_of!(kv)]
    });
    assert!(resume(&fixtures(), 3, "format-3-delta", 5, 12) == straight[0]);
}

#[test]
fn a_delta_of_one_row_in_a_hundred_is_under_two_hundredths_of_its_base() {
    const ROWS: u64 = 100_000;
    let folder = tempdir().unwrap();
    job_in(&folder, 1, 2).start().run(|kv| {
        kv.set_optimizer(Optimizer::adagrad(0.1)).unwrap();
        kv.init_table("t", TableOptions::new(32)).unwrap();
        for (name, stride) in [("base", 1), ("delta", 100)] {
            let ids = Vec::from_iter((0..ROWS).step_by(stride));
            let rows = filled(32 * ids.len(), 1.0).reshape(&[ids.len(), 32]).unwrap();
            kv.push_rows("t", &ids, &rows).and_then(|()| kv.save_delta(name, b"")).unwrap();
        }
    });
    let [base, delta] = ["base", "delta"].map(|name| bytes_in(&folder.path().join(name)));
    assert!(delta < base / 50, "{delta} of {base} bytes");
}

#[test]
fn a_missing_or_damaged_link_is_refused_by_name_and_those_before_it_load() {
    let folder = tempdir().unwrap();
    let root = folder.path().to_owned();
    job_in(&folder, 1, 2).start().run(move |kv| {
        create(kv, 100_000);
        let mut states = Vec::new();
        for (round, name) in (0..).zip(["base", "second", "third"]) {
            train(kv, round..round + 1);
            kv.save_delta(name, b"").unwrap();
            states.push(state_of!(kv));
        }
        let is_needed =
            |file: &PathBuf| file.extension().is_some() && !file.ends_with("second/manifest.json");
        for file in files_in(&root.join("second")).into_iter().filter(is_needed) {
            let (whole, name) = (std::fs::read(&file).unwrap(), file.to_str().unwrap());
            let mut damaged = whole.clone();
            damaged[whole.len() - 1] ^= 1;
            std::fs::write(&file, damaged).unwrap();
            assert_refused(kv.load("third"), &[name, "damaged"]);
            assert_refused(open(&root, "latest"), &[name, "damaged"]);
            std::fs::write(&file, whole).unwrap();
        }
        std::fs::remove_dir_all(root.join("second")).unwrap();
        assert_refused(kv.load("third"), &["second", "missing"]);
        assert!(state_of!(kv) == states[2]);
        kv.load("base").unwrap();
        assert!(state_of!(kv) == states[0]);
    });
}

#[test]
fn pruning_and_names_that_are_used_again_break_no_chain_and_chains_end() {
    for names in [1, 300] {
        let folder = tempdir().unwrap();
        let root = folder.path().to_owned();
        let mut job = job_in(&folder, 1, 1).with("GRADMILL_CHECKPOINT_KEEP", 2).start();
        job.run(move |kv| {
            create(kv, 20_000);
            let mut sizes = Vec::new();
            for round in 0..40 {
                train(kv, round..round + 1);
                kv.save_delta(&format!("step-{}", round % names), b"").unwrap();
                sizes.push(bytes_in(&root));
                // Opening a chain is slow, so it is done after each pruning and now and then.
                let has_shrunk = matches!(sizes[..], [.., before, now] if now < before);
                if has_shrunk || round % 13 == 0 {
                    assert!(state_of!(open(&root, "latest").unwrap()) == state_of!(kv));
                }
            }
            assert!(sizes.windows(2).any(|pair| pair[1] < pair[0] / 2), "{sizes:?}");
        });
        assert_eq!(names_in(&job).len(), names.min(2) as usize);
    }
}

#[test]
fn a_kill_at_any_point_of_a_save_leaves_the_earlier_ones_whole() {
    let folder = tempdir().unwrap();
    let job = job_in(&folder, 1, 2).with("GRADMILL_REPLICAS", 2);
    let mut job = job.start();
    let round_loop = RoundLoop::until(u64::MAX);
    let worker_loop = round_loop.clone();
    let worker = job.worker(0, move |kv| {
        create(&kv, 300_000);
        let mut saved = BTreeMap::new();
        for round in worker_loop.rounds() {
            train(&kv, round..round + 1);
            let name = format!("step-{round}");
            match kv.save_delta_async(&name, b"").and_then(|saving| saving.wait()) {
                Ok(()) => drop(saved.insert(name, state_of!(kv))),
                Err(error) => assert!(matches!(error, Error::Checkpoint(_)), "{error}"),
            }
        }
        kv.close().unwrap();
        saved
    });
    // Saves take most of the worker's time.
    for rank in [0, 1, 0, 1] {
        round_loop.await_rounds();
        job.restart(NodeId::server(rank));
        job.await_repair();
    }
    round_loop.finish();
    let saved = worker.join();
    assert!(deltas_in(&job).len() > 10);
    for (name, state) in saved.iter().step_by(saved.len().div_ceil(16)) {
        assert!(state_of!(open(folder.path(), name).unwrap()) == *state, "{name}");
    }
}
