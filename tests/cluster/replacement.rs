//! Tests jobs that wait for a lost worker's replacement, or go on without the worker.

use gradmill::{Error, InitOptions, KVStore, NodeId, Optimizer, Reduce, Schedule, TableOptions};
use rustix::process::Signal;
use tempfile::tempdir;

use crate::checkpoints::job_in;
use crate::support::*;

const ROUNDS: u64 = 6;
const KEYS: [&str; 2] = ["a", "b"];

/// Where a worker gives up: a round, and a point within it.
type Stop = Option<(u64, usize)>;

/// Runs every kind of call that a replacement must skip or repeat. Returns the bits of the weights,
/// or `None` if the worker gives up at `stop`.
fn script(kv: &KVStore, stop: Stop) -> Option<Vec<u32>> {
    let weights = [filled(300_000, 1.0), filled(7, 1.0)];
    let rate = Schedule::from_fn(|round| 1.0 / (2 + round) as f64);
    kv.set_optimizer(Optimizer::adam(rate).clip_norm(5.0)).unwrap();
    kv.init(KEYS, &weights).unwrap();
    kv.broadcast("b", &weights[1], &weights[1]).unwrap();
    kv.barrier().unwrap();
    if stop == Some((0, 9)) {
        return None;
    }
    assert!(matches!(kv.load("latest"), Ok(_) | Err(Error::NoCheckpoint(_))));

    let first = kv.resume_round(KEYS).unwrap();
    kv.pull(KEYS, &weights).unwrap();
    for round in first..ROUNDS {
        let goes_on = |point| (stop != Some((round, point))).then_some(());
        let gradient = |key: usize| {
            let length = weights[key].layout().elements();
            array(&noise(length, 2 * round + u64::from(kv.rank()))).add(&weights[key]).unwrap()
        };
        let gradients = [0, 1].map(gradient);
        goes_on(0)?;
        kv.push("a", &gradients[0]).unwrap();
        goes_on(1)?;
        kv.pushpull("b", &gradients[1], &weights[1]).and(kv.pull("a", &weights[0])).unwrap();
        goes_on(2)?;
        match kv.allreduce(&array(&[1.0]), Reduce::Sum) {
            Err(Error::Collective { .. }) => assert!(round < ROUNDS - 1, "only the gap may fail"),
            present => assert_eq!(values(&present.unwrap()), [2.0]),
        }
        goes_on(3)?;
        kv.barrier().unwrap();
        goes_on(4)?;
        if round % 2 == 1 {
            kv.save(&format!("round {round}"), b"").unwrap();
        }
    }
    Some(weights.iter().flat_map(values).map(f32::to_bits).collect())
}

fn run_script(job: &Job, rank: u32, stop: Stop) -> Running<Option<Vec<u32>>> {
    job.worker(rank, move |kv| {
        let bits = script(&kv, stop);
        if bits.is_some() {
            kv.close().unwrap()
        } else {
            kv.abort("it is told to")
        }
        bits
    })
}

#[test]
fn a_replacement_from_any_point_of_the_script_gives_the_same_bits() {
    let calm = tempdir().unwrap();
    let expected = job_in(&calm, 2, 1).start().run(|kv| script(kv, None)).remove(0);
    let stops = [(0, 9), (0, 0), (0, 2), (1, 1), (1, 3), (1, 4), (3, 2), (4, 0)];
    for (victim, stop) in [0, 1].into_iter().flat_map(|victim| stops.map(|stop| (victim, stop))) {
        let folder = tempdir().unwrap();
        let mut job = job_in(&folder, 2, 2).with("GRADMILL_ON_WORKER_LOSS", "wait").start();
        let survivor = run_script(&job, 1 - victim, None);
        assert_eq!(run_script(&job, victim, Some(stop)).join(), None);
        let results = [run_script(&job, victim, None), survivor].map(Running::join);
        assert!(results.iter().all(|bits| *bits == expected), "worker {victim} at {stop:?}");
        job.expect_success();
    }
}

#[test]
fn a_replacement_in_a_job_that_started_from_a_checkpoint_follows_its_schedule() {
    let (calm, folder) = (tempdir().unwrap(), tempdir().unwrap());
    let expected = job_in(&calm, 2, 1).start().run(|kv| script(kv, None)).remove(0);
    job_in(&folder, 2, 1).start().run(|kv| script(kv, Some((2, 0))));

    let job = job_in(&folder, 2, 2).with("GRADMILL_ON_WORKER_LOSS", "wait").start();
    let survivor = run_script(&job, 0, None);
    for stop in [(0, 9), (2, 0), (2, 3), (4, 1)] {
        assert_eq!(run_script(&job, 1, Some(stop)).join(), None);
    }
    assert!(
        [run_script(&job, 1, None), survivor].map(Running::join) == [expected.clone(), expected]
    );
}

#[test]
fn a_worker_that_is_restarted_before_its_loss_is_noticed_takes_over_and_fences_it() {
    let mut job = Job::new(1, 1)
        .with("GRADMILL_ON_WORKER_LOSS", "wait")
        .with("PS_HEARTBEAT_TIMEOUT", 1000)
        .start();
    let mut old = gradmill(&["bench", "tiny", "--steps", "10000000"], &job.worker_config(0));
    job.await_status(|status| status["keys"] == 1);
    assert_refused(
        KVStore::create_with("dist_sync", &job.worker_config(0)),
        &["worker 0, which is taken"],
    );

    old.signal(Signal::STOP);
    let kv = job.worker(0, |kv| kv).join();
    let value = filled(256, 7.0);
    kv.init(0, &value).unwrap();
    assert!(kv.is_replacement());
    assert_refused(kv.push(0, &value), &["call steps or resume_round before its first push"]);
    let round = kv.resume_round(0).unwrap();
    // The first push may repeat one that the old worker had in flight.
    for _ in 0..2 {
        kv.push(0, &value).unwrap();
    }

    old.signal(Signal::CONT);
    assert_mentions(old.failure(), &["the job goes on without this node"]);
    assert_eq!(
        (values(&kv.get(0).unwrap()), kv.resume_round(0).unwrap()),
        (vec![7.0; 256], round + 2)
    );
    kv.close().unwrap();
    job.expect_success();
}

/// Starts a worker of a job that waits for replacements. Its setup creates the key "w" and fills a
/// table.
fn seeded(job: &Job, rank: u32) -> Running<KVStore> {
    job.worker(rank, |kv| {
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        kv.init("w", &array(&[0.0]))
            .and_then(|()| kv.init_table("table", TableOptions::new(1)))
            .unwrap();
        kv.set_rows("table", &[7], &one_row(100.0)).and_then(|()| kv.barrier()).unwrap();
        kv
    })
}

fn one_row(value: f32) -> gradmill::NDArray {
    array(&[value]).reshape(&[1, 1]).unwrap()
}

/// Runs one round on two workers, loses both, and returns their replacements.
fn replace_both_after_a_round(job: &Job) -> [KVStore; 2] {
    let both = [0, 1].map(|rank| seeded(job, rank)).map(Running::join);
    for kv in &both {
        kv.resume_round(["w", "table"]).unwrap();
        kv.push("w", &array(&[-1.0]))
            .and_then(|()| kv.push_rows("table", &[7], &one_row(-1.0)))
            .unwrap();
    }
    for kv in &both {
        kv.flush_all().unwrap();
    }
    for kv in both {
        kv.abort("enough");
    }
    let both = [0, 1].map(|rank| seeded(job, rank)).map(Running::join);
    assert_eq!(both.each_ref().map(|kv| kv.resume_round(["w", "table"]).unwrap()), [1, 1]);
    both
}

#[test]
fn replacements_keep_trained_rows_and_make_the_save_that_nobody_else_will() {
    let folder = tempdir().unwrap();
    let mut job = job_in(&folder, 2, 2).with("GRADMILL_ON_WORKER_LOSS", "wait").start();
    let saving = replace_both_after_a_round(&job).map(|kv| {
        assert_refused(kv.load("latest"), &["load must come before steps and resume_round"]);
        Running::start(move || kv.save("final", b"").and_then(|()| kv.close()))
    });
    for worker in saving {
        worker.join().unwrap();
    }
    job.expect_success();

    let job = job_in(&folder, 1, 1).start();
    let kv = seeded(&job, 0).join();
    kv.load("final").unwrap();
    assert_eq!((first(&kv, "w"), values(&kv.get_rows("table", &[7]).unwrap())), (2.0, vec![102.0]));
    kv.close().unwrap();
}

#[test]
fn a_save_that_cannot_be_written_fails_for_replacements_too() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let job =
        job_in(file.path().join("below"), 2, 1).with("GRADMILL_ON_WORKER_LOSS", "wait").start();
    let save = |kv: KVStore| Running::start(move || (kv.save("final", b""), kv));
    for (saved, _kv) in replace_both_after_a_round(&job).map(save).map(Running::join) {
        assert!(matches!(saved, Err(Error::Checkpoint(_))));
    }
}

#[test]
fn keys_that_are_not_pushed_at_every_step_are_refused() {
    let job = Job::new(1, 1).with("GRADMILL_ON_WORKER_LOSS", "wait").start();
    let kv = seeded(&job, 0).join();
    for _ in 0..20 {
        kv.pushpull("w", &array(&[1.0]), &array(&[0.0])).unwrap();
    }
    kv.abort("enough");
    assert_refused(
        seeded(&job, 0).join().resume_round(["w", "table"]),
        &[r#""table" is at round 0 and key "w" at 20"#],
    );
}

#[test]
fn a_replacement_that_never_comes_fails_the_job_by_name() {
    let mut job =
        Job::new(1, 1).with("GRADMILL_ON_WORKER_LOSS", "wait").with("GRADMILL_TIMEOUT", 3).start();
    job.worker(0, |kv| kv.abort("no data")).join();
    assert_mentions(
        job.nodes[0].failure(),
        &["it gave up: no data", "worker 0 was lost: no replacement came"],
    );
}

#[test]
fn a_job_goes_on_without_a_lost_worker_and_takes_in_another() {
    let mut job = Job::new(2, 2).with("GRADMILL_ON_WORKER_LOSS", "continue").start();
    let join = |rank| {
        job.worker(rank, |kv| {
            let adding = InitOptions::new().optimizer(Optimizer::sgd(1.0));
            kv.init_with(KEYS, &[filled(300_000, 0.0), filled(1, 0.0)], adding)
                .and_then(|()| kv.barrier())
                .unwrap();
            kv
        })
    };
    // Returns the weights, and the number of workers at the allreduce.
    let step = |kv: &KVStore| {
        let weights = [filled(300_000, -1.0), filled(1, -1.0)];
        kv.pushpull(KEYS, &weights, &weights).and_then(|_| kv.barrier()).unwrap();
        assert!(values(&weights[0]).iter().all(|&value| value == values(&weights[1])[0]));
        [&weights[1], &kv.allreduce(&array(&[1.0]), Reduce::Sum).unwrap()]
            .map(|array| values(array)[0])
    };
    let [victim, survivor] = [0, 1].map(join).map(Running::join);
    assert_eq!([&victim, &survivor].map(|kv| kv.resume_round(KEYS).unwrap()), [0, 0]);
    victim.abort("enough");
    assert_eq!(step(&survivor), [1.0, 1.0]);
    assert_eq!(survivor.num_dead_nodes(NodeId::worker(0), DEADLINE).unwrap(), 1);

    let newcomer = join(0).join();
    assert_eq!(step(&survivor), [2.0, 1.0], "nothing waits for a newcomer's setup");
    assert_eq!(newcomer.resume_round(KEYS).unwrap(), 2);
    let both = [newcomer, survivor]
        .map(|kv| Running::start(move || ([step(&kv), step(&kv)], kv.close().unwrap()).0));
    assert_eq!(both.map(Running::join), [[[4.0, 2.0], [6.0, 2.0]]; 2]);
    job.expect_success();
}

#[test]
fn the_rank_of_a_worker_that_has_left_is_free_at_once() {
    let mut job = Job::new(2, 1).with("GRADMILL_ON_WORKER_LOSS", "continue").start();
    let [staying, mut passing] = [0, 1].map(|rank| job.worker(rank, |kv| kv)).map(Running::join);
    for _ in 0..3 {
        passing.set_barrier_before_exit(false);
        passing.close().unwrap();
        passing = job.worker(1, |kv| kv).join();
    }
    passing.abort("enough");
    staying.close().unwrap();
    job.expect_success();
}

#[test]
fn the_loss_of_the_last_worker_fails_a_job_that_would_continue() {
    let mut job = Job::new(2, 1).with("GRADMILL_ON_WORKER_LOSS", "continue").start();
    for (kv, reason) in [0, 1]
        .map(|rank| job.worker(rank, |kv| kv))
        .map(Running::join)
        .into_iter()
        .zip(["first", "second"])
    {
        kv.abort(reason);
    }
    assert_mentions(job.nodes[1].failure(), &["worker 1 gave up: second"]);
}
