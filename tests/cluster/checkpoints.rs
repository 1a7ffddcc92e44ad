//! Tests `save` and `load`.

use std::path::{Path, PathBuf};

use gradmill::{
    Codec, Compression, Convention, DType, Error, InitOptions, KVStore, Key, Mode, NDArray,
    Optimizer, RowInit, Schedule, TableOptions,
};
use tempfile::tempdir;

use crate::support::*;

const DENSE: [(&str, DType); 4] =
    [("adam", DType::F32), ("half", DType::Bf16), ("double", DType::F64), ("count", DType::I32)];

/// The length of each dense key in the fixture.
pub const FIXTURE_LENGTH: usize = 3;

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

pub fn job_in(folder: impl AsRef<Path>, workers: u32, servers: u32) -> Job {
    Job::new(workers, servers).with("GRADMILL_CHECKPOINT_DIR", folder.as_ref().display())
}

/// Creates keys of every kind. The fixture was saved with these keys, so they must not change.
pub fn create(kv: &KVStore, length: usize) {
    kv.set_optimizer(Optimizer::adam(Schedule::from_fn(|round| 1.0 / (2 + round) as f64))).unwrap();
    for (key, dtype) in DENSE {
        kv.init(key, &filled(length, 1.0).cast(dtype).unwrap()).unwrap();
    }
    kv.set_optimizer_for("double", Optimizer::sgd(0.1).momentum(0.9).dampening(0.5)).unwrap();
    kv.init(7, &filled(0, 0.0)).unwrap();
    let rows = TableOptions::new(2).dtype(DType::F16).init(RowInit::Normal, 0.5).seed(3);
    kv.init_table("table", rows).unwrap();
}

pub fn push_rounds(kv: &KVStore, length: usize, rounds: std::ops::Range<u64>) {
    for round in rounds {
        let element = |at| ((at as u64 * 7 + round * 5 + u64::from(kv.rank())) % 11) as f32 - 5.0;
        let gradient =
            |length, dtype| array(&Vec::from_iter((0..length).map(element))).cast(dtype).unwrap();
        for (key, dtype) in DENSE {
            kv.push(key, &gradient(length, dtype)).unwrap();
        }
        let rows = gradient(6, DType::F16).reshape(&[3, 2]).unwrap();
        kv.push_rows("table", &[round % 4, round, u64::MAX], &rows).unwrap();
    }
}

/// Pushes these rounds, and returns all weights.
pub fn train(kv: &KVStore, length: usize, rounds: std::ops::Range<u64>) -> Vec<f64> {
    push_rounds(kv, length, rounds);
    let rows = kv.get_rows("table", &Vec::from_iter((0..30).chain([u64::MAX]))).unwrap();
    let arrays = DENSE.iter().map(|(key, _)| kv.get(*key).unwrap()).chain([rows]);
    arrays.flat_map(|array| array.cast(DType::F64).unwrap().to_vec::<f64>().unwrap()).collect()
}

pub fn resume_gives_the_same_bits(first: Job, second: Job, length: usize) {
    let straight = first.start().run(move |kv| {
        create(kv, length);
        let halfway = train(kv, length, 0..10);
        kv.save("step 10", &[kv.rank() as u8]).unwrap();
        (halfway, train(kv, length, 10..20))
    });
    let resumed = second.start().run(move |kv| {
        create(kv, length);
        train(kv, length, 25..27);
        assert_eq!(kv.load("latest").unwrap(), [kv.rank() as u8]);
        (train(kv, length, 0..0), train(kv, length, 10..20))
    });
    assert!(resumed == straight);
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

pub fn names_in(job: &Job) -> Vec<String> {
    let listed = gradmill(&["checkpoint", "list", "--json"], &job.config).json();
    let entries = listed["checkpoints"].as_array().unwrap().iter();
    entries.map(|entry| entry["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_checkpoint_of_two_servers_goes_on_with_the_same_bits_on_three() {
    let folder = tempdir().unwrap();
    resume_gives_the_same_bits(job_in(&folder, 2, 2), job_in(&folder, 2, 3), 600_001);
}

/// Trains up to round four. It saves after the second round or, given `from`, resumes from that
/// checkpoint. A fixture was saved by this function.
pub fn train_compressed(kv: &KVStore, codec: Codec, length: usize, from: Option<&str>) -> Vec<f32> {
    kv.set_compression(Compression::new().push(codec)).unwrap();
    kv.set_optimizer(Optimizer::sgd(0.5)).unwrap();
    kv.init(["w", "v"], &[filled(length, 0.0), filled(5, 0.0)]).unwrap();
    if let Some(name) = from {
        kv.load(name).unwrap();
    }
    for round in if from.is_some() { 2..4 } else { 0..4 } {
        let element = |at: usize| ((at * 7 + round + kv.rank() as usize) % 11) as f32 / 8.0 - 0.5;
        let gradient = |length| array(&Vec::from_iter((0..length).map(element)));
        kv.push(["w", "v"], &[length, 5].map(gradient)).unwrap();
        if round == 1 {
            kv.save_async("halfway", b"").unwrap();
        }
    }
    ["w", "v"].map(|key| values(&kv.get(key).unwrap())).concat()
}

#[test]
fn a_job_resumes_with_the_same_bits_under_every_codec() {
    let folder = tempdir().unwrap();
    let run = |job: Job, codec, length, from| {
        job.start().run(move |kv| train_compressed(kv, codec, length, from))
    };
    for codec in Codec::ALL {
        let straight = run(job_in(&folder, 2, 1), codec, 300_000, None);
        assert!(straight == run(job_in(&folder, 2, 2), codec, 300_000, Some("halfway")), "{codec}");
    }
    let of_fixture = run(job_in(fixtures(), 2, 1), Codec::TwoBit, 9, Some("format-3-residuals"));
    assert_eq!(of_fixture, run(job_in(&folder, 2, 1), Codec::TwoBit, 9, None));
}

#[test]
fn a_save_in_the_background_has_the_version_of_its_call_and_its_error_is_not_lost() {
    let folder = tempdir().unwrap();
    let root = folder.path().to_owned();
    job_in(&folder, 2, 2).start().run(move |kv| {
        create(kv, 600_001);
        let at_the_call = train(kv, 600_001, 0..3);
        let saving = kv.save_async("a", &[kv.rank() as u8]).unwrap();
        assert!(train(kv, 600_001, 3..6) != at_the_call);
        if kv.rank() == 1 {
            saving.wait().unwrap();
            std::fs::write(root.join("taken"), "by a file").unwrap();
        }
        assert_eq!(kv.load("latest").unwrap(), [kv.rank() as u8]);
        assert!(train(kv, 600_001, 0..0) == at_the_call);

        let failed = kv.save_async("taken", b"").and_then(|_| kv.save("b", b""));
        assert_refused(failed, &["taken"]);
        kv.save("b", b"").unwrap();
    });
}

#[test]
fn a_checkpoint_of_each_format_still_loads() {
    let straight = Job::new(2, 1).start().run(|kv| {
        create(kv, FIXTURE_LENGTH);
        train(kv, FIXTURE_LENGTH, 0..20)
    });
    for name in ["format-1", "format-2", "format-3"] {
        let resumed = job_in(fixtures(), 2, 1).start().run(move |kv| {
            create(kv, FIXTURE_LENGTH);
            assert_eq!(kv.load(name).unwrap(), format!("of worker {}", kv.rank()).as_bytes());
            train(kv, FIXTURE_LENGTH, 10..20)
        });
        assert_eq!(resumed, straight);
    }
}

/// Creates keys that cover every name and order of optimizer state in the format, and a key of two
/// slices.
fn create_every_rule(kv: &KVStore) {
    let rules = [
        Optimizer::nesterov(0.1),
        Optimizer::adagrad(0.1),
        Optimizer::rmsprop(0.1).centered(true).momentum(0.5),
        Optimizer::adam(0.1),
        Optimizer::ftrl(0.1),
    ];
    let conventions = [Convention::Torch, Convention::MxNet, Convention::Singa].into_iter().cycle();
    for (key, (rule, convention)) in (0..).zip(rules.into_iter().zip(conventions)) {
        kv.init_with(
            key,
            &filled(2, 1.0),
            InitOptions::new().optimizer(rule.convention(convention)),
        )
        .unwrap();
    }
    kv.init_table(5, TableOptions::new(2)).unwrap();
    kv.init_table(6, TableOptions::new(2).init(RowInit::Uniform, 0.5)).unwrap();
    kv.init(7, &NDArray::zeros(&[(1 << 17) + 1], DType::I64).unwrap()).unwrap();
}

fn step_every_rule(kv: &KVStore, rounds: std::ops::Range<u16>) -> Vec<Vec<f32>> {
    for round in rounds {
        for key in 0..5 {
            kv.push(key, &array(&[1.0 + f32::from(round), -0.5])).unwrap();
        }
        if round == 0 {
            let marks = Vec::from_iter((0..=1 << 17).map(|at: i64| at >> 16));
            kv.push(7, &NDArray::from_slice(&marks, &[marks.len()]).unwrap()).unwrap();
        }
    }
    let dense = [0, 1, 2, 3, 4, 7].map(|key| kv.get(key).unwrap().cast(DType::F32).unwrap());
    dense.iter().map(values).collect()
}

#[test]
fn every_rule_of_format_1_still_loads() {
    let straight = Job::new(1, 1).start().run(|kv| {
        create_every_rule(kv);
        step_every_rule(kv, 0..4)
    });
    let resumed = job_in(fixtures(), 1, 2).start().run(|kv| {
        create_every_rule(kv);
        // The fixture's `extra` is the first value of a row that was never written.
        let extra = kv.load("format-1-rules").unwrap();
        assert_eq!(extra, values(&kv.get_rows(6, &[9]).unwrap())[0].to_le_bytes());
        step_every_rule(kv, 2..4)
    });
    assert!(resumed == straight);
}

#[test]
fn large_tables_and_extras_take_several_files_and_async_pushes_are_waited_for() {
    const DIM: usize = 60_000;
    let folder = tempdir().unwrap();
    let extra = Vec::from_iter((0..2 << 20).map(|at: u32| (at % 251) as u8));
    let crowded = (0..).filter(|&id| gradmill_common::table::partition_of(id) == 5);
    let ids = Vec::from_iter(crowded.take(150));
    let create = |kv: &KVStore| {
        let options = InitOptions::new().mode(Mode::Async).optimizer(Optimizer::sgd(1.0));
        kv.init_table("t", TableOptions::new(DIM).with(options)).unwrap();
    };
    let (its_ids, its_extra) = (ids.clone(), extra.clone());
    job_in(&folder, 2, 1).start().run(move |kv| {
        create(kv);
        let rows = NDArray::from_slice(
            &Vec::from_iter((0..150).flat_map(|row| [-row as f32; DIM])),
            &[150, DIM],
        )
        .unwrap();
        for _ in 0..=kv.rank() {
            kv.push_rows("t", &its_ids, &rows).unwrap();
        }
        kv.save("large", if kv.rank() == 0 { &its_extra } else { &[] }).unwrap();
    });
    assert!(files_in(folder.path()).iter().any(|file| file.ends_with("shard-0-1.safetensors")));
    job_in(&folder, 3, 2).start().run(move |kv| {
        create(kv);
        assert!(kv.load("large").unwrap() == if kv.rank() == 1 { &[][..] } else { &extra });
        let rows = values(&kv.get_rows("t", &ids).unwrap());
        assert!(rows.chunks(DIM).zip(0..).all(|(row, n)| row == [3.0 * n as f32; DIM]));
    });
    job_in(&folder, 1, 1).with("GRADMILL_MEMORY_LIMIT", "10MB").start().run(move |kv| {
        create(kv);
        assert_refused(kv.load("large"), &["GRADMILL_MEMORY_LIMIT"]);
    });
}

#[test]
fn every_damaged_or_missing_file_is_refused_by_name_and_changes_nothing() {
    let folder = tempdir().unwrap();
    let root = folder.path().to_owned();
    job_in(&folder, 1, 2).start().run(move |kv| {
        create(kv, 5);
        let saved = train(kv, 5, 0..2);
        kv.save("a", b"extra").unwrap();
        let later = train(kv, 5, 2..3);
        // The data folder has a copy of the manifest, which is read only when it is a delta's base.
        let is_read =
            |file: &PathBuf| !file.ends_with("manifest.json") || file.ends_with("a/manifest.json");
        for file in files_in(&root.join("a")).into_iter().filter(is_read) {
            let (whole, name) = (std::fs::read(&file).unwrap(), file.to_str().unwrap());
            let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 4], &whole[at + 1..]].concat();
            let size = whole.len();
            for bytes in
                [flipped(0), flipped(size / 2), flipped(size - 1), whole[1..].into(), vec![]]
            {
                std::fs::write(&file, bytes).unwrap();
                assert_refused(kv.load("a"), &[name, "damaged"]);
                assert_refused(kv.load("latest"), &[name, "damaged"]);
            }
            std::fs::remove_file(&file).unwrap();
            assert_refused(kv.load("a"), &[name, "missing"]);
            std::fs::write(&file, whole).unwrap();
        }
        std::fs::create_dir(root.join("b")).unwrap();
        std::fs::write(root.join("b/manifest.json"), r#"{"format": 4}"#).unwrap();
        assert_refused(kv.load("b"), &["b/manifest.json", "format 4"]);
        assert_eq!(train(kv, 5, 0..0), later);
        kv.load("a").unwrap();
        assert_eq!(train(kv, 5, 0..0), saved);
    });
}

/// A write beyond the limit on the size of files kills the process or, if SIGXFSZ is ignored, fails
/// as on a full disk.
#[test]
fn a_full_disk_or_a_kill_leaves_the_earlier_checkpoint_whole() {
    for (setup, cause) in [("trap '' XFSZ", "too large"), ("ulimit -c 0", "server 1 was lost")] {
        let folder = tempdir().unwrap();
        let mut job = job_in(&folder, 1, 2);
        let script = format!("{setup}; ulimit -f 100; exec \"$0\" server --server-id 1");
        job.nodes.extend([
            gradmill(&["scheduler"], &job.config),
            gradmill(&["server", "--server-id=0"], &job.config),
            Process::start("sh", &["-c", &script, env!("CARGO_BIN_EXE_gradmill")], &job.config),
        ]);
        let kv = job.worker(0, |kv| kv).join();
        kv.init("w", &array(&[1.0])).unwrap();
        kv.save("a", b"first").unwrap();
        let before = files_in(folder.path());
        kv.init("large", &filled(1 << 20, 1.0)).unwrap();
        kv.push("w", &array(&[2.0])).unwrap();
        assert_refused(kv.save("a", b"second"), &[cause]);
        assert_refused(kv.save("b", b"second"), &[cause]);
        if kv.close().is_ok() {
            assert_eq!(files_in(folder.path()), before);
        }

        job_in(&folder, 1, 1).start().run(|kv| {
            kv.init("w", &array(&[0.0])).unwrap();
            assert_eq!((kv.load("latest").unwrap(), first(kv, "w")), (b"first".into(), 1.0));
            kv.save("a", b"third").unwrap();
        });
        assert_eq!(files_in(folder.path()).len(), before.len());
    }
}

#[test]
fn a_half_pushed_round_or_another_call_is_refused_on_every_worker() {
    let folder = tempdir().unwrap();
    job_in(&folder, 2, 1).start().run(|kv| {
        kv.init("w", &array(&[0.0])).unwrap();
        let push_on = |rank| (kv.rank() == rank).then(|| kv.push("w", &array(&[1.0])).unwrap());
        push_on(0);
        assert_refused(kv.save("a", b""), &["\"w\"", "half-pushed"]);
        push_on(1);
        assert_refused(kv.save(&format!("a{}", kv.rank()), b""), &["another call"]);
        assert_refused(kv.save(["a", "../a"][kv.rank() as usize], b""), &["no name"]);
        assert!(matches!(kv.load("latest"), Err(Error::NoCheckpoint(_))));
        // Worker 0 leaves, so worker 1 must lead the save and the load.
        if kv.rank() == 1 {
            kv.save("a", b"alone").unwrap();
            assert_eq!((kv.load("a").unwrap(), first(kv, "w")), (b"alone".into(), 2.0));
        }
    });
}

#[test]
fn a_name_cannot_leave_the_folder() {
    let folder = tempdir().unwrap();
    job_in(folder.path().join("inner"), 1, 1).start().run(|kv| {
        for name in ["", ".", "..", "../a", "/a", "a/b", "a\\b", "%2e%2e", "a\0", &"a".repeat(201)]
        {
            assert!(matches!(kv.save(name, b""), Err(Error::Invalid(_))), "{name}");
            assert!(matches!(kv.load(name), Err(Error::Invalid(_))), "{name}");
        }
        assert_refused(kv.save("latest", b""), &["another name"]);
    });
    assert!(files_in(folder.path()).is_empty());
}

#[test]
fn keys_must_match_unless_some_are_named() {
    let folder = tempdir().unwrap();
    job_in(&folder, 1, 1).start().run(|kv| {
        kv.init(["w", "v"], [&array(&[1.0]), &array(&[2.0])]).unwrap();
        kv.init_table("t", TableOptions::new(1)).unwrap();
        kv.save("a", b"").unwrap();
    });
    job_in(&folder, 1, 2).start().run(|kv| {
        kv.init("w", &array(&[0.0])).unwrap();
        assert_refused(kv.load("a"), &["has key \"t\"", "this job does not"]);
        kv.init([Key::from("v"), Key::from(1)], [&filled(2, 0.0), &filled(1, 0.0)]).unwrap();
        kv.init_table("t", TableOptions::new(1).seed(1)).unwrap();
        assert_refused(kv.load_keys("a", ["w", "v"]), &["\"v\"", "[1]", "[2]"]);
        assert_refused(kv.load_keys("a", "t"), &["seed 0", "seed 1"]);
        assert_refused(kv.load_keys("a", 1), &["has no key 1"]);
        assert_eq!(first(kv, "w"), 0.0);
        kv.load_keys("a", "w").unwrap();
        assert_eq!(first(kv, "w"), 1.0);
    });
    job_in(&folder, 1, 1).start().run(|kv| {
        kv.init("w", &array(&[0.0])).unwrap();
        kv.init_table("new", TableOptions::new(1)).unwrap();
        kv.load_shared_keys("a").unwrap();
        assert_eq!(first(kv, "w"), 1.0);
    });
}

#[test]
fn only_the_last_are_kept_and_other_files_stay() {
    let folder = tempdir().unwrap();
    let mut job = job_in(&folder, 1, 1).with("GRADMILL_CHECKPOINT_KEEP", 2).start();
    assert!(names_in(&job).is_empty());
    std::fs::create_dir_all(folder.path().join("z/data-set")).unwrap();
    job.run(|kv| {
        for name in ["z", "y", "époque=3", "a", "époque=3"] {
            kv.save(name, name.as_bytes()).unwrap();
        }
        assert_eq!(kv.load("latest").unwrap(), "époque=3".as_bytes());
    });
    assert_eq!(names_in(&job), ["a", "époque=3"]);
    assert!(folder.path().join("z/data-set").exists() && !folder.path().join("y").exists());
}

#[test]
fn servers_with_different_folders_are_told_so() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    let mut job = job_in(&folder, 1, 2);
    job.nodes.push(gradmill(&["scheduler"], &job.config));
    job.nodes.push(gradmill(&["server"], &job.config));
    job.nodes.push(gradmill(
        &["server"],
        &job.config.clone().with("GRADMILL_CHECKPOINT_DIR", other.path().display()),
    ));
    job.run(|kv| assert_refused(kv.save("a", b""), &["same storage"]));
    assert!(names_in(&job).is_empty());
}

#[test]
fn links_and_other_programs_files_are_left_alone() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    job_in(&other, 1, 1).start().run(|kv| kv.save("base", b"theirs").unwrap());
    std::os::unix::fs::symlink(other.path().join("base"), folder.path().join("link")).unwrap();
    std::fs::create_dir(folder.path().join("onnx")).unwrap();
    for stray in ["onnx/manifest.json", "notes\r.txt"] {
        std::fs::write(folder.path().join(stray), "{}").unwrap();
    }
    job_in(&folder, 1, 1).with("GRADMILL_CHECKPOINT_KEEP", 1).start().run(|kv| {
        for name in ["a", "b"] {
            kv.save(name, name.as_bytes()).unwrap();
        }
        assert_refused(kv.save("link", b""), &["is a link"]);
        assert_eq!([kv.load("link").unwrap(), kv.load("latest").unwrap()], [&b"theirs"[..], b"b"]);
    });
}
