//! Tests which checkpoints a job treats as its own, in a folder that it shares with other jobs.

use std::path::Path;

use gradmill::{Error, KVStore};
use tempfile::tempdir;

use crate::checkpoints::{files_in, fixtures, job_in, names_in};
use crate::support::*;

fn keeping(count: usize, folder: impl AsRef<Path>) -> Job {
    job_in(folder, 1, 1).with("GRADMILL_CHECKPOINT_KEEP", count).start()
}

/// Saves a checkpoint under each name, with that name as its `extra`.
fn save_all(kv: &KVStore, names: &[&str]) {
    for name in names {
        kv.save(name, name.as_bytes()).unwrap();
    }
}

fn latest(kv: &KVStore) -> String {
    String::from_utf8(kv.load("latest").unwrap()).unwrap()
}

fn copy(from: &Path, to: &Path) {
    let arguments = ["-r", from.to_str().unwrap(), to.to_str().unwrap()];
    assert!(std::process::Command::new("cp").args(arguments).status().unwrap().success());
}

#[test]
fn two_jobs_neither_prune_nor_load_each_others_checkpoints() {
    let folder = tempdir().unwrap();
    let jobs = [keeping(3, &folder), keeping(1, &folder)];
    let [long, short] = jobs.each_ref().map(|job| job.worker(0, |kv| kv).join());
    save_all(&long, &["day-1", "day-2"]);
    save_all(&short, &["try-1", "try-2"]);
    assert_eq!(latest(&long), "day-2");
    save_all(&long, &["day-3", "day-4"]);
    assert_eq!(latest(&short), "try-2");
    assert_eq!(names_in(&jobs[0]), ["day-2", "try-2", "day-3", "day-4"]);
}

#[test]
fn a_run_includes_what_it_resumed_from_but_not_what_that_job_saved_later() {
    let folder = tempdir().unwrap();
    keeping(9, &folder).run(|kv| save_all(kv, &["a", "b"]));
    keeping(9, &folder).run(|kv| {
        assert_eq!(latest(kv), "b");
        save_all(kv, &["c", "d"]);
    });
    let mut fork = keeping(2, &folder);
    fork.run(|kv| {
        kv.load("c").unwrap();
        save_all(kv, &["e"]);
    });
    assert_eq!(names_in(&fork), ["c", "d", "e"]);
}

#[test]
fn a_job_that_borrows_some_keys_does_not_join_their_run() {
    let folder = tempdir().unwrap();
    keeping(1, &folder).run(|kv| {
        kv.init("w", &array(&[1.0])).unwrap();
        save_all(kv, &["base"]);
    });
    let mut borrower = keeping(1, &folder);
    borrower.run(|kv| {
        kv.init("w", &array(&[0.0])).unwrap();
        kv.load_keys("base", "w").unwrap();
        save_all(kv, &["a", "b"]);
    });
    assert_eq!(names_in(&borrower), ["base", "b"]);
}

#[test]
fn a_copy_is_neither_latest_nor_pruned_even_after_a_load() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    let root = folder.path().to_owned();
    keeping(9, &other).run(|kv| save_all(kv, &["a", "b", "c", "pretrained"]));
    copy(&other.path().join("pretrained"), &root);
    let mut job = keeping(1, &folder);
    job.run(move |kv| {
        assert!(matches!(kv.load("latest"), Err(Error::NoCheckpoint(_))));
        assert_eq!(kv.load("pretrained").unwrap(), b"pretrained");
        save_all(kv, &["step-1"]);
        copy(&root.join("step-1"), &root.join("best"));
        save_all(kv, &["step-2"]);
    });
    keeping(1, &folder).run(|kv| assert_eq!(latest(kv), "step-2"));
    assert_eq!(names_in(&job), ["best", "pretrained", "step-2"]);
}

#[test]
fn a_folder_that_is_copied_whole_goes_on() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    keeping(2, &other).run(|kv| save_all(kv, &["a", "b"]));
    let moved = folder.path().join("moved");
    copy(other.path(), &moved);
    let mut job = keeping(2, &moved);
    job.run(|kv| {
        assert_eq!(latest(kv), "b");
        save_all(kv, &["c"]);
    });
    assert_eq!(names_in(&job), ["b", "c"]);
}

#[test]
fn a_checkpoint_of_format_1_is_latest_until_a_save_and_is_never_pruned() {
    use crate::checkpoints::{FIXTURE_LENGTH, create};
    let folder = tempdir().unwrap();
    copy(&fixtures().join("format-1"), folder.path());
    let mut job = keeping(1, &folder);
    job.run(|kv| {
        create(kv, FIXTURE_LENGTH);
        assert_eq!(latest(kv), "of worker 0");
        save_all(kv, &["a", "b"]);
    });
    assert_eq!(names_in(&job), ["format-1", "b"]);
}

/// The server has a limit on the size of files, so a large write kills it.
#[test]
fn what_a_killed_save_left_goes_with_the_next_save_of_its_run_only() {
    let folder = tempdir().unwrap();
    let mut job = job_in(&folder, 1, 1);
    let script = "ulimit -c 0; ulimit -f 100; exec \"$0\" server";
    job.nodes.extend([
        gradmill(&["scheduler"], &job.config),
        Process::start("sh", &["-c", script, env!("CARGO_BIN_EXE_gradmill")], &job.config),
    ]);
    let kv = job.worker(0, |kv| kv).join();
    save_all(&kv, &["whole"]);
    kv.init("large", &filled(1 << 20, 1.0)).unwrap();
    assert_refused(kv.save("killed", b""), &["server 0 was lost"]);
    let killed = folder.path().join("killed");
    assert!(!files_in(&killed).is_empty());

    keeping(9, &folder).run(|kv| save_all(kv, &["of another run"]));
    assert!(killed.exists());
    keeping(9, &folder).run(|kv| {
        kv.load("whole").unwrap();
        save_all(kv, &["next"]);
    });
    assert!(!killed.exists());
}

#[test]
fn a_job_neither_replaces_nor_takes_for_its_latest_what_one_beside_it_has_saved() {
    let folder = tempdir().unwrap();
    let early = keeping(1, &folder);
    let first = early.worker(0, |kv| kv).join();
    save_all(&first, &["epoch-0"]);
    // The second job starts later, so it takes "epoch-0" for the checkpoint of a job that is over.
    let late = keeping(1, &folder);
    let second = late.worker(0, |kv| kv).join();
    save_all(&second, &["epoch-0"]);
    assert_refused(first.load("latest"), &["epoch-0", "replaced by another job"]);

    // The time in a manifest has a resolution of one second.
    let seconds = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let started = seconds();
    eventually("the next second", || (seconds() > started).then_some(()));
    save_all(&second, &["epoch-1"]);
    assert_refused(
        first.save("epoch-1", b""),
        &["another job has saved", "GRADMILL_CHECKPOINT_DIR"],
    );
    assert_eq!(latest(&second), "epoch-1");
}

#[test]
fn checkpoints_that_come_with_all_of_their_folder_are_still_copies() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    keeping(9, &folder).run(|kv| save_all(kv, &["mine"]));
    keeping(9, &other).run(|kv| save_all(kv, &["a", "theirs"]));
    copy(&other.path().join("."), folder.path());
    let mut job = keeping(1, &folder);
    job.run(|kv| {
        assert_eq!(latest(kv), "mine");
        save_all(kv, &["next"]);
    });
    assert_eq!(names_in(&job), ["a", "theirs", "next"]);
}

#[test]
fn jobs_that_make_their_first_saves_at_once_each_have_their_own() {
    let folder = tempdir().unwrap();
    let jobs = [(); 3].map(|()| keeping(1, &folder));
    let stores = jobs.each_ref().map(|job| job.worker(0, |kv| kv).join());
    std::thread::scope(|scope| {
        for (kv, name) in stores.iter().zip(["a", "b", "c"]) {
            scope.spawn(move || save_all(kv, &[name]));
        }
    });
    assert_eq!(stores.each_ref().map(latest), ["a", "b", "c"]);
}
